"""Parsing the header of a GGUF file.

The ``gguf`` package's reader maps the file and makes several arrays for each item of a list. For
the tokenizer of UMT5, that takes 700 MB.
"""

from __future__ import annotations

import json
import math
import re
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from ..base import limits
from ..base.dtypes import Shape
from ..disk.reader import InputFile

PACKING = {
    "UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i",
    "UINT64": "Q", "INT64": "q", "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?",
}  # fmt: skip
"""For each of GGUF's types of number, its letter in the ``struct`` module."""
TYPES_KEY = "weightpress_gguf_types"
"""The metadata entry that records the GGUF type of each field that is not a string."""
ARCHITECTURE = "general.architecture"
FILE_TYPE = "general.file_type"
TRUE_SHAPE = "comfy.gguf.orig_shape."
STRUCTURE = re.compile(
    r"GGUF\..*|split\..*|general\.(alignment|quantization_version)|comfy\.gguf\.orig_shape\..*",
    re.DOTALL,
)
"""The fields that describe how one file is laid out, and not the model."""
_VERSIONS = (2, 3)
_USUAL_ALIGNMENT = 32
_MOST_DIMENSIONS = 64


class BigEndianError(ValueError):
    pass


class Field(NamedTuple):
    """One entry of the metadata."""

    kinds: list[str]
    """The name of its type, followed for an array by that of its items."""
    value: Any


class TensorInfo(NamedTuple):
    name: str
    shape: Shape
    """The outermost axis comes first, as in torch. The file has the opposite order."""
    type_name: str
    offset: int
    """Counted from the start of the file."""
    nbytes: int


def read_header(file: InputFile) -> tuple[dict[str, Field], list[TensorInfo]]:
    """Return the metadata and the tensors. A damaged header raises a ``ValueError``."""
    with file.path.open("rb") as handle:
        parser = _Parser(handle, file.size)
        if parser.take(4) != b"GGUF":
            raise ValueError("it does not start with GGUF")
        version = parser.number("I")
        if version and not version & 0xFFFF:
            raise BigEndianError
        if version not in _VERSIONS:
            raise ValueError(f"its version is {version}")
        tensor_count, field_count = parser.numbers("Q", 2)
        limits.check(max(tensor_count, field_count), limits.TENSORS, "tensors or fields", file.path)
        fields = {parser.string(): parser.field() for _ in range(field_count)}
        tensors = [parser.tensor() for _ in range(tensor_count)]
        end = handle.tell()
    if len(fields) < field_count or len({tensor.name for tensor in tensors}) < tensor_count:
        raise ValueError("a name occurs twice")
    kinds, alignment = fields.get("general.alignment", (["UINT32"], _USUAL_ALIGNMENT))
    if kinds != ["UINT32"] or alignment.bit_count() != 1:
        raise ValueError("its alignment is not a power of two")
    start = end + -end % alignment
    return fields, [tensor._replace(offset=start + tensor.offset) for tensor in tensors]


def read_metadata(fields: Mapping[str, Field]) -> dict[str, str]:
    """Convert GGUF's typed fields to text, which is all that the other containers can hold.

    A field that is not a string becomes JSON, and ``TYPES_KEY`` records its type. A GGUF output
    therefore restores the type, even by way of a safetensors file. A tokenizer's lists are dropped.
    """
    metadata, types = {}, {}
    for key, field in fields.items():
        kinds = field.kinds
        is_skipped = STRUCTURE.fullmatch(key) or key == FILE_TYPE or "ARRAY" in kinds[1:]
        if kinds == ["STRING"]:
            metadata[key] = field.value
        elif not (is_skipped or (kinds[0] == "ARRAY" and key.startswith("tokenizer."))):
            metadata[key], types[key] = json.dumps(field.value), kinds
    return metadata | ({TYPES_KEY: json.dumps(types)} if types else {})


class _Parser:
    def __init__(self, handle: BinaryIO, size: int) -> None:
        self._handle = handle
        self._left = min(size, limits.DOCUMENT_BYTES)
        """The bytes that may still be read. It keeps a damaged length out of the weights."""

    def take(self, count: int) -> bytes:
        if count > self._left or len(data := self._handle.read(count)) < count:
            raise ValueError("its header is cut short or too long")
        self._left -= count
        return data

    def numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(f"<{letter}"))
        return struct.unpack(f"<{count}{letter}", data)

    def number(self, letter: str) -> Any:
        return self.numbers(letter, 1)[0]

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode()

    def field(self) -> Field:
        kind = self._kind()
        if kind == "ARRAY":
            return self._array()
        return Field([kind], self.string() if kind == "STRING" else self.number(PACKING[kind]))

    def _kind(self) -> str:
        import gguf

        return gguf.GGUFValueType(self.number("I")).name

    def _array(self) -> Field:
        kind, count = self._kind(), self.number("Q")
        if count > limits.DOCUMENT_VALUES:
            raise ValueError(f"a list in its header has {count:,} items")
        if kind in PACKING:
            return Field(["ARRAY", kind], list(self.numbers(PACKING[kind], count)))
        items = [self.string() if kind == "STRING" else self._array().value for _ in range(count)]
        return Field(["ARRAY", kind], items)

    def tensor(self) -> TensorInfo:
        import gguf

        name, rank = self.string(), self.number("I")
        if rank > _MOST_DIMENSIONS:
            raise ValueError(f"{name} has {rank} dimensions")
        shape = self.numbers("Q", rank)[::-1]
        kind, offset = gguf.GGMLQuantizationType(self.number("I")), self.number("Q")
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if math.prod(shape[-1:]) % block_values:
            raise ValueError(f"the rows of {name} are not whole blocks of {kind.name}")
        nbytes = math.prod(shape) // block_values * block_bytes
        return TensorInfo(name, shape, kind.name, offset, nbytes)
