"""GGUF files. The ``gguf`` package parses the header, and our own reader reads the weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base import limits
from ..base.dtypes import BITS, Shape
from ..base.errors import DOWNLOAD_AGAIN, Message, WeightpressError
from ..disk.documents import wrong_download
from ..disk.reader import InputFile
from ..disk.tensors import FileTensor
from .base import ContainerFile

SUFFIXES = (".gguf",)
_TRUE_SHAPE = "comfy.gguf.orig_shape."


@dataclass(frozen=True)
class GgmlTensor(FileTensor):
    """A quantized GGUF tensor as a flat array of bytes, with its GGML type and its real shape."""

    type_name: str
    block_values: int
    block_bytes: int
    true_shape: Shape

    @property
    def row_bytes(self) -> int:
        return self.nbytes // self.true_shape[0] if len(self.true_shape) > 1 and self.nbytes else 0


def read_member(path: Path) -> ContainerFile:
    try:
        import gguf
    except ImportError as error:
        remedy = "Install it: pip install gguf."
        raise WeightpressError("reading GGUF needs the gguf package.", remedy, path) from error
    file = InputFile.at(path)
    with path.open("rb") as handle:
        opening = handle.read(24)
    if opening[:4] == b"GGUF" and opening[4:5] > b"\0":  # The version is little-endian.
        for count in (opening[8:16], opening[16:]):
            limits.check(int.from_bytes(count, "little"), limits.TENSORS, "tensors or fields", path)
    try:
        reader = gguf.GGUFReader(path)
        if reader.byte_order != "I":
            remedy = "Convert it with the gguf package's gguf-convert-endian first."
            raise WeightpressError("it is a big-endian GGUF file.", remedy, path)
        tensors = {tensor.name: _tensor(file, tensor, reader.fields) for tensor in reader.tensors}
        metadata = {
            key: field.contents()
            for key, field in reader.fields.items()
            if field.types == [gguf.GGUFValueType.STRING]
        }
    except (ValueError, LookupError, OverflowError, TypeError, RecursionError) as error:
        if "GGMLQuantizationType" in str(error):
            cause = f"it has a type of tensor that the gguf package does not know ({error})."
            raise WeightpressError(cause, "Update that package.", path) from None
        cause = wrong_download(path) or f"it is not a whole GGUF file ({error})."
        raise WeightpressError(cause, DOWNLOAD_AGAIN, path) from None
    renamed = any(name.startswith(("blk.", "enc.blk.")) for name in tensors)
    cause = (
        "its tensors have llama.cpp's names and order, which ComfyUI's stock loaders do not know."
    )
    note = Message(cause, "For ComfyUI, convert the model's safetensors file instead.", path)
    return ContainerFile(file, tensors, metadata, (note,) if renamed else ())


def _tensor(file: InputFile, tensor: Any, fields: dict[str, Any]) -> FileTensor:
    import gguf

    shape = tuple(int(side) for side in reversed(tensor.shape))
    if field := fields.get(_TRUE_SHAPE + tensor.name):
        shape = tuple(int(side) for side in field.contents())
    if math.prod(shape) != tensor.n_elements or min(shape, default=0) < 0:
        raise ValueError(f"{tensor.name} does not have the size of its shape {list(shape)}")
    offset, kind = int(tensor.data_offset), tensor.tensor_type
    if offset + tensor.n_bytes > file.size:
        raise ValueError(f"it is cut short in {tensor.name}")
    if kind.name in BITS:
        return FileTensor(kind.name, shape, file, offset)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    return GgmlTensor("U8", (int(tensor.n_bytes),), file, offset, kind.name, values, size, shape)
