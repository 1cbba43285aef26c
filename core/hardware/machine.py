"""The PC that models are to run on, and how much of its memory they may take."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from ..base.errors import WeightpressError
from ..base.sizes import format_size
from .gpu_names import as_gpu
from .gpus import Gpu, installed_gpu

_GIB = 1 << 30
_GPU_SHARE = 0.75
"""The rest of a GPU's memory is for the activations and for the desktop."""
_UNIFIED_SHARE = 0.6
"""The system lets a GPU use about three quarters of unified memory, and activations need some."""

Place = Literal["gpu", "ram", "offloaded", "disk"]
"""Where a model's weights lie while it runs.

From ``ram``, dynamic VRAM streams them at little cost. ``offloaded`` is the slower way in which
ComfyUI otherwise uses main memory.
"""


@dataclass(frozen=True)
class Machine:
    gpu: Gpu | None
    ram: int
    """Main memory, in bytes."""

    @classmethod
    def of(cls, gpu: Gpu | str | None = None, ram: str | int | None = None) -> Machine:
        """The machine that the options describe. What they leave out is this machine's."""
        import psutil

        card = as_gpu(gpu) or installed_gpu()
        if ram:
            return cls(card, parse_ram(ram))
        shared = card.memory if card and card.is_unified else None
        return cls(card, shared or psutil.virtual_memory().total)

    @property
    def ram_room(self) -> int:
        """The main memory that is left for models by the system, a browser and ComfyUI itself."""
        return max(self.ram - min(max(self.ram // 8, 3 * _GIB), 6 * _GIB), self.ram // 4)

    @property
    def gpu_room(self) -> int | None:
        """The GPU's memory that a model may take, or None if that is unknown."""
        if self.gpu and self.gpu.is_unified:
            return int(self.ram * _UNIFIED_SHARE)
        return int(self.gpu.memory * _GPU_SHARE) if self.gpu and self.gpu.memory else None

    def streams(self, is_gguf: bool) -> bool:
        """Whether such a model runs well from main memory. ComfyUI-GGUF has no dynamic VRAM."""
        return bool(self.gpu and self.gpu.dynamic_vram and not (self.gpu.is_unified or is_gguf))

    def room(self, is_gguf: bool) -> int:
        """The most bytes that the models which run at one time may take, and still run well."""
        if self.streams(is_gguf):
            return max(self.ram_room, self.gpu_room or 0)
        return self.gpu_room or self.ram_room

    def room_in_words(self, is_gguf: bool) -> str:
        room = self.room(is_gguf)
        memory = "the GPU's memory" if room == self.gpu_room else "main memory"
        return f"the {format_size(room)} that a model may take of {memory}"

    def place_of(self, size: int, is_gguf: bool) -> Place:
        if size <= self.room(is_gguf):
            return "gpu" if size <= (self.gpu_room or 0) else "ram"
        is_unified = self.gpu and self.gpu.is_unified
        return "offloaded" if size <= self.ram_room and not is_unified else "disk"

    def in_words(self) -> str:
        ram = f"{round(self.ram / _GIB)} GB of"
        if self.gpu is None:
            return f"no known GPU, and {ram} main memory"
        if self.gpu.is_unified:
            return f"{self.gpu.short_name}, with {ram} unified memory"
        memory = f" ({round(self.gpu.memory / _GIB)} GB)" if self.gpu.memory else ""
        return f"{self.gpu.short_name}{memory}, and {ram} main memory"


def parse_ram(given: str | int) -> int:
    """Memory is sold in binary units, so ``32GB`` and ``32`` both mean 32 GiB."""
    match = re.fullmatch(r"\s*(\d{1,15}(?:[.,]\d+)?)\s*(?:([mgt])i?b?)?\s*", str(given), re.I)
    number = float(match[1].replace(",", ".")) if match else 0
    is_bytes = match and not match[2] and number >= _GIB
    unit = 1 if is_bytes else 1024 ** ("mgt".index(((match and match[2]) or "g").lower()) + 2)
    if not _GIB <= number * unit <= 1 << 44:
        raise WeightpressError(f"{given!r} is not a size of main memory.", "Write it like 32GB.")
    return round(number * unit)
