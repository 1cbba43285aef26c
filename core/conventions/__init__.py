"""Which tensors make up a layer, and how that is declared."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing

from ..containers.base import Container
from ..files import Reader
from ..messages import check_choice
from . import (
    bitsandbytes,
    comfy,
    compressed_tensors,
    deepseek,
    fp4,
    ggml,
    leftovers,
    legacy,
    quanto,
    sidecar,
    undeclared,
)
from .evidence import Evidence
from .writer import Writer

READERS: dict[str, Callable[[Evidence], None]] = {
    "gguf": ggml.read,
    "comfy": comfy.read,
    "legacy": legacy.read,
    "deepseek": deepseek.read,
    "quanto": quanto.read,
    "bitsandbytes": bitsandbytes.read,
    "gpt-oss": fp4.read_gpt_oss,
    "compressed-tensors": compressed_tensors.read,
    "sidecar": sidecar.read,
    "modelopt": undeclared.read_modelopt,
    "undeclared": undeclared.read,
}
"""Each claims the layers that it recognises, in this order, so a file may mix them."""

WRITERS: dict[str, type[Writer]] = {
    "comfy": comfy.ComfyWriter,
    "legacy": legacy.LegacyWriter,
    "deepseek": deepseek.DeepseekWriter,
    "sidecar": sidecar.SidecarWriter,
}


def read_layers(container: Container, layout: str | None) -> Evidence:
    check_choice("source layout", layout or "comfy", fp4.LAYOUTS)
    with closing(Reader()) as reader:
        found = Evidence(container, reader, layout)
        if found.unknown_method:
            return found
        for found.current, read in READERS.items():
            read(found)
        undeclared.read_column_scales(found)
        deepseek.check_complete(found)
        leftovers.check(found)
    return found
