"""Finding NaN and infinity in stored tensors, without decoding them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from ...kernels.numbers import Array
from ..base.dtypes import BITS, BYTE_VALUES, Shape, to_float32
from ..base.errors import Message
from ..base.text import some
from ..formats.ggml import Ggml
from ..formats.ggml_blocks import BLOCK_TYPES
from .weights import Stored, Weight, pieces_of
from .workers import Pool, Progress, Task, Worker

_FIRST_NOT_FINITE = {
    "F8_E4M3": 0x7F, "F8_E5M2": 0x7C, "F16": 0x7C00, "BF16": 0x7F80, "F32": 0x7F80 << 16,
    "F64": 0x7FF0 << 48,
}  # fmt: skip
"""Without its sign bit, every code from this one upwards is infinity or NaN."""


def not_finite_in(weight: Weight, role: str, start: int, data: Array) -> str | None:
    """Words such as ``NaN at [3, 4]`` for the first such value in ``data``, or None.

    ``data`` are the bytes of the weight's tensor ``role`` from ``start``, in whole blocks.
    """
    part, format = weight.layout[role], weight.format
    if isinstance(format, Ggml) and (block := BLOCK_TYPES.get(format.type_name)):
        size = 4 if block.codes.has_offset else 2
        units = data.reshape(-1, block.size)[:, block.units_at : block.units_at + size]
        found = _first(np.ascontiguousarray(units).ravel(), "F16")
        return found and f"{found[0]} in its scales"
    if (found := _first(data.ravel().view(np.uint8), part.dtype)) is None:
        return None
    if role != "weight":
        return f"{found[0]} in its {role}"
    return _at(found[0], start * 8 // BITS[part.dtype] + found[1], weight.shape)


def not_finite_value(weight: Weight, rows: range, values: Array) -> str | None:
    """The same for rows of a weight in float32."""
    found = _first(values.ravel().view(np.uint8), "F32")
    return found and _at(found[0], rows.start * weight.matrix[1] + found[1], weight.shape)


def find_not_finite(
    weights: Mapping[str, Weight], backend: str, progress: Progress | None
) -> dict[str, str]:
    """Read every stored weight, and return the result of ``not_finite_in`` for those with one."""
    found: dict[str, str] = {}

    def look(name: str, weight: Stored, role: str, piece: range, worker: Worker) -> None:
        data = weight.tensors[role].read(piece.start, piece.stop, worker)
        if what := not_finite_in(weight, role, piece.start, data):
            found.setdefault(name, what)

    stored = {name: weight for name, weight in weights.items() if isinstance(weight, Stored)}
    Pool(backend, sum(weight.nbytes for weight in stored.values()), progress).run(
        Task(len(piece), partial(look, name, weight, role, piece))
        for name, weight in stored.items()
        for role, tensor in weight.tensors.items()
        for piece in pieces_of(weight, tensor)
    )
    return found


def not_finite_warning(found: Mapping[str, str], file: Path) -> Message:
    """``found`` has the result of ``not_finite_in`` for each weight that has one."""
    (name, what), *others = sorted(found.items(), key=lambda item: ("NaN" not in item[1], item[0]))
    cause = f"it holds {what}."
    if others:
        cause += f" These hold NaN or infinity too: {some(other for other, _ in others)}."
    remedy = "The model is damaged: download or export it again."
    if "NaN" not in what:
        remedy = "Unless that is an attention mask, the model is damaged: download it again."
    return Message(cause, remedy, file, name)


def _at(what: str, index: int, shape: Shape) -> str:
    return f"{what} at {[int(i) for i in np.unravel_index(index, shape or (1,))]}"


def _first(data: Array, dtype: str) -> tuple[str, int] | None:
    """Whether the first value that is not finite is NaN or infinity, and its index."""
    if not data.size:
        return None
    if (first := _FIRST_NOT_FINITE.get(dtype)) is not None:
        size, sign = BITS[dtype] // 8, 1 << (BITS[dtype] - 1)
        if data.view(f"i{size}").max() < first and data.view(f"u{size}").max() < first | sign:
            return None
    elif dtype not in BYTE_VALUES:
        return None
    values = data.view("f8") if dtype == "F64" else to_float32(data, dtype)
    if not (bad := np.flatnonzero(~np.isfinite(values))).size:
        return None
    is_infinite = np.isinf(values[bad[0]]) or (dtype == "F8_E5M2" and data[bad[0]] & 0x7F == 0x7C)
    return "infinity" if is_infinite else "NaN", int(bad[0])
