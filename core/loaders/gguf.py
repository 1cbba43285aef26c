"""The loader of the node pack ComfyUI-GGUF.

It hands the tensors to ComfyUI's own loader, with layers that unpack their weights as they run. So
the stock loader tells us what the model is, and which layers are linear.

For a text encoder, the pack first replaces llama.cpp's names by ComfyUI's. Tensors that have
ComfyUI's names already pass unchanged. So one file holds the model, its tower and its tokenizer.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from ..architectures.families import family_of, is_text_encoder
from ..architectures.layers import in_block, other_part
from ..architectures.prefixes import diffusion_model_names
from ..base.errors import Message
from ..base.sizes import format_size
from ..base.text import brief, counted
from ..containers.gguf import ENCODER_LABELS
from ..containers.gguf_reader import ARCHITECTURE
from ..weights.encoded import unquantized
from ..weights.plan import Plan
from ..weights.weights import Stored, Weight
from .hazards import HAZARDS
from .profile import TABLE_TOO_LARGE, LoaderProfile, is_umt5_table
from .stock import stock_verdict, table_verdict
from .verdict import Verdict

NODE, ENCODER_NODE = "UnetLoaderGGUF", "CLIPLoaderGGUF"
LABELS = {
    "Flux.1": "flux", "Flux.2": "flux", "Chroma": "flux", "SDXL or SD1.5": "sd1", "SD3": "sd3",
    "AuraFlow": "aura", "HiDream": "hidream", "Cosmos or Anima": "cosmos", "LTX": "ltxv",
    "HunyuanVideo": "hyvid", "Wan": "wan", "Z-Image or Lumina 2": "lumina2",
    "Qwen-Image": "qwen_image",
}  # fmt: skip
"""For each family that the pack lists, its value of ``general.architecture``."""
_ACCEPTED = {*LABELS.values(), "sdxl"}
_ANY_LABEL = "flux"
"""The pack refuses a label that is not on its list, but detects the model from the tensors."""
_SDXL = re.compile(r"(^|\.)label_emb\.")
_ENCODER_LABELS = {
    "T5": "t5encoder",
    **dict.fromkeys(("Llama, Qwen, Gemma or Mistral", "Qwen3-VL", "Qwen3.5", "Gemma 4"), "qwen3"),
}
"""Under these two labels the pack reorders no rows, and looks for no second file."""
_REPLACED = re.compile(
    r"blk\.|enc\.|attn_(norm|[qkvo]|rel_b)|ffn_|token_embd|output(_norm|\.weight)"
)
"""Matches whatever the pack would replace in a text encoder's name."""
_STOCK_NODES = ("UNETLoader", "CheckpointLoaderSimple")
_TO_F32 = "ComfyUI-GGUF unpacks BF16 only in linear layers"
_UNPACKED = "ComfyUI-GGUF would not unpack it"


def encoder_label(names: Collection[str]) -> str | None:
    """The label for a text encoder that the pack can run. It is None for any other model."""
    if "model.audio_decoder.projection.weight" in names:
        return None  # This is MiniMax Music, which may bypass the pack's layers.
    family = family_of(names)
    return _ENCODER_LABELS.get(family.name) if family else None


def label_for(plan: Plan) -> str:
    """The label of the model's family, or else that of its source, or else one that is accepted."""
    if label := encoder_label(plan.weights):
        return label
    family = family_of(plan.weights)
    label = LABELS.get(family.name) if family else None
    if label == "sd1" and any(map(_SDXL.search, plan.weights)):
        return "sdxl"
    return label or plan.metadata.get(ARCHITECTURE) or _ANY_LABEL


def only_diffusion_model(plan: Plan) -> Plan:
    """The plan without the other parts of an all-in-one file, and without the model's prefix."""
    names = diffusion_model_names(plan.weights)
    if left_out := [weight for name, weight in plan.weights.items() if name not in names]:
        size = format_size(sum(weight.nbytes for weight in left_out))
        cause = (
            f"A GGUF file holds only the diffusion model. It leaves out {size} in "
            f"{counted(len(left_out), 'tensor')} of other parts, such as {left_out[0].name}."
        )
        plan = plan.with_notes([Message(cause, "Load those parts separately.", is_note=True)])
    if not left_out and all(old == new for old, new in names.items()):
        return plan
    return replace(
        plan,
        weights={new: plan.weights[old] for old, new in names.items()},
        reasons={names[old]: why for old, why in plan.reasons.items() if old in names},
        old_names={new: [old] for old, new in names.items()},
    )


def with_unpacked_parameters(plan: Plan, profile: LoaderProfile) -> Plan:
    """Store as F32 each tensor that is packed or BF16, but that the pack would not unpack.

    A text encoder's tables and towers are large, so they become F16 if values may change at all.
    """
    reasons, is_encoder = {}, bool(encoder_label(plan.weights))
    halved = set()
    for name, weight in plan.weights.items():
        if _is_bf16(weight) and not _is_linear(name, profile):
            reasons[name] = _TO_F32
            if is_encoder and plan.goal and len(weight.shape) == 2:
                halved.add(name)
        elif weight.format.quantized and is_umt5_table(name, weight):
            reasons[name] = TABLE_TOO_LARGE
            halved.add(name)
        elif isinstance(weight, Stored) and _is_misread(name, weight, profile):
            reasons[name] = _UNPACKED
    if not reasons:
        return plan
    widened = {n: unquantized(plan.weights[n], "fp16" if n in halved else "fp32") for n in reasons}
    return replace(plan, weights={**plan.weights, **widened}, reasons={**plan.reasons, **reasons})


