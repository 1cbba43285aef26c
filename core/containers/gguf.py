"""Reading GGUF. The ``gguf`` package parses the header, and our own reader reads the weights."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..base import limits
from ..base.dtypes import BITS, Shape
from ..base.errors import DOWNLOAD_AGAIN, Message, WeightpressError
from ..disk.documents import wrong_download
from ..disk.reader import InputFile
from ..disk.tensors import FileTensor, MappedTensor, Tensor
from .base import ContainerFile, Flaw
from .gguf_encoders import WITH_VISION_TOWER, encoder_of, unpaired_rows
from .gguf_metadata import ARCHITECTURE, TRUE_SHAPE, read_metadata

SUFFIXES = (".gguf",)
_LEADING_ONE = {
    "lumina2": (r"(x|cap)_pad_token", 2),
    "wan": (r".*\.modulation|img_emb\.emb_pos", 3),
}
"""By architecture, the tensors from which llama.cpp's tools drop a leading 1, and their rank."""
_ONLY_IN_SDXL = re.compile(r".*input_blocks\.\d+\.1\.transformer_blocks\.1\.")


@dataclass(frozen=True)
class GgmlType:
    """What a flat array of bytes in a GGUF file stands for."""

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
        if (parts := reader.fields.get("split.count")) and parts.contents() != 1:
            remedy = "Join the parts first, with llama.cpp's llama-gguf-split --merge."
            raise WeightpressError("it is one part of a split GGUF file.", remedy, path)
        tensors = {tensor.name: _tensor(file, tensor, reader.fields) for tensor in reader.tensors}
        member = ContainerFile(file, tensors, read_metadata(reader.fields))
        if any(name.startswith(("blk.", "enc.blk.", "v.blk.")) for name in tensors):
            return _as_text_encoder(member, tensors, reader.fields)
        return _with_true_ranks(member, tensors)
    except (ValueError, LookupError, OverflowError, TypeError, RecursionError) as error:
        if "GGMLQuantizationType" in str(error):
            cause = f"it has a type of tensor that the gguf package does not know ({error})."
            raise WeightpressError(cause, "Update that package.", path) from None
        cause = wrong_download(path) or f"it is not a whole GGUF file ({error})."
        raise WeightpressError(cause, DOWNLOAD_AGAIN, path) from None


def _tensor(file: InputFile, tensor: Any, fields: dict[str, Any]) -> FileTensor:
    import gguf

    shape = tuple(int(side) for side in reversed(tensor.shape))
    if field := fields.get(TRUE_SHAPE + tensor.name):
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


def _shape_of(tensor: FileTensor) -> Shape:
    return tensor.true_shape if isinstance(tensor, GgmlTensor) else tensor.shape


def _with_true_ranks(member: ContainerFile, tensors: Mapping[str, FileTensor]) -> ContainerFile:
    """Undo what other tools do to the dimensions of size 1 in a diffusion model's tensors."""
    architecture = member.metadata.get(ARCHITECTURE)
    pattern, rank = _LEADING_ONE.get(architecture or "", ("", 0))
    # stable-diffusion.cpp names no architecture, and stores SDXL's projections as convolutions.
    is_sdxl = architecture is None and any(map(_ONLY_IN_SDXL.match, tensors))
    mended: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        shape = old = _shape_of(tensor)
        if len(old) == rank - 1 and re.fullmatch(pattern, name):
            shape = (1, *old)
        elif is_sdxl and old[2:] == (1, 1) and re.search(r"_blocks?\..*\.proj_(in|out)\.", name):
            shape = old[:2]
        if shape != old and isinstance(tensor, GgmlTensor):
            mended[name] = replace(tensor, true_shape=shape)
        elif shape != old:
            mended[name] = replace(tensor, shape=shape)
    flaws: tuple[Flaw, ...] = ()
    if mended and not is_sdxl:
        cause = "its leading dimension of 1 was dropped, which some loaders refuse."
        remedy = "A converted copy has it again."
        flaws = (Flaw("dropped_dimension", Message(cause, remedy, member.file.path, min(mended))),)
    return member._replace(tensors={**tensors, **mended}, flaws=flaws)


def _as_text_encoder(
    member: ContainerFile, tensors: Mapping[str, FileTensor], fields: Mapping[str, Any]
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
    notes = [Message(cause, advice=True)]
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
