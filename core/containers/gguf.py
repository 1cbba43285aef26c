"""Reading GGUF. Its tensors get the shapes and the names that ComfyUI knows."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from ..base.dtypes import BITS
from ..base.errors import DOWNLOAD_AGAIN, Finding, Message, WeightpressError, explained
from ..disk.documents import wrong_download
from ..disk.reader import InputFile
from ..disk.tensors import FileTensor, Tensor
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
from .gguf_tensors import GgmlTensor, reshaped, shape_of
from .gguf_text_encoders import text_model
from .gguf_tokenizers import embedded_tokenizer, tokenizer_as_bytes
from .gguf_towers import TOWERS, mmproj_files, with_tower

SUFFIXES = (".gguf",)
ENCODER_LABELS = ("t5", "t5encoder", "llama", "qwen2vl", "qwen3", "qwen3vl")
TOKEN_TABLE = "token_embd.weight"
"""ComfyUI-GGUF unpacks a large table of this name only once, and not for each prompt."""
_ONLY_IN_SDXL = re.compile(r".*input_blocks\.\d+\.1\.transformer_blocks\.1\.")


def read_member(path: Path) -> ContainerFile:
    if find_spec("gguf") is None:
        remedy = "Install it: pip install gguf."
        raise WeightpressError("reading GGUF needs the gguf package.", remedy, path)
    with _damage_explained(path):
        member, fields = _read(path)
        if any(name.startswith(("blk.", "enc.blk.", "v.blk.")) for name in member.tensors):
            return _as_text_encoder(member, fields)
        if has_encoder_label(member.metadata):
            return member._replace(tensors=_as_before_writing(member.tensors))
        return _with_true_shapes(member, fields)


def has_encoder_label(metadata: Mapping[str, str]) -> bool:
    """Whether a GGUF file has a label that ComfyUI-GGUF's loaders for text encoders accept."""
    return metadata.get(ARCHITECTURE) in ENCODER_LABELS


def is_mmproj(metadata: Mapping[str, str]) -> bool:
    """Whether a GGUF file holds only the vision tower of a text encoder."""
    return metadata.get(ARCHITECTURE) == "clip"


def _read(path: Path) -> tuple[ContainerFile, dict[str, Field]]:
    file = InputFile.at(path)
    fields, described = read_header(file)
    if (parts := fields.get("split.count")) and parts.value != 1:
        remedy = "Join the parts first, with llama.cpp's llama-gguf-split --merge."
        raise WeightpressError("it is one part of a split GGUF file.", remedy, path)
    tensors = {tensor.name: _tensor(file, tensor, fields) for tensor in described}
    return ContainerFile(file, tensors, read_metadata(fields)), fields


@contextmanager
def _damage_explained(path: Path) -> Iterator[None]:
    try:
        yield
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


def _with_true_shapes(member: ContainerFile, fields: Mapping[str, Field]) -> ContainerFile:
    """Undo what other tools do to the shapes of a diffusion model's tensors."""
    tensors = member.tensors
    stored = {name: shape_of(tensor) for name, tensor in tensors.items()}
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
    mended = {name: reshaped(tensors[name], shape) for name, shape in shapes.items()}
    return member._replace(tensors={**tensors, **mended}, findings=findings)


def _as_text_encoder(member: ContainerFile, fields: Mapping[str, Field]) -> ContainerFile:
    path, architecture = member.file.path, member.metadata.get(ARCHITECTURE)
    if not architecture or not (tensors := text_model(member.tensors, fields)):
        cause = "its tensors have llama.cpp's names, which weightpress cannot translate for it."
        remedy = "For ComfyUI's stock loaders, convert the model's safetensors file instead."
        if is_mmproj(member.metadata):
            cause = "it is the vision tower of a text encoder."
            remedy = "Give the encoder's file, and this one is joined with it."
        return member._replace(notes=(Message(cause, remedy, path),))
    cause = "The tensors that ComfyUI uses are read under its names, in place of llama.cpp's."
    member = member._replace(tensors=tensors, notes=(Message(cause, is_note=True),))
    if architecture in TOWERS:
        member = _joined_with_tower(member, architecture)
    elif architecture == "gemma4":
        cause = "it has no vision or audio tower, so it encodes only text."
        remedy = "For images or sound, convert the model's safetensors file instead."
        member = member._replace(notes=(*member.notes, Message(cause, remedy, path)))
    return member._replace(tensors={**member.tensors, **embedded_tokenizer(fields)})


def _joined_with_tower(member: ContainerFile, architecture: str) -> ContainerFile:
    for path in mmproj_files(member.file.path):
        with explained("read", path), _damage_explained(path):
            mmproj, _ = _read(path)
            tensors = with_tower(architecture, dict(member.tensors), mmproj.tensors)
        if tensors:
            note = Message(f"The vision tower is read from {path.name}.", is_note=True)
            notes = *member.notes, note
            return member._replace(tensors=tensors, notes=notes, joined=(mmproj.file,))
    cause = "it has no vision tower, and no mmproj file that fits it lies beside it."
    if architecture == "qwen3vl":
        cause += " Without one, ComfyUI takes it for Qwen3."
    remedy = "Put the model's mmproj file there, under the same name with -mmproj added."
    # Most workflows give Gemma 3 and Qwen3.5 only text.
    note = Message(cause, remedy, member.file.path, is_note=not architecture.endswith("vl"))
    return member._replace(notes=(*member.notes, note))


def _as_before_writing(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo what a text encoder with ComfyUI's names needed in order to load in ComfyUI-GGUF."""
    result = {name: tokenizer_as_bytes(name, tensor) for name, tensor in tensors.items()}
    if TOKEN_TABLE in result:
        prefixes = ("model.language_model.", "model.")
        prefix = next((p for p in prefixes if any(name.startswith(p) for name in result)), None)
        result[f"{prefix}embed_tokens.weight" if prefix else "shared.weight"] = result.pop(
            TOKEN_TABLE
        )
    return result
