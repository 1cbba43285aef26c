"""Files of ``torch.save``, opened with ``weights_only`` so that nothing in them runs.

In the zip format each storage lies whole in the file, so only the names and shapes are unpickled
and the weights are read like any others. The format before torch 1.6 is loaded into memory.
"""

from __future__ import annotations

import pickle
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...kernels.numbers import Array
from ..documents import wrong_download
from ..dtypes import BITS
from ..files import InputFile, Reader
from ..messages import DOWNLOAD_AGAIN, Message, WeightpressError, some
from ..tensors import FileTensor, Tensor, scalar
from .base import Member

SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_SAFE_TORCH = "2.6"
_WRAPPERS = ("state_dict", "module", "model")


@dataclass(frozen=True)
class _StridedTensor(FileTensor):
    """A view that was saved as it was, such as a transpose. ``strides`` count elements."""

    strides: tuple[int, ...]

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        item, size = BITS[self.dtype] // 8, self.nbytes // self.shape[0]
        first, last = start // size, -(-stop // size)
        shape, strides = (last - first, *self.shape[1:]), [item * s for s in self.strides]
        extent = item * _extent(shape, self.strides)
        data = reader.read(self.file, self.offset + first * strides[0], extent)
        rows = np.ndarray(shape, f"u{item}", data, strides=strides)
        return np.ascontiguousarray(rows).ravel().view(np.uint8)[start % size :][: stop - start]


def read_member(path: Path) -> Member:
    file = InputFile.at(path)
    if cause := wrong_download(path):
        raise WeightpressError(cause, DOWNLOAD_AGAIN, path)
    records = _records(path)
    found = _member(file, _load(path, "meta"), records) if records else None
    if found := found or _member(file, _load(path, "cpu"), None):
        return found
    raise WeightpressError("it holds tensors with no data.", DOWNLOAD_AGAIN, path)


def _load(path: Path, device: str) -> Any:
    try:
        import torch
    except ImportError as error:
        raise WeightpressError("reading a pickle needs torch.", "Install it.", path) from error
    if torch.__version__ < _SAFE_TORCH:
        cause = f"torch {torch.__version__} can be made to run a pickle's code (CVE-2025-32434)."
        raise WeightpressError(cause, "Update torch to 2.6, or use a safetensors file.", path)
    try:
        return torch.load(path, map_location=device, weights_only=True)
    except Exception as error:  # Damage surfaces as nearly any kind.
        named = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and named:
            cause = f"the pickle holds code ({named[1]}), which weightpress never runs."
            raise WeightpressError(cause, "Ask its author for a safetensors file.", path) from error
        cause = f"it is damaged or cut short, or no file of torch.save ({type(error).__name__})."
        raise WeightpressError(cause, DOWNLOAD_AGAIN, path) from error


def _records(path: Path) -> dict[int, int]:
    """Where each storage starts, and its size; empty unless they can be read in place."""
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive, path.open("rb") as handle:
            records = {}
            for entry in archive.infolist():
                if entry.compress_type != zipfile.ZIP_STORED:
                    return {}
                handle.seek(entry.header_offset + 26)
                start = entry.header_offset + 30 + sum(struct.unpack("<HH", handle.read(4)))
                handle.seek(start)
                if entry.filename.endswith("/byteorder") and handle.read(6) != b"little":
                    return {}
                if "/data/" in entry.filename:
                    records[start] = entry.file_size
            return records
    except (zipfile.BadZipFile, struct.error, ValueError, NotImplementedError):
        return {}


def _member(file: InputFile, loaded: Any, records: Mapping[int, int] | None) -> Member | None:
    import torch

    from .torch_tensors import TorchTensor, describe

    weights, left_out = _unwrap(loaded, file.path)
    only_numbers = all(type(value) is float for value in weights.values())  # A map of scales.
    tensors: dict[str, Tensor] = {}
    for name, value in weights.items():
        if only_numbers:
            tensors[name] = scalar(value)
        elif not isinstance(value, torch.Tensor):
            left_out.append(name)
        else:
            dtype, shape = describe(name, value, file.path)
            if records is None and not value.is_meta:
                tensors[name] = TorchTensor(dtype, shape, value, file.path)
            elif records and (placed := _in_place(value, dtype, shape, file, records)):
                tensors[name] = placed
            else:
                return None
    if not tensors:
        cause = f"it holds no tensors at its top or under {some(_WRAPPERS)}."
        raise WeightpressError(cause, "Save the model's state_dict by itself.", file.path)
    note = Message(f"what is not a weight is left out: {some(left_out)}.", "", file.path)
    return Member(file, tensors, {}, (note,) if left_out else ())


def _unwrap(loaded: Any, path: Path) -> tuple[dict[str, Any], list[str]]:
    if not isinstance(loaded, Mapping):
        cause = f"it holds a {type(loaded).__name__}, not named tensors."
        raise WeightpressError(cause, "Save the model's state_dict by itself.", path)
    left_out = []
    for _ in _WRAPPERS:
        keys = _WRAPPERS if len(loaded) != 1 else loaded
        if (key := next((k for k in keys if isinstance(loaded.get(k), Mapping)), None)) is not None:
            left_out += [str(other) for other in loaded if other != key]
            loaded = loaded[key]
    return {str(name): value for name, value in loaded.items()}, left_out


def _in_place(
    value: Any, dtype: str, shape: tuple[int, ...], file: InputFile, records: Mapping[int, int]
) -> Tensor | None:
    """None where this torch does not say where the storage lies, or says so wrongly."""
    if not value.numel():
        return FileTensor(dtype, shape, file, 0)
    start, item = getattr(value.untyped_storage(), "_checkpoint_offset", -1), value.element_size()
    end = (value.storage_offset() + _extent(value.shape, value.stride())) * item
    if end > records.get(start, 0) or value.is_conj() or value.is_neg():
        return None
    offset = start + value.storage_offset() * item
    if value.is_contiguous():
        return FileTensor(dtype, shape, file, offset)
    return _StridedTensor(dtype, shape, file, offset, value.stride()) if dtype != "F4" else None


def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
