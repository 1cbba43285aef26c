"""The header of a GGUF output.

A file has its counts, its metadata, each tensor's name, shape, type and offset, and then the data.
The data starts at a multiple of 32 bytes, and each tensor is padded to one.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..base.dtypes import Shape
from ..base.errors import WeightpressError
from ..base.text import brief
from .base import Header
from .gguf_metadata import TRUE_SHAPE, has_arrays, packed_field, packed_fields, packed_string
from .safetensors import ALIGNMENT

_VERSION = 3
_PADDING = 32
_MOST_DIMENSIONS = 4
_LONGEST_NAME = 127
"""In bytes. This is the limit of ComfyUI-GGUF's tools and of stable-diffusion.cpp."""


def make_header(tensors: Iterable[tuple[str, str, Shape]], metadata: Mapping[str, str]) -> Header:
    """Build the header for tensors that are given as (name, GGML type, the model's shape)."""
    try:
        return _header(tensors, metadata)
    except UnicodeEncodeError as error:
        cause = f"A name or metadata is not Unicode: {brief(error.object[error.start :], 40)}."
        raise WeightpressError(cause, "Change it.") from None


def _header(tensors: Iterable[tuple[str, str, Shape]], metadata: Mapping[str, str]) -> Header:
    import gguf

    fields = packed_fields(metadata)
    fields.append(packed_field("general.quantization_version", ["UINT32"], gguf.GGML_QUANT_VERSION))
    tensors = list(tensors)
    keeps_shapes = _keeps_true_shapes(tensors, metadata)
    sized = []
    for name, type_name, shape in tensors:
        if len(name.encode()) > _LONGEST_NAME:
            cause = f"its name is longer than the {_LONGEST_NAME} bytes that GGUF's tools allow."
            raise WeightpressError(
                cause, "Shorten it in the source, or write safetensors.", None, name
            )
        kind = gguf.GGMLQuantizationType[type_name]
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        stored = shape if shape and keeps_shapes else _stored_shape(shape, block_values)
        # llama.cpp's tools drop a leading 1, so such a shape is recorded too.
        if shape and not keeps_shapes and (stored != shape or shape[0] == 1):
            fields.append(packed_field(TRUE_SHAPE + name, ["ARRAY", "INT32"], shape))
        sized.append((name, kind, stored, math.prod(shape) // block_values * block_bytes))
    # Small tensors of odd sizes go last, which is when the stream writes them.
    sized.sort(key=lambda tensor: -math.gcd(tensor[3], ALIGNMENT))
    described, starts, end = [], {}, 0
    for name, kind, stored, size in sized:
        starts[name] = start = _padded(end)
        numbers = struct.pack(f"<I{len(stored)}QIQ", len(stored), *reversed(stored), kind, start)
        described.append(packed_string(name) + numbers)
        end = start + size
    counts = struct.pack("<IQQ", _VERSION, len(described), len(fields))
    data = b"".join([b"GGUF", counts, *fields, *described])
    data = data.ljust(_padded(len(data)), b"\0")
    offsets = {name: len(data) + start for name, start in starts.items()}
    return Header(data, offsets, len(data) + _padded(end), padding=_padded(end) - end)


def _keeps_true_shapes(
    tensors: Sequence[tuple[str, str, Shape]], metadata: Mapping[str, str]
) -> bool:
    """Whether the file gets tensors of five dimensions, and therefore no ``TRUE_SHAPE`` fields.

    diffusers ignores those fields, so it needs the five dimensions. stable-diffusion.cpp opens such
    a file with a second reader, which fails on any array in the metadata.
    """
    import gguf

    if has_arrays(metadata) or all(len(shape) <= _MOST_DIMENSIONS for *_, shape in tensors):
        return False
    return not any(
        math.prod(shape[-1:]) % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][0]
        for _, type_name, shape in tensors
    )


def _padded(size: int) -> int:
    return size + -size % _PADDING


def _stored_shape(shape: Shape, block_values: int) -> Shape:
    """A shape with one to four dimensions, whose rows are whole blocks."""
    if not shape:
        return (1,)
    if shape[-1] % block_values:
        return math.prod(shape) // block_values, block_values
    if len(shape) > _MOST_DIMENSIONS:
        return math.prod(shape[: 1 - _MOST_DIMENSIONS]), *shape[1 - _MOST_DIMENSIONS :]
    return shape


def verify(staged: Path, final: Path, header: Header) -> None:
    """Check that the gguf package can open the written file and finds the same tensors."""
    import gguf

    try:
        # The reader maps the file. It must be dropped here, or Windows could not rename the file.
        found = {t.name: int(t.data_offset) for t in gguf.GGUFReader(staged).tensors}
        fault = None if found == header.offsets else "it finds other tensors"
    except (ValueError, LookupError, OverflowError, OSError, MemoryError) as error:
        fault = str(error)
    if fault:
        cause = f"the gguf package cannot open the result ({fault})."
        raise WeightpressError(cause, "Update that package, and check the disk.", final)
