"""Which GPU the user has, without importing torch."""

from __future__ import annotations

import re
import shutil
from typing import NamedTuple

from .messages import WeightpressError

_MODELS = {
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


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, ...]


def named_gpu(name: str) -> Gpu:
    """From a model, such as ``RTX 3060`` or ``4090``, or a compute capability such as ``sm_89``."""
    text = re.sub(r"[_-]", " ", name.strip().lower())
    if match := re.fullmatch(r"(?:sm ?)?(1?\d)\.?(\d)", text):
        return Gpu(f"SM {match[1]}.{match[2]}", (int(match[1]), int(match[2])))
    for pattern, capability in _MODELS.items():
        if any(re.search(pattern, prefix + text) for prefix in ("", "rtx ", "gtx ")):
            return Gpu(name.strip(), capability)
    remedy = "Name an NVIDIA model such as 'RTX 3060', or its compute capability such as 8.6."
    raise WeightpressError(f"The GPU {name!r} is unknown.", remedy)


def installed_gpu() -> Gpu | None:
    if (program := shutil.which("nvidia-smi")) is None:
        return None
    import subprocess

    query = [program, "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=5, check=True).stdout
    except (OSError, subprocess.SubprocessError, UnicodeDecodeError):
        return None
    match = re.match(r"(.+), (\d+)\.(\d+)", answer)
    return Gpu(match[1], (int(match[2]), int(match[3]))) if match else None
