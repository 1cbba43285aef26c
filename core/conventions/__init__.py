"""Conventions: which tensors make up a quantized layer, and how its format is declared."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing

from ..containers.base import Container
from ..disk.reader import Reader
from . import (
    bitsandbytes,
    comfy,
    compressed_tensors,
    deepseek,
    fp4,
    ggml,
    legacy,
    quanto,
    row_order,
    sidecar,
    unclaimed,
    undeclared,
    unknown_class,
)
from .claims import TensorClaims
from .writer import Convention

READERS: dict[str, Callable[[TensorClaims], None]] = {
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
"""The readers run in this order. Each claims the layers it knows, so a file may mix them."""

CONVENTIONS: dict[str, Convention] = {
    "comfy": comfy.Comfy(),
    "legacy": legacy.Legacy(),
    "deepseek": deepseek.Deepseek(),
    "sidecar": sidecar.Sidecar(),
}
"""The conventions that can be written."""


def read_layers(container: Container) -> TensorClaims:
    """Group a container's tensors into layers. A layer's error is put in the result, not raised."""
    with closing(Reader()) as reader:
        claims = TensorClaims(container, reader)
        if claims.unknown_method:
            return claims
        for convention, read in READERS.items():
            claims.current = convention
            read(claims)
        undeclared.read_column_scales(claims)
        deepseek.check_complete(claims)
        unclaimed.check(claims)
        row_order.read(claims)
        unknown_class.check(claims)
    return claims