def why_not_this_model(profile: LoaderProfile) -> Message | None:
    """Why the pack cannot load this model in any GGUF file that weightpress writes."""
    identity = profile.identity
    if encoder_label(profile.weights):
        if name := next(filter(_REPLACED.search, profile.weights), None):
            cause = "ComfyUI-GGUF would take its name for one of llama.cpp's, and change it."
            return Message(cause, "Choose a format for the stock loader.", tensor=name)
        return None
    if is_text_encoder(profile.weights) or (identity and "CLIPLoader" in identity.node):
        cause = "it is a kind of text encoder that ComfyUI-GGUF does not list."
        return Message(cause, "Keep it as a .safetensors file.")
    if identity and identity.node not in _STOCK_NODES:
        cause = f"it is a model for {identity.title}, and ComfyUI-GGUF has no such loader."
        return Message(cause, "Keep it as a .safetensors file.")
    hazards = (hazard for hazard in HAZARDS if hazard.kind == "diffusers_names")
    if not identity and any(hazard.applies(profile.weights) for hazard in hazards):
        cause = "it has diffusers names, and ComfyUI cannot rename and fuse packed layers."
        return Message(cause, "Start from the model in ComfyUI's own layout.")
    return None


def gguf_verdict(
    profile: LoaderProfile, weights: Mapping[str, Weight], metadata: Mapping[str, str]
) -> Verdict:
    """The verdict on a GGUF file that holds the model as ``weights``."""
    if reason := why_not_this_model(profile):
        return Verdict("wrong", reason, checked_by="table")
    stock = stock_verdict(profile, {name: unquantized(w, None) for name, w in weights.items()})
    node = ENCODER_NODE if encoder_label(weights) else NODE
    identity = stock.identity and replace(stock.identity, node=node)
    own = diffusion_model_names(weights)
    if misread := [name for name in own if _is_misread(name, weights[name], profile)]:
        kind = weights[misread[0]].format.name
        cause = f"it is {kind}, which ComfyUI-GGUF unpacks only in linear and 2-D layers."
        reason = Message(cause, tensor=misread[0])
        return Verdict("wrong", reason, identity, "table", notes=stock.notes)
    notes = [*stock.notes, *_config_notes(metadata)]
    if doubt := _label_doubt(profile, metadata.get(ARCHITECTURE)):
        notes.append(doubt)
    if stock.verdict != "loads" or identity is None:
        return replace(stock, identity=identity, notes=notes)
    if doubt:
        return replace(Verdict.of("unverified", identity, Message(doubt.cause)), notes=notes)
    # The host's copy of the pack was not asked, so this verdict can come only from the table.
    seen = table_verdict(profile, {}, None)
    if seen.verdict != "loads" or seen.identity is None:
        reason = Message(f"It is {identity.model}, which was not seen to load in ComfyUI-GGUF.")
        return replace(Verdict.of("unverified", identity, reason), notes=notes)
    identity = replace(seen.identity, node=node, model=identity.model)
    return replace(Verdict.of("loads", identity), notes=notes)


def _is_linear(name: str, profile: LoaderProfile) -> bool:
    """Whether this is surely the weight of one of the pack's own linear layers."""
    if profile.roles[name] != "linear" or profile.why_unscaled(name, named=True):
        return False
    # ComfyUI uses the weight of a head, and the dtype of some layers in towers, without the pack.
    if profile.is_text_encoder and (other_part(name) or name.endswith("lm_head.weight")):
        return False
    return profile.is_known_to_scale(name) or in_block(name)


def _is_misread(name: str, weight: Weight, profile: LoaderProfile) -> bool:
    """Whether the tensor is packed, but belongs to a module that does not unpack it."""
    survey = profile.survey
    if not (weight.format.quantized or (_is_bf16(weight) and len(weight.shape) > 1)):
        return False
    if survey and name in survey.unused:
        return False
    if not name.endswith(".weight") or len(weight.shape) not in (2, 4):
        return True
    return len(weight.shape) == 2 and survey is not None and name in survey.unscaled


def _label_doubt(profile: LoaderProfile, label: str | None) -> Message | None:
    family = profile.family
    if encoder_label(profile.weights):
        remedy = "A converted copy loads there."
        if label not in ENCODER_LABELS:
            cause = f"The label {brief(label)} is not on ComfyUI-GGUF's list as we know it."
            return Message(cause, remedy)
        cause = "ComfyUI-GGUF, as we know it, does not read the vision tower of Qwen3-VL."
        return Message(cause, remedy) if label == "qwen3vl" else None
    if label is None:
        return Message("It names no architecture, so ComfyUI-GGUF has to guess one.")
    if label not in _ACCEPTED:
        cause = f"The label {brief(label)} is not on ComfyUI-GGUF's list as we know it."
        remedy = "If your release of that pack refuses it, set {gguf_architecture} to flux."
        return Message(cause, remedy)
    if family and family.name in LABELS:
        return None
    cause = (
        f"ComfyUI-GGUF does not list {family.name if family else 'this architecture'}. The "
        f"file has the label {brief(label)}, which it accepts, but the model may not run there."
    )
    return Message(cause, "To give another label, use {gguf_architecture}.")


def _is_bf16(weight: Weight) -> bool:
    return weight.layout["weight"].dtype == "BF16"


def _config_notes(metadata: Mapping[str, str]) -> list[Message]:
    cause = (
        "The model has a config in its metadata, which releases of ComfyUI-GGUF from 2025 ignore."
    )
    return (
        [Message(cause, "Use a newer one, or it may run wrongly.")] if "config" in metadata else []
    )
