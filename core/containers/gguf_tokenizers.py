"""Rebuilding from GGUF's metadata the tokenizers that ComfyUI expects among the weights."""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..base.dtypes import BITS, NUMPY
from ..disk.tensors import BytesTensor, MappedTensor, Tensor
from .gguf_reader import ARCHITECTURE, Field

STORED_AS = {"spiece_model": "I8", "tekken_model": "I8", "tokenizer_json": "I16"}
"""GGUF has no unsigned bytes, so a tokenizer's tensor gets the dtype that ComfyUI reads correctly.

It takes the raw bytes of the first two, and the values of the last.
"""
_T5_TOKENS = 32128
"""ComfyUI has the tokenizer of the ordinary T5 itself. That of UMT5 is much larger."""
_UNKNOWN, CONTROL, _USER_DEFINED, _BYTE = 2, 3, 4, 6
"""Types of token. GGUF numbers them as SentencePiece does."""


def embedded_tokenizer(fields: Mapping[str, Field]) -> dict[str, Tensor]:
    """The tokenizer of UMT5, Mistral or Gemma, by its tensor's name. Other models need none."""

    def setting(name: str, default: Any = None) -> Any:
        field = fields.get(f"tokenizer.ggml.{name}")
        return default if field is None else field.value

    if "tokenizer.ggml.tokens" not in fields:
        return {}
    if setting("model") == "t5" and len(setting("tokens")) > _T5_TOKENS:
        name, data = "spiece_model", _umt5(setting)
    elif setting("model") == "llama" and fields[ARCHITECTURE].value in ("gemma2", "gemma3"):
        name, data = "spiece_model", _gemma(setting)
    elif setting("model") == "gemma4":
        name, data = "tokenizer_json", _gemma_4(setting)
    elif setting("pre") == "tekken":
        name, data = "tekken_model", tekken_json(setting("tokens"), setting("token_type"))
    else:
        return {}
    return {name: BytesTensor("U8", (len(data),), data)}


def tokenizer_as_bytes(name: str, tensor: Tensor) -> Tensor:
    """A tokenizer's tensor as unsigned bytes again. Any other tensor is returned as it is."""
    if STORED_AS.get(name) != tensor.dtype:
        return tensor
    dtype, runs = NUMPY[tensor.dtype], (BITS[tensor.dtype] // 8, 1)
    return MappedTensor("U8", tensor.shape, tensor, runs, lambda b: b.view(dtype).astype(np.uint8))


def _umt5(setting: Any) -> bytes:
    normalizer = (
        _field(2, bytes(byte & 0xFF for byte in setting("precompiled_charsmap", ())))
        + _field(3, int(setting("add_space_prefix", True)))
        + _field(4, int(setting("remove_extra_whitespaces", True)))
    )
    tokens, scores, types = setting("tokens"), setting("scores"), setting("token_type")
    return _sentencepiece(tokens, scores, types, b"", normalizer)


def _gemma(setting: Any) -> bytes:
    """Gemma's only control tokens come before the unknown one, but llama.cpp marks others too.

    It also writes the tokens for runs of spaces with real spaces.
    """
    tokens = [token.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}") for token in setting("tokens")]
    types = setting("token_type")
    unknown = types.index(_UNKNOWN) if _UNKNOWN in types else tokens.index("<unk>")
    later = (_USER_DEFINED if kind == CONTROL else kind for kind in types[unknown + 1 :])
    is_bpe, start_and_end = _field(3, 2), _field(46, b"<bos>") + _field(47, b"<eos>")
    keeps_spaces = _field(3, 0) + _field(4, 0)
    types = [*types[:unknown], _UNKNOWN, *later]
    return _sentencepiece(tokens, setting("scores"), types, is_bpe + start_and_end, keeps_spaces)


def _gemma_4(setting: Any) -> bytes:
    """Its ``tokenizer.json``, for the library ``tokenizers``."""
    tokens, types, space = setting("tokens"), setting("token_type"), "\N{LOWER ONE EIGHTH BLOCK}"
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    decoders = [
        {"type": "Replace", "pattern": {"String": space}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    document = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, "special": True, **flags}
            for number, (token, kind) in enumerate(zip(tokens, types, strict=True))
            if kind in (CONTROL, _USER_DEFINED)
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": space},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": {token: number for number, token in enumerate(tokens)},
            "merges": setting("merges"),
        },
    }
    return json.dumps(document, ensure_ascii=False).encode()


def _sentencepiece(
    tokens: list[str], scores: list[float], types: list[int], trainer: bytes, normalizer: bytes
) -> bytes:
    """Encode SentencePiece's ``ModelProto``, using its field numbers."""
    pieces = [
        _field(1, _field(1, token.encode()) + _field(2, float(score)) + _field(3, kind))
        for token, score, kind in zip(tokens, scores, types, strict=True)
    ]
    trainer += _field(35, int(_BYTE in types))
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
