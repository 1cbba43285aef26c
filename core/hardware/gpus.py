"""Identifying a GPU, without torch, and the formats that ComfyUI multiplies natively on it."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from ..base.errors import WeightpressError
from ..formats.base import Format, Matmul, supports_of

_NVIDIA_MODELS = {
    r"rtx ?50[5-9]0|blackwell|rtx pro": (12, 0),
    r"\bg?b[123]00\b": (10, 0),
    r"\bg?h[128]00\b|\bh20\b": (9, 0),
    r"rtx ?40[5-9]0|\bada\b|\bl4(0s?)?\b": (8, 9),
    r"rtx ?30[5-9]0|\ba[2-6][05]00\b|\ba[14]0g?\b": (8, 6),
    r"\ba[18]00\b|\ba30\b": (8, 0),
    r"rtx ?20[6-8]0|gtx ?16[356]0|\bt4\b|titan rtx": (7, 5),
    r"\bv100\b|titan v": (7, 0),
    r"gtx ?10[3-8]0|\bp(40|100)\b": (6, 1),
}
_WITHOUT_TENSOR_CORES = re.compile(
    r"\b(gtx ?)?16[356]0|\bmx ?[45]50\b|\bt([456]|10|12|20)00\b", re.I
)
FIRST_CAPABILITY = {
    Matmul.INT8: (7, 5),
    Matmul.INT4: (7, 5),
    Matmul.GROUPED_INT8: (8, 0),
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
    (8, 0): "RTX 30",
    (8, 9): "RTX 40",
    (10, 0): "RTX 50",
}

_APPLE_CAVEAT = "ComfyUI 0.33 fails on INT8 layers there, and FP8 is reported to fail too."
_OLD_CUDA_CAVEAT = "ComfyUI's fast kernels need a torch that is built for CUDA 13."
_SHARE_FOR_WEIGHTS = 0.75


class Gpu(NamedTuple):
    name: str
    native: frozenset[Matmul]
    caveat: str = ""
    """Why the GPU runs fewer formats than its owner may expect."""
    int4_as_int8: bool = False
    """NVIDIA's GPUs after RTX 40 have no INT4 units, so they round W4A4's inputs to 8 bits."""
    memory: int | None = None
    """In bytes, if it is known."""

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("NVIDIA ").removeprefix("GeForce ")

    @property
    def room(self) -> int | None:
        """The bytes that a model may take. The rest is for the activations and for the desktop."""
        return self.memory and int(self.memory * _SHARE_FOR_WEIGHTS)


def nvidia_gpu(name: str, capability: tuple[int, ...], has_cuda_13: bool = True) -> Gpu:
    if capability == (7, 5) and _WITHOUT_TENSOR_CORES.search(name):
        return Gpu(name, frozenset(), "It has no tensor cores.")
    native = frozenset(kind for kind, first in FIRST_CAPABILITY.items() if capability >= first)
    if has_cuda_13 or not native:
        return Gpu(name, native, int4_as_int8=capability >= (9, 0))
    return Gpu(name, native - NEEDS_CUDA_13, _OLD_CUDA_CAVEAT)


def amd_gpu(name: str, architecture: str) -> Gpu:
    """``architecture`` is as ROCm names it, such as ``gfx1100``."""
    generations = {"gfx12": RDNA4, "gfx11": RDNA3, "gfx95": frozenset({Matmul.FP8})}
    return Gpu(name, generations.get(architecture[:5], frozenset()))


def apple_gpu(name: str) -> Gpu:
    return Gpu(name, frozenset(), _APPLE_CAVEAT)


def as_gpu(given: Gpu | str | None) -> Gpu | None:
    """The GPU that an option names, or None if the option is not set."""
    return (named_gpu(given) if given.strip() else None) if isinstance(given, str) else given


def named_gpu(name: str) -> Gpu:
    """Look up a GPU by model (``RTX 3060``, ``RX 7900``) or by architecture (``sm_89``)."""
    return _gpu_named(name.strip())._replace(memory=memory_in(name))


def _gpu_named(name: str) -> Gpu:
    text = re.sub(r"[_-]", " ", re.sub(r",? +\d+ ?gi?b$", "", name.lower()))
    if match := re.fullmatch(r"(?:sm ?)?(1?\d)\.?(\d)", text):
        return nvidia_gpu(f"SM {match[1]}.{match[2]}", (int(match[1]), int(match[2])))
    if re.fullmatch(r"gfx\w+", text):
        return amd_gpu(name, text)
    if match := re.search(r"(?:\brx|radeon(?: ai)?(?: pro)?) ?[wr]?(\d)\d\d\d(?!\d)", text):
        return amd_gpu(name, {"7": "gfx11", "8": "gfx11", "9": "gfx12"}.get(match[1], ""))
    if re.search(r"\b(apple|mac\w*|mps|m[1-9])\b", text):
        return apple_gpu(name)
    if re.search(r"\b(intel|arc)\b", text):
        return Gpu(name, frozenset())
    for pattern, capability in _NVIDIA_MODELS.items():
        if any(re.search(pattern, prefix + text) for prefix in ("", "rtx ", "gtx ")):
            return nvidia_gpu(name, capability)
    remedy = (
        "Name a model such as 'RTX 3060', 'RX 7900' or 'Apple M3', or a capability such as 8.6."
    )
    raise WeightpressError(f"The GPU {name!r} is unknown.", remedy)


@cache
def installed_gpu() -> Gpu | None:
    """The first GPU that ``nvidia-smi`` lists, or None if it is missing or fails."""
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


_GIBIBYTES = {
    r"5090": 32,
    r"[34]090|7900 ?xtx": 24,
    r"7900 ?xt": 20,
    r"[45]080|5070 ?ti|4070 ?ti ?super|9070|7800|7900|6[89]\d0": 16,
    r"3060 ?ti": 8,
    r"[45]070|3060|3080 ?ti|[67]700|b580": 12,
    r"[12]080 ?ti": 11,
    r"3080": 10,
    r"[45]060|[35]050|[123]070|[12]080|2060 ?super|[67]600|9060": 8,
    r"[12]060|1660": 6,
}
"""The first match wins. A model that is sold with several sizes has its usual one."""


def memory_in(name: str) -> int | None:
    """In bytes. A size in the name, as in ``RTX 4060 Ti 16GB``, overrules the model's."""
    if size := re.search(r"\b(\d{1,3}) ?gi?b\b", name, re.I):
        return int(size[1]) << 30
    if re.search(r"laptop|mobile", name, re.I):  # Those have less than the model that they name.
        return None
    sizes = (size for model, size in _GIBIBYTES.items() if re.search(model, name, re.I))
    return next((size << 30 for size in sizes), None)
