"""Measuring one run of a workflow, and judging its result. Importing this imports ComfyUI."""

from __future__ import annotations

import io
import threading
import time
from pathlib import Path
from typing import Any

import comfy.model_management as management
import numpy as np
import psutil
import torch
from server import PromptServer

from ...core.disk.staging import write_file
from .pictures import thumbnail

_SAMPLE_SECONDS = 0.05
_COMPARED_FRAMES = 8
_BLANK = 1 / 255
"""A picture is blank if none of its colours varies by more than this standard deviation."""


def clear_after_this_prompt() -> None:
    """Ask for what ComfyUI's button "Free model and node cache" does."""
    PromptServer.instance.prompt_queue.set_flag("free_memory", True)


class Meter:
    """Watches the memory until it is stopped, or until the running prompt ends."""

    def __init__(self) -> None:
        self._started, self._stopped = time.perf_counter(), threading.Event()
        self._device = management.get_torch_device()
        self._ram = self._vram = 0
        threading.Thread(target=self._watch, name="weightpress meter", daemon=True).start()

    def stop(self) -> dict[str, Any]:
        self._stopped.set()
        self._look()
        seconds = time.perf_counter() - self._started
        return {"seconds": seconds, "peak_ram": self._ram, "peak_vram": self._vram or None}

    def _watch(self) -> None:
        running = PromptServer.instance.prompt_queue.currently_running
        prompts = list(running)
        while list(running) == prompts and not self._stopped.wait(_SAMPLE_SECONDS):
            self._look()

    def _look(self) -> None:
        self._ram = max(self._ram, psutil.Process().memory_info().rss)
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            self._vram = max(self._vram, total - free)


def judged(result: Any, frames_file: Path) -> dict[str, Any]:
    """The ``picture`` and the ``fault`` of images or of a latent. Some frames go to the file."""
    if not isinstance(result, torch.Tensor):
        samples = result["samples"]
        parts = samples.unbind() if samples.is_nested else [samples]
        return {"picture": None, "fault": _fault([part.reshape(-1, 1) for part in parts], 0)}
    indexes = torch.linspace(0, len(result) - 1, min(len(result), _COMPARED_FRAMES)).round().long()
    frames = result[indexes].to("cpu", torch.float32)
    fault = _fault([frame.flatten(0, 1) for frame in frames], _BLANK)
    frames = frames.nan_to_num().clamp(0, 1)
    np.save(data := io.BytesIO(), (255 * frames).round().byte().numpy())
    with write_file(frames_file) as sink:
        sink.write(0, data.getvalue())
    return {"picture": thumbnail(frames[len(frames) // 2]), "fault": fault}


def _fault(parts: list[torch.Tensor], least_spread: float) -> str | None:
    """Each part has one column for each colour. A video's first frame is often given."""
    if not all(part.isfinite().all() for part in parts):
        return "NaN"
    later = parts[len(parts) // 2 :]
    return "blank" if all(part.float().std(0).max() <= least_spread for part in later) else None
