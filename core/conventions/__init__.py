"""Which tensors make up a layer, and how that is declared."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing

from ..containers.base import Container
from ..files import Reader
from . import comfy, deepseek, leftovers, legacy
from .evidence import Evidence
from .writer import Writer

READERS: dict[str, Callable[[Evidence], None]] = {
    "comfy": comfy.read,
    "legacy": legacy.read,
    "deepseek": deepseek.read,
}
"""Each claims the layers that it recognises, in this order, so a file may mix them."""

WRITERS: dict[str, type[Writer]] = {"comfy": comfy.ComfyWriter}


def read_layers(container: Container) -> Evidence:
    with closing(Reader()) as reader:
        found = Evidence(container, reader)
        for found.current, read in READERS.items():
            read(found)
        leftovers.check(found)
    return found
