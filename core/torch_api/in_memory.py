"""Running a conversion into torch tensors instead of a file."""

from __future__ import annotations

import time
from bisect import bisect_right
from typing import NamedTuple

import numpy as np
import torch

from ...kernels.numbers import Array
from ..model.plan import Plan
from ..model.workers import Progress
from ..output.destination import Destination
from ..output.files import WeightFile, place
from ..output.layout import ORIGIN_KEY, lay_out
from ..saving.findings import finished_report
from ..saving.report import Report
from ..saving.save import pool_for
from ..saving.stream import stream
from .tensors import empty_tensor


class InMemory(NamedTuple):
    tensors: dict[str, torch.Tensor]
    metadata: dict[str, str]
    report: Report


def in_memory(plan: Plan, destination: Destination, progress: Progress | None = None) -> InMemory:
    """Return the tensors and metadata that ``save`` would write. The same code produces them."""
    started = time.perf_counter()
    output = place(lay_out(plan, destination), None, ())
    (file,) = output.files
    plan.container.check_unchanged()
    pool = pool_for(output, "auto", progress)
    sink = _Tensors(file)
    (measured,) = stream([file], [sink], pool)
    plan.container.check_unchanged()
    report = finished_report(output, measured, pool, started)
    return InMemory(
        sink.tensors, {k: v for k, v in file.metadata.items() if k != ORIGIN_KEY}, report
    )


class _Tensors:
    """A ``Writable`` that puts the bytes of a safetensors file into torch tensors.

    Each tensor has its own memory, so that a loader can free them one at a time.
    """

    def __init__(self, file: WeightFile) -> None:
        self.tensors = {
            name: empty_tensor(name, dtype, shape, entry.weight.path)
            for entry in file.entries
            for name, dtype, shape in entry.tensors()
        }
        self._bytes = {
            file.header.offsets[name]: tensor.reshape(-1).view(torch.uint8).numpy()
            for name, tensor in self.tensors.items()
            if tensor.numel()
        }
        self._starts = sorted(self._bytes)

    def write(self, offset: int, data: Array | bytes) -> None:
        if offset == 0:  # The header is not needed.
            return
        flat = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data.reshape(-1)
        self._from(offset)[: flat.nbytes] = flat.view(np.uint8)

    def read(self, offset: int, size: int) -> bytes:
        return self._from(offset)[:size].tobytes()

    def _from(self, offset: int) -> Array:
        """The bytes from an offset in the file to the end of the tensor that it lies in."""
        start = self._starts[bisect_right(self._starts, offset) - 1]
        return self._bytes[start][offset - start :]
