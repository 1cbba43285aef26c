"""Reading GGUF. Its tensors get the shapes and the names that ComfyUI knows."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ..base.dtypes import BITS, Shape
from ..base.errors import DOWNLOAD_AGAIN, Finding, Message, WeightpressError
from ..disk.documents import wrong_download
from ..disk.reader import InputFile
from ..disk.tensors import FileTensor, MappedTensor, Tensor
from .base import ContainerFile
from .gguf_reader import (
    ARCHITECTURE,
    TRUE_SHAPE,
    BigEndianError,
    Field,
    TensorInfo,
    read_header,
    read_metadata,
)
from .gguf_shapes import lost_shapes
from .gguf_text_encoders import WITH_VISION_TOWER, encoder_of, unpaired_rows

SUFFIXES = (".gguf",)
_ONLY_IN_SDXL = re.compile(r".*input_blocks\.\d+\.1\.transformer_blocks\.1\.")


@dataclass(frozen=True)
class GgmlType:
    """The GGML type and the shape of a tensor that is read as a flat array of bytes."""

    type_name: str
    block_values: int
    block_bytes: int
    true_shape: Shape


@dataclass(frozen=True)
class GgmlTensor(GgmlType, FileTensor):
    @property
    def row_bytes(self) -> int:
        return self.nbytes // self.true_shape[0] if len(self.true_shape) > 1 and self.nbytes else 0


@dataclass(frozen=True)
class _ReorderedGgmlTensor(GgmlType, MappedTensor):
    pass


def read_member(path: Path) -> ContainerFile:
    if find_spec("gguf") is None:
        remedy = "Install it: pip install gguf."
        raise WeightpressError("reading GGUF needs the gguf package.", remedy, path)
    file = InputFile.at(path)
    try:
        fields, described = read_header(file)
        if (parts := fields.get("split.count")) and parts.value != 1:
            remedy = "Join the parts first, with llama.cpp's llama-gguf-split --merge."
            raise WeightpressError("it is one part of a split GGUF file.", remedy, path)
        tensors = {tensor.name: _tensor(file, tensor, fields) for tensor in described}
        member = ContainerFile(file, tensors, read_metadata(fields))
        if any(name.startswith(("blk.", "enc.blk.", "v.blk.")) for name in tensors):
            return _as_text_encoder(member, tensors, fields)
        return _with_true_shapes(member, tensors, fields)
    except BigEndianError:
        remedy = "Convert it with the gguf package's gguf-convert-endian first."
        raise WeightpressError("it is a big-endian GGUF file.", remedy, path) from None
    except (ValueError, LookupError, OverflowError, TypeError, RecursionError) as error:
        if "GGMLQuantizationType" in str(error):
            cause = f"it has a type of tensor that the gguf package does not know ({error})."
            raise WeightpressError(cause, "Update that package.", path) from None
        cause = wrong_download(path) or f"it is not a whole GGUF file ({error})."
        raise WeightpressError(cause, DOWNLOAD_AGAIN, path) from None


def _tensor(file: InputFile, tensor: TensorInfo, fields: Mapping[str, Field]) -> FileTensor:
    import gguf

    name, shape, kind, offset, nbytes = tensor
    if field := fields.get(TRUE_SHAPE + name):
        shape = tuple(int(side) for side in field.value)
    if math.prod(shape) != math.prod(tensor.shape) or min(shape, default=0) < 0:
        raise ValueError(f"{name} does not have the size of its shape {list(shape)}")
    if offset + nbytes > file.size:
        raise ValueError(f"it is cut short in {name}")
    if kind in BITS:
        return FileTensor(kind, shape, file, offset)
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return GgmlTensor("U8", (nbytes,), file, offset, kind, values, size, shape)


def _shape_of(tensor: FileTensor) -> Shape:
    return tensor.true_shape if isinstance(tensor, GgmlTensor) else tensor.shape


def _with_true_shapes(
    member: ContainerFile, tensors: Mapping[str, FileTensor], fields: Mapping[str, Field]
) -> ContainerFile:
    """Undo what other tools do to the shapes of a diffusion model's tensors."""
    stored = {name: _shape_of(tensor) for name, tensor in tensors.items()}
    shapes = {n: s for n, s in lost_shapes(stored).items() if TRUE_SHAPE + n not in fields}
    findings: tuple[Finding, ...] = ()
    if shapes:
        name = min(shapes)
        cause = (
            f"it is stored as {list(stored[name])} and not as {list(shapes[name])}, "
            "which some loaders refuse."
        )
        message = Message(cause, "A converted copy has the true shape.", member.file.path, name)
        findings = (Finding("dropped_dimension", message),)
    # stable-diffusion.cpp names no architecture, and stores SDXL's projections as convolutions.
    if ARCHITECTURE not in member.metadata and any(map(_ONLY_IN_SDXL.match, tensors)):
        for name, shape in stored.items():
            if shape[2:] == (1, 1) and re.search(r"_blocks?\..*\.proj_(in|out)\.", name):
                shapes[name] = shape[:2]
    mended = {name: _reshaped(tensors[name], shape) for name, shape in shapes.items()}
    return member._replace(tensors={**tensors, **mended}, findings=findings)


def _reshaped(tensor: FileTensor, shape: Shape) -> FileTensor:
    if isinstance(tensor, GgmlTensor):
        return replace(tensor, true_shape=shape)
    return replace(tensor, shape=shape)


def _as_text_encoder(
    member: ContainerFile, tensors: Mapping[str, FileTensor], fields: Mapping[str, Field]
) -> ContainerFile:
    path, architecture = member.file.path, member.metadata.get(ARCHITECTURE)
    if not architecture or (encoder := encoder_of(tensors, fields)) is None:
        cause = "its tensors have llama.cpp's names, which weightpress cannot translate for it."
        remedy = "For ComfyUI's stock loaders, convert the model's safetensors file instead."
        return member._replace(notes=(Message(cause, remedy, path),))
    renamed: dict[str, Tensor] = {new: tensors[old] for old, new in encoder.names.items()}
    for name, heads in encoder.heads.items():
        renamed[encoder.names[name]] = _with_unpaired_rows(tensors[name], heads)
    cause = "The tensors that ComfyUI uses are read under its names, in place of llama.cpp's."
    notes = [Message(cause, is_note=True)]
    if architecture in WITH_VISION_TOWER:
        cause = "it has no vision tower, since llama.cpp keeps that in a separate mmproj file."
        remedy = "To give the encoder images, convert the model's safetensors file instead."
        notes.append(Message(cause, remedy, path))
    return member._replace(tensors=renamed | dict(encoder.added), notes=tuple(notes))


def _with_unpaired_rows(tensor: FileTensor, heads: int) -> Tensor:
    rows = _shape_of(tensor)[0]
    if heads < 1 or not tensor.nbytes or rows % (2 * heads):
        raise ValueError(f"{rows} rows do not divide into {heads} attention heads")
    unpair = partial(unpaired_rows, head_rows=rows // heads, row_bytes=tensor.nbytes // rows)
    mapped = tensor.dtype, tensor.shape, tensor, (tensor.nbytes // heads,) * 2, unpair
    if not isinstance(tensor, GgmlTensor):
        return MappedTensor(*mapped)
    described = tensor.type_name, tensor.block_values, tensor.block_bytes, tensor.true_shape
    return _ReorderedGgmlTensor(*mapped, *described)
