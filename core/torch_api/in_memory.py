"""Running a conversion into torch tensors instead of a file."""

from __future__ import annotations

import time
from bisect import bisect_right
from typing import NamedTuple

import numpy as np
import torch

from ...kernels.numbers import Array
from ..job import Job, finished_report
from ..output.files import WeightFile
from ..output.layout import ORIGIN_KEY
from ..reports.report import Report
from ..saving.stream import stream
from ..weights.workers import Pool, with_sound_backend
from .tensors import empty_tensor


class InMemory(NamedTuple):
    tensors: dict[str, torch.Tensor]
    metadata: dict[str, str]
    report: Report


def run_in_memory(job: Job) -> InMemory:
    """Return the tensors and metadata that ``run`` would write. The same code produces them."""
    started, (file,) = time.perf_counter(), job.output.files
    sink = _Tensors(file)

    def fill(pool: Pool) -> Report:
        job.plan.container.check_unchanged()
        (stats,) = stream([file], [sink], pool)
        job.plan.container.check_unchanged()
        return finished_report(job, stats, pool, started)

    size, options = job.output.tensor_bytes, job.options
    report = with_sound_backend(
        fill, options.backend, size, options.progress, job.benefits_from_gpu
    )
    metadata = {key: value for key, value in file.metadata.items() if key != ORIGIN_KEY}
    return InMemory(sink.tensors, metadata, report)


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
