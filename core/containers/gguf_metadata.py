"""GGUF's typed metadata, as the text that every other container holds.

A field that is not a string becomes JSON, and the entry ``TYPES_KEY`` records its type. So it gets
that type back in a GGUF output, even after it has passed through a safetensors file.
"""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from ..base.errors import WeightpressError
from ..disk.documents import parse_json
from .gguf_reader import PACKING, Field

TYPES_KEY = "weightpress_gguf_types"
ARCHITECTURE = "general.architecture"
FILE_TYPE = "general.file_type"
TRUE_SHAPE = "comfy.gguf.orig_shape."
_STRUCTURE = re.compile(
    r"GGUF\..*|split\..*|general\.(alignment|quantization_version)|comfy\.gguf\.orig_shape\..*",
    re.DOTALL,
)
"""The fields that describe how one file is laid out, and not the model."""


def read_metadata(fields: Mapping[str, Field]) -> dict[str, str]:
    """The metadata for a file's fields. A tokenizer's long lists are left out."""
    metadata, types = {}, {}
    for key, field in fields.items():
        kinds = field.kinds
        is_skipped = _STRUCTURE.fullmatch(key) or key == FILE_TYPE or "ARRAY" in kinds[1:]
        if kinds == ["STRING"]:
            metadata[key] = field.value
        elif not (is_skipped or (kinds[0] == "ARRAY" and key.startswith("tokenizer."))):
            metadata[key], types[key] = json.dumps(field.value), kinds
    return metadata | ({TYPES_KEY: json.dumps(types)} if types else {})


def has_arrays(metadata: Mapping[str, str]) -> bool:
    """Whether any of the fields may be written as an array."""
    return '"ARRAY"' in metadata.get(TYPES_KEY, "")


def packed_fields(metadata: Mapping[str, str]) -> list[bytes]:
    """The bytes of each field. Text that does not fit its recorded type is written as a string."""
    try:
        types = parse_json(metadata.get(TYPES_KEY, "{}"), TYPES_KEY, None)
    except WeightpressError:
        types = {}
    types[FILE_TYPE] = ["UINT32"]
    fields = []
    for key, text in metadata.items():
        if key == TYPES_KEY or _STRUCTURE.fullmatch(key):
            continue
        try:
            fields.append(packed_field(key, types[key], json.loads(text)))
        except (LookupError, TypeError, ValueError, OverflowError, AttributeError, struct.error):
            fields.append(packed_field(key, ["STRING"], text))
    return fields


def packed_field(key: str, kinds: Sequence[str], value: Any) -> bytes:
    """``kinds`` is the field's type, followed for an array by the type of its items."""
    import gguf

    head = packed_string(key) + b"".join(struct.pack("<I", gguf.GGUFValueType[k]) for k in kinds)
    items = [value]
    if kinds[:-1] == ["ARRAY"]:
        items = value
        head += struct.pack("<Q", len(items))
    elif len(kinds) != 1:
        raise ValueError("a field has one type, or is an array of one type")
    if kinds[-1] == "STRING":
        return head + b"".join(map(packed_string, items))
    return head + struct.pack(f"<{len(items)}{PACKING[kinds[-1]]}", *items)


def packed_string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data
