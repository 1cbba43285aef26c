"""Rebuilding from GGUF's metadata the tokenizers that ComfyUI expects among the weights."""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Mapping
from typing import Any

from ..disk.tensors import BytesTensor, Tensor
from .gguf_reader import Field

_T5_TOKENS = 32128
"""ComfyUI has the tokenizer of the ordinary T5 itself. That of UMT5 is much larger."""
CONTROL, _BYTE = 3, 6
"""Types of token. GGUF numbers them as SentencePiece does."""


def embedded_tokenizer(fields: Mapping[str, Field]) -> dict[str, Tensor]:
    """The tokenizer of UMT5 or of Mistral, by its tensor's name. It is empty for other models."""

    def setting(name: str, default: Any = None) -> Any:
        field = fields.get(f"tokenizer.ggml.{name}")
        return default if field is None else field.value

    if "tokenizer.ggml.tokens" not in fields:
        return {}
    if setting("model") == "t5" and len(fields["tokenizer.ggml.tokens"].value) > _T5_TOKENS:
        name, data = "spiece_model", _sentencepiece(setting)
    elif setting("pre") == "tekken":
        name, data = "tekken_model", tekken_json(setting("tokens"), setting("token_type"))
    else:
        return {}
    return {name: BytesTensor("U8", (len(data),), data)}


def _sentencepiece(setting: Any) -> bytes:
    """Encode a unigram tokenizer as SentencePiece's ``ModelProto``, using its field numbers."""
    types = setting("token_type")
    pieces = [
        _field(1, _field(1, token.encode()) + _field(2, float(score)) + _field(3, kind))
        for token, score, kind in zip(setting("tokens"), setting("scores"), types, strict=True)
    ]
    trainer = _field(35, int(_BYTE in types))
    normalizer = (
        _field(2, bytes(byte & 0xFF for byte in setting("precompiled_charsmap", ())))
        + _field(3, int(setting("add_space_prefix", True)))
        + _field(4, int(setting("remove_extra_whitespaces", True)))
    )
    return b"".join([*pieces, _field(2, trainer), _field(3, normalizer)])


def _field(number: int, value: bytes | float | int) -> bytes:
    """One field of a protocol buffer. ComfyUI does not install the ``protobuf`` package."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    return _varint(number << 3) + _varint(value)


def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def tekken_json(tokens: list[str], types: list[int]) -> bytes:
    """Mistral's ``tekken.json``. GGUF spells each byte as a printable character, as GPT-2 does."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = dict(zip(printable, printable, strict=True)) | dict(enumerate(others, 256))
    special = []
    vocabulary: list[dict[str, object]] = []
    for rank, (token, kind) in enumerate(zip(tokens, types, strict=True)):
        if kind == CONTROL:
            special.append({"rank": rank, "token_str": token, "is_control": True})
        else:
            spelled = base64.b64encode(token.translate(byte_of).encode("latin-1")).decode()
            vocabulary.append({"rank": len(vocabulary), "token_bytes": spelled})
    config = {"default_vocab_size": len(tokens), "default_num_special_tokens": len(special)}
    return json.dumps({"config": config, "vocab": vocabulary, "special_tokens": special}).encode()
