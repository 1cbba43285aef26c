"""Files of ``torch.save``. Only names and shapes are unpickled, and no code from the file runs.

Each storage lies in one piece in the file, both in the zip format and in the format before torch
1.6. So the weights are read from the file when they are needed, as with safetensors. Only a
compressed archive is loaded into memory.
"""

from __future__ import annotations

import io
import math
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..base import limits
from ..base.dtypes import BITS
from ..base.errors import DOWNLOAD_AGAIN, Message, WeightpressError
from ..base.text import some
from ..disk.documents import wrong_download
from ..disk.reader import InputFile
from ..disk.tensors import BytesTensor, FileTensor, Tensor, scalar
from .base import ContainerFile
from .state_dicts import find_state_dict
from .strided import StridedTensor, extent_of
from .unpickling import HoldsCodeError, Unpickler, View

SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_SAVE_AGAIN = "Load it with the program that made it, and save its state_dict with torch.save."
Storages = Mapping[str, Tensor]
"""The bytes of each storage, by its key."""


def read_member(path: Path, weights_key: str | None = None) -> ContainerFile:
    file = InputFile.at(path)
    if cause := wrong_download(path):
        raise WeightpressError(cause, DOWNLOAD_AGAIN, path)
    with path.open("rb") as handle:
        read = _read_archive if handle.peek(4).startswith(b"PK\3\4") else _read_old_format
        try:
            loaded, storages = read(handle, file)
        except HoldsCodeError as error:
            cause = f"the pickle holds code ({error}), which weightpress never runs."
            raise WeightpressError(cause, "Ask its author for a safetensors file.", path) from None
        except WeightpressError:
            raise
        except Exception as error:  # A damaged pickle can raise nearly any kind of error.
            cause = (
                f"it is damaged or cut short, or no file of torch.save ({type(error).__name__})."
            )
            raise WeightpressError(cause, DOWNLOAD_AGAIN, path) from error
    state_dict = find_state_dict(loaded, weights_key, path)
    tensors = {
        name: _tensor(name, value, storages, path) if isinstance(value, View) else scalar(value)
        for name, value in state_dict.values.items()
    }
    if not state_dict.left_out:
        return ContainerFile(file, tensors, {})
    cause = f"what is not the model's weights is left out: {some(state_dict.left_out)}."
    remedy = ""
    if state_dict.alternatives and weights_key is None:
        cause += f" There are other weights under {some(state_dict.alternatives)}."
        remedy = "To take those, set {weights_key}."
    return ContainerFile(file, tensors, {}, (Message(cause, remedy, path),))


def _read_archive(handle: io.BufferedReader, file: InputFile) -> tuple[Any, Storages]:
    with zipfile.ZipFile(handle) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "constants.pkl" in entries:
            cause = "it is a TorchScript program, not a checkpoint."
            remedy = "If you trust it, save torch.jit.load(file).state_dict() with torch.save."
            raise WeightpressError(cause, remedy, file.path)
        if "byteorder" in entries and archive.open(entries["byteorder"]).read(3) == b"big":
            raise WeightpressError("it was saved on a big-endian machine.", _SAVE_AGAIN, file.path)
        size = entries["data.pkl"].file_size
        limits.check(size, limits.PICKLE_BYTES, "bytes besides its tensors", file.path)
        unpickler = Unpickler(io.BytesIO(archive.read(entries["data.pkl"])))
        loaded = unpickler.load()
        storages: dict[str, Tensor] = {}
        for key in unpickler.storages:
            entry = entries[f"data/{key}"]
            if entry.compress_type == zipfile.ZIP_STORED:
                # The data follows a header of 30 bytes, a name and an extra field. The header ends
                # with the lengths of those two.
                handle.seek(entry.header_offset + 26)
                start = entry.header_offset + 30 + sum(struct.unpack("<HH", handle.read(4)))
                storages[key] = _in_file(file, start, entry.file_size)
            else:
                data = archive.read(entry)
                storages[key] = BytesTensor("U8", (len(data),), data)
        return loaded, storages


def _read_old_format(handle: io.BufferedReader, file: InputFile) -> tuple[Any, Storages]:
    """Read the format before torch 1.6: five pickles, then each storage's length and elements."""
    if Unpickler(handle).load() != _OLD_MAGIC:
        raise WeightpressError("it is a pickle, but not from torch.save.", _SAVE_AGAIN, file.path)
    _version, _system = Unpickler(handle).load(), Unpickler(handle).load()
    unpickler = Unpickler(handle)
    loaded = unpickler.load()
    storages = {}
    for key in Unpickler(handle).load():
        (count,) = struct.unpack("<Q", handle.read(8))
        size = count * BITS[unpickler.storages[key].dtype] // 8
        storages[key] = _in_file(file, handle.tell(), size)
        handle.seek(size, io.SEEK_CUR)
    return loaded, {key: storages[key] for key in unpickler.storages}


def _in_file(file: InputFile, offset: int, size: int) -> Tensor:
    if offset + size > file.size:
        cause = f"it is damaged or cut short, by at least {offset + size - file.size:,} bytes."
        raise WeightpressError(cause, DOWNLOAD_AGAIN, file.path)
    return FileTensor("U8", (size,), file, offset)


def _tensor(name: str, view: View, storages: Storages, path: Path) -> Tensor:
    storage = storages[view.storage.key]
    item_size = max(BITS[view.dtype] // 8, 1)
    # torch counts a pair of 4-bit floats as one element.
    shape = (*view.shape[:-1], 2 * math.prod(view.shape[-1:])) if view.dtype == "F4" else view.shape
    if not math.prod(shape):
        return BytesTensor(view.dtype, shape, b"")
    start, extent = view.offset * item_size, extent_of(view.shape, view.strides) * item_size
    if start + extent > storage.nbytes or math.prod(shape) >= 2**61:
        raise WeightpressError("it reaches beyond its data.", DOWNLOAD_AGAIN, path, name)
    contiguous = all(
        side == 1 or stride == math.prod(view.shape[axis + 1 :])
        for axis, (side, stride) in enumerate(zip(view.shape, view.strides, strict=True))
    )
    if contiguous and isinstance(storage, FileTensor):
        return FileTensor(view.dtype, shape, storage.file, storage.offset + start)
    return StridedTensor(view.dtype, shape, storage, start, item_size, view.shape, view.strides)
