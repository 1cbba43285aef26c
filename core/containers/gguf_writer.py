"""Building the header of a GGUF output, and checking the finished file.

A file has its counts, its metadata, each tensor's name, shape, type and offset, and then the data.
The data starts at a multiple of 32 bytes, and each tensor is padded to one.
"""

from __future__ import annotations

import io
import json
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.dtypes import Shape
from ..base.errors import WeightpressError
from ..base.text import brief
from ..disk.documents import parse_json
from .base import Header
from .gguf_reader import FILE_TYPE, PACKING, STRUCTURE, TRUE_SHAPE, TYPES_KEY, Field
from .safetensors import ALIGNMENT

if TYPE_CHECKING:
    from gguf import GGUFWriter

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

    fields = _fields(metadata)
    fields["general.quantization_version"] = Field(["UINT32"], gguf.GGML_QUANT_VERSION)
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
            fields[TRUE_SHAPE + name] = Field(["ARRAY", "INT32"], shape)
        sized.append((name, kind, stored, math.prod(shape) // block_values * block_bytes))
    # Small tensors of odd sizes go last, which is when the stream writes them.
    sized.sort(key=lambda tensor: -math.gcd(tensor[3], ALIGNMENT))
    writer = _new_writer()
    for key, (kinds, value) in fields.items():
        writer.add_key_value(key, value, *(gguf.GGUFValueType[kind] for kind in kinds))
    starts, end = {}, 0
    for name, kind, stored, size in sized:
        # With raw_dtype, any numpy dtype but uint8 means that the shape counts values, not bytes.
        writer.add_tensor_info(name, stored, np.dtype(np.float32), size, raw_dtype=kind)
        starts[name] = _padded(end)
        end = starts[name] + size
    data = _header_bytes(writer)
    offsets = {name: len(data) + start for name, start in starts.items()}
    return Header(data, offsets, len(data) + _padded(end), padding=_padded(end) - end)


def _fields(metadata: Mapping[str, str]) -> dict[str, Field]:
    """Restore each entry's recorded type. Text that does not fit its type stays a string."""
    try:
        types = parse_json(metadata.get(TYPES_KEY, "{}"), TYPES_KEY, None)
    except WeightpressError:
        types = {}
    types[FILE_TYPE] = ["UINT32"]
    fields = {}
    for key, text in metadata.items():
        if key == TYPES_KEY or STRUCTURE.fullmatch(key):
            continue
        try:
            fields[key] = _checked_field(types[key], json.loads(text))
        except (LookupError, TypeError, ValueError, OverflowError, AttributeError, struct.error):
            fields[key] = Field(["STRING"], text)
    return fields


def _checked_field(kinds: list[str], value: Any) -> Field:
    """Make a field, and raise if the value cannot be stored in that type."""
    is_array = kinds[:-1] == ["ARRAY"]
    if not is_array and len(kinds) != 1:
        raise ValueError("a field has one type, or is an array of one type")
    items = list(value) if is_array else [value]
    if kinds[-1] == "STRING":
        "".join(items).encode()
    else:
        struct.pack(f"<{len(items)}{PACKING[kinds[-1]]}", *items)
    return Field(kinds, items if is_array else value)


def _new_writer() -> GGUFWriter:
    """Make a writer with no fields. Unlike the package's own, it accepts an empty array."""
    import gguf

    class Writer(gguf.GGUFWriter):
        def _pack_val(self, val: Any, vtype: Any, add_vtype: bool, sub_type: Any = None) -> bytes:
            if vtype == gguf.GGUFValueType.ARRAY and not val:
                return struct.pack("<IIQ", vtype, sub_type, 0)
            return super()._pack_val(val, vtype, add_vtype, sub_type)

    return Writer(path=None, arch="")


def _header_bytes(writer: GGUFWriter) -> bytes:
    """Have the writer write its header to memory, and pad that to where the data starts."""
    import gguf

    buffer: Any = io.BytesIO()
    writer.fout, writer.state = [buffer], gguf.WriterState.EMPTY
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    data: bytes = buffer.getvalue()
    return data.ljust(_padded(len(data)), b"\0")


def _keeps_true_shapes(
    tensors: Sequence[tuple[str, str, Shape]], metadata: Mapping[str, str]
) -> bool:
    """Whether the file gets tensors of five dimensions, and therefore no ``TRUE_SHAPE`` fields.

    diffusers ignores those fields, so it needs the five dimensions. stable-diffusion.cpp opens such
    a file with a second reader, which fails on any array in the metadata.
    """
    import gguf

    has_arrays = '"ARRAY"' in metadata.get(TYPES_KEY, "")
    if has_arrays or all(len(shape) <= _MOST_DIMENSIONS for *_, shape in tensors):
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
