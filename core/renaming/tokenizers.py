"""Embedding a tokenizer among the weights, for the text encoders whose loader expects it there."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ..base.errors import Message, WeightpressError, explained
from ..containers.base import Container
from ..containers.gguf_tokenizers import CONTROL, tekken_json
from ..disk.documents import read_json
from ..disk.reader import InputFile
from ..disk.tensors import BytesTensor, FileTensor, Tensor
from ..weights.plan import Plan
from ..weights.weights import Stored

_TEKKEN_TOKENS = 131072


def with_tokenizer(plan: Plan) -> Plan:
    """Embed the tokenizer from the model's folder. The plan must be renamed first."""
    source = plan.container
    name, file_names = _needed(plan)
    if not name or name in plan.weights or not source.config:
        return plan
    paths = (folder / file for folder in _folders(source) for file in file_names)
    if (path := next(filter(Path.is_file, paths), None)) is None:
        cause = "ComfyUI needs this model's tokenizer inside the file, and none was found."
        remedy = f"Put {file_names[0]} from the model's repository beside its config.json."
        return plan.with_notes([Message(cause, remedy)])
    with explained("read", path):
        file = InputFile.at(path)
    tensor: Tensor = FileTensor("U8", (file.size,), file, 0)
    if path.name == "tokenizer.json":
        tekken = _tekken_from(path)
        tensor = BytesTensor("U8", (len(tekken),), tekken)
    return replace(
        plan,
        container=replace(source, merged=(*source.merged, file)),
        weights={**plan.weights, name: Stored.plain(name, tensor)},
    ).with_notes([Message(f"The tokenizer {path.name} is embedded, for ComfyUI.", is_note=True)])


def _needed(plan: Plan) -> tuple[str | None, list[str]]:
    """The name of the tokenizer's tensor, and the files that it can be made from."""
    names: Collection[str] = plan.weights
    if "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight" in names:  # UMT5
        return "spiece_model", ["spiece.model"]
    if "model.layers.0.post_feedforward_layernorm.weight" in names:  # Gemma 2 and 3
        is_gemma_4 = "model.layers.0.layer_scalar" in names
        return None if is_gemma_4 else "spiece_model", ["tokenizer.model"]
    table = plan.weights.get("model.embed_tokens.weight")
    if table and table.shape[:1] == (_TEKKEN_TOKENS,):  # Mistral
        return "tekken_model", ["tekken.json", "tokenizer.json"]
    return None, []


def _folders(source: Container) -> list[Path]:
    """In a pipeline, the tokenizer of ``text_encoder_2`` is in ``tokenizer_2``."""
    if source.folder is None:
        return []
    sibling = source.folder.with_name(source.folder.name.replace("text_encoder", "tokenizer"))
    return [source.folder, sibling]


def _tekken_from(path: Path) -> bytes:
    document = read_json(path, "the tokenizer")
    try:
        special = {token["content"]: token["id"] for token in document["added_tokens"]}
        ids = document["model"]["vocab"] | special
        tokens = sorted(ids, key=ids.__getitem__)
        if [ids[token] for token in tokens] != list(range(len(tokens))):
            raise ValueError
        return tekken_json(tokens, [CONTROL if token in special else 1 for token in tokens])
    except (LookupError, TypeError, ValueError, AttributeError):
        remedy = "Put tekken.json from the model's repository beside it."
        raise WeightpressError("it is not Mistral's tokenizer.", remedy, path) from None
