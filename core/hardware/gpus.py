"""Identifying a GPU, without torch, and the formats that ComfyUI multiplies natively on it."""

from __future__ import annotations

import platform
import re
import shutil
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from ..formats import FORMATS
from ..formats.base import Format, Matmul, supports_of

_WITHOUT_TENSOR_CORES = re.compile(r"(?<!\d)16[356]0|\bmx ?[45]50\b|\bt([456]|10|12|20)00\b", re.I)
FIRST_CAPABILITY = {
    Matmul.INT8: (7, 5),
    Matmul.INT4: (7, 5),
    Matmul.GROUPED_INT8: (7, 5),  # Before comfy-kitchen 0.2.43 it was (8, 0).
    Matmul.FP8: (8, 9),
    Matmul.MXFP8: (10, 0),
    Matmul.NVFP4: (10, 0),
}
"""The lowest CUDA compute capability on which each kind of matmul runs natively."""
NEEDS_CUDA_13 = frozenset({Matmul.INT8, Matmul.INT4, Matmul.GROUPED_INT8, Matmul.NVFP4})
"""These need comfy-kitchen's CUDA kernels, which ComfyUI disables on CUDA older than 13."""
RDNA3 = frozenset({Matmul.INT8, Matmul.INT4, Matmul.GROUPED_INT8})
RDNA4 = RDNA3 | {Matmul.FP8}
NO_GPU = "no GPU"
_GENERATIONS: dict[tuple[int, ...], str] = {
    (7, 5): "RTX 20",
    (8, 9): "RTX 40",
    (10, 0): "RTX 50",
}

_APPLE_CAVEAT = "Choose a GGUF format, such as q8_0."
_OLD_CUDA_CAVEAT = "ComfyUI's fast kernels need a torch that is built for CUDA 13."
_FAST = 1.1
"""A format counts as fast if it was measured to have this many times the speed of 16 bits."""


class Gpu(NamedTuple):
    name: str
    native: frozenset[Matmul]
    caveat: str = ""
    """Why the GPU runs fewer formats than its owner may expect."""
    int4_as_int8: bool = False
    """NVIDIA's GPUs after RTX 40 have no INT4 units, so they round W4A4's inputs to 8 bits."""
    memory: int | None = None
    """In bytes, if it is known."""
    is_unified: bool = False
    """Whether its memory is the machine's main memory."""
    dynamic_vram: bool = False
    """Whether ComfyUI streams weights to it from main memory, which is the default on NVIDIA."""
    failing: frozenset[str] = frozenset()
    """The formats that are known to crash on it, or to give wrong numbers."""
    encodes_on_cpu: bool = False
    """Whether ComfyUI runs text encoders on the CPU instead, where every format works."""
    speeds: tuple[tuple[str, float], ...] = ()
    """Each format that passed the check of this GPU, with its speed as a multiple of 16 bits'."""

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("NVIDIA ").removeprefix("GeForce ")


CPU = Gpu("the CPU", frozenset())
"""What a ComfyUI with no GPU samples on."""


def nvidia_gpu(name: str, capability: tuple[int, ...], has_cuda_13: bool = True) -> Gpu:
    if capability == (7, 5) and _WITHOUT_TENSOR_CORES.search(name):
        return Gpu(name, frozenset(), "It has no tensor cores.", dynamic_vram=True)
    native = frozenset(kind for kind, first in FIRST_CAPABILITY.items() if capability >= first)
    if has_cuda_13 or not native:
        return Gpu(name, native, int4_as_int8=capability >= (9, 0), dynamic_vram=True)
    return Gpu(name, native - NEEDS_CUDA_13, _OLD_CUDA_CAVEAT, dynamic_vram=True)


def amd_gpu(name: str, architecture: str) -> Gpu:
    """``architecture`` is as ROCm names it, such as ``gfx1100``."""
    generations = {"gfx12": RDNA4, "gfx11": RDNA3, "gfx95": frozenset({Matmul.FP8})}
    return Gpu(name, generations.get(architecture[:5], frozenset()))


def apple_gpu(name: str) -> Gpu:
    """It has no FP8, which most formats use for codes or scales, and ComfyUI 0.33 fails on INT8."""
    failing = frozenset(name for name, format in FORMATS.items() if format.declaration)
    return Gpu(
        name, frozenset(), _APPLE_CAVEAT, is_unified=True, failing=failing, encodes_on_cpu=True
    )


@cache
def installed_gpu() -> Gpu | None:
    """This Mac's GPU, or the first that ``nvidia-smi`` lists. None if there is neither."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return apple_gpu("Apple GPU")
    if (program := shutil.which("nvidia-smi")) is None:
        return None
    import subprocess

    query = [program, "--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=5, check=True).stdout
    except (OSError, subprocess.SubprocessError, UnicodeDecodeError):
        return None
    if (match := re.match(r"(.+), (\d+)\.(\d+)(?:, (\d+) MiB)?", answer)) is None:
        return None
    gpu = nvidia_gpu(match[1], (int(match[2]), int(match[3])))
    return gpu._replace(memory=int(match[4]) << 20 if match[4] else None)


def native_gpus(formats: Iterable[Format], text_encoder: bool = False) -> str | None:
    """Describe the GPUs that multiply natively in all of these formats.

    Returns None if none of them is a quantized format of ComfyUI.
    """
    if not (supports := supports_of(formats)):
        return None
    kinds = {support.matmul for support in supports if support.matmul}
    if text_encoder:
        return f"{NO_GPU}, as text encoders multiply in full precision"
    if not all(support.matmul for support in supports):
        return NO_GPU
    capability = max(FIRST_CAPABILITY[kind] for kind in kinds)
    nvidia = f"{_GENERATIONS[capability]} and newer (SM {capability[0]}.{capability[1]}+)"
    if kinds & NEEDS_CUDA_13:
        nvidia += " with torch for CUDA 13"
    if kinds <= RDNA3:
        return f"{nvidia}, and Radeon RX 7000 and newer"
    if kinds <= RDNA4:
        return f"{nvidia}, and Radeon RX 9000 and newer"
    return nvidia


def runs_natively(format: Format, gpu: Gpu) -> bool:
    """Whether the GPU multiplies in this format without decoding the weight first.

    This is always true for a format that is not one of ComfyUI's quantized formats.
    """
    return all(support.matmul in gpu.native for support in supports_of([format]))


def is_fast_on(format: Format, gpu: Gpu) -> bool:
    """Whether the format's matmul is faster than 16 bits: as measured, or else by the tables."""
    if (speed := dict(gpu.speeds).get(format.id)) is not None:
        return speed >= _FAST
    is_stock = format.declaration is not None
    return is_stock and format.id not in gpu.failing and runs_natively(format, gpu)
