"""Which layers of a model to quantize, and on which ComfyUI's loaders honour a scale."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from ..formats.base import Format
from ..model.weights import Weight
from .families import Family, segments
from .prefixes import BUNDLED_ENCODERS, LOADER_PREFIXES

SMALLEST_SIDE = 256
_OTHER_PARTS = {
    "part of a VAE or vocoder": segments("vae|first_stage_model|audio_vae|video_vae|vocoder"),
    "part of a vision or audio tower": segments(
        "visual|vision_(?:tower|model|encoder)|audio_(?:tower|model)|multi_modal_projector"
    ),
    "part of the bundled text encoder": re.compile(
        "^(?:" + "|".join(map(re.escape, BUNDLED_ENCODERS)) + ")"
    ),
    "part of a LoRA": segments("lora_(?:A|B|up|down)"),
}
_IGNORES_SCALES = segments(
    r"vae|first_stage_model|conditioner|cond_stage_model|clip_[lgh]|ff_i\.gate"
)
_TABLE = re.compile(r"(?:\w*_)?embed(?:dings?|_tokens\w*|_positions)?|\w*_(?:emb|table)|w[tp]e")
_TABLE_NAMES = ("shared", "relative_attention_bias", "token_embd")
_ROUTERS = ("gate", "router", "wg", "shared_expert_gate")
_BLOCK_LIST = re.compile(r"\w*(?:blocks?|layers?)|h")
_OUTSIDE_BLOCKS = segments("caption_projection|txt_in")

_DETECTOR_READS = re.compile(
    r"(?:^|\.)(?:img_in|txt_in|txt_in\.input_embedder|vector_in\.in_layer|context_embedder"
    r"|y_embedder\.mlp\.0|cap_embedder\.1|x_embedder|x_embedder\.proj\.1|label_emb\.0\.0"
    r"|transformer_blocks\.0\.attn2\.to_k|to_global_embed\.0|to_cond_embed\.0|project_in"
    r"|transformer\.layers\.0\.(?:self_attn\.to_qkv|to_local_embed\.0)|cond_seq_linear"
    r"|extra_embedder\.0|condition_proj|time_embedder\.proj_in|input_embedder\.embedder\.0"
    r"|blocks\.0\.norm1\.linear|patch_embed\.(?:text_)?proj|ofs_embedding_linear_1|latent_in"
    r"|cond_in|input_proj|first|txtfusion\.projector|visual_embeddings\.in_layer|cam_dec\.fc_t"
    r"|(?:class|add)_embedding\.linear_1)\.weight$"
)
_SPLIT_ON_LOAD = segments(r"pixel_blocks\.\d+\.adaLN_modulation")


def is_matrix(weight: Weight) -> bool:
    return weight.floating and len(weight.shape) == 2 and 0 not in weight.shape


def is_table(name: str) -> bool:
    module = name.removesuffix(".weight").rpartition(".")[2]
    return module in _TABLE_NAMES or bool(_TABLE.fullmatch(module))


def detector_reads(name: str) -> bool:
    """Whether ComfyUI works out the model from this layer's width, which packing would halve."""
    return bool(_DETECTOR_READS.search(name))


def why_no_gpu_kernel(name: str, matrix: tuple[int, int], format: Format) -> str | None:
    """Why ComfyUI's GPU kernels for this format do not take a layer of this shape."""
    if is_table(name):  # A table is looked up, and not multiplied.
        return None
    for side, multiple, what in zip(
        matrix, format.kernel_multiples, ("rows", "columns"), strict=True
    ):
        if side % multiple:
            return f"needs a multiple of {multiple} {what}"
    return None


def ignores_scale(name: str, weight: Weight) -> bool:
    """Where it certainly does; ``why_unloadable`` also spares what only may be at risk."""
    linear = is_matrix(weight) and name.endswith(".weight")
    return not linear or bool(_IGNORES_SCALES.search(name))


def why_unloadable(name: str, weight: Weight) -> str | None:
    """Why ComfyUI would ignore a scale on this tensor, in a model that otherwise takes scales."""
    if not is_matrix(weight) or not name.endswith(".weight"):
        return "not the weight of a linear layer"
    for reason, pattern in _OTHER_PARTS.items():
        if pattern.search(name):
            return reason
    if name.split(".")[-2] in _ROUTERS or ".router." in name:
        return "a mixture router"
    return "split when it is loaded" if _SPLIT_ON_LOAD.search(name) else None


def why_kept(name: str, weight: Weight) -> str | None:
    """The rule for any model: quantize the large linear layers of its numbered blocks."""
    if reason := why_unloadable(name, weight):
        return reason
    if is_table(name):
        return "an embedding or position table"
    if not _in_block(name):
        return "outside the repeated blocks"
    return f"a side under {SMALLEST_SIDE}" if min(weight.shape) < SMALLEST_SIDE else None


_MODULATION = segments(r"\w*modulation\w*|\w+_mod|adaln\w*|norm1?(_context)?\.linear")
_WRITES_BACK = re.compile(
    r"\.(o|wo|w2|out|o_proj|out_proj|to_out(\.0)?|to_add_out|\w*attn2?\.proj|down_proj|fc2|linear2"
    r"|layer2|output_proj|(\w*mlp|ffn|net)\.2)\.weight$"
)
_DEEP = 8
"""The fewest blocks of a stack in which the outer ones are given more bits."""


def model_rule(weights: Mapping[str, Weight], family: Family | None) -> dict[str, str | None]:
    """Why each tensor is kept, or None: the rule for any model, refined by its family's."""
    # With more than five such names, the loader takes only those for the model.
    bundles = (p for p in LOADER_PREFIXES if sum(name.startswith(p) for name in weights) > 5)
    bundle = next(bundles, "")
    reasons = {name: why_kept(name, weight) for name, weight in weights.items()}
    for name in [name for name, reason in reasons.items() if not reason]:
        if not name.startswith(bundle):
            reasons[name] = "part of another model in the file"
        elif family and family.kept and family.kept.search(name):
            reasons[name] = f"{family.name} needs it in 16 bits"
    return reasons


def is_modulation(name: str) -> bool:
    return bool(_MODULATION.search(name))


def sensitive_layers(layers: Collection[str]) -> dict[str, str]:
    """Why each of these layers should have 8 bits in a model that otherwise has fewer."""
    places = {name: match for name in layers if (match := re.match(r"(.*?)\.(\d{1,9})\.", name))}
    depths: dict[str, int] = {}
    for stack, number in (match.groups() for match in places.values()):
        depths[stack] = max(depths.get(stack, 0), int(number) + 1)
    found = {}
    for name, match in places.items():
        depth = depths[match[1]]
        from_end = min(int(match[2]), depth - 1 - int(match[2]))
        if is_modulation(name):
            found[name] = "modulation needs 8 bits"
        elif depth >= _DEEP and from_end == 0:
            found[name] = "the first and last blocks need 8 bits"
        elif from_end < depth // _DEEP and _WRITES_BACK.search(name):
            found[name] = "output projections near either end need 8 bits"
    return found


def _in_block(name: str) -> bool:
    # "blocks.3.ffn" and "blocks.3" are in a block; "time_embedding.2" is a step of a Sequential.
    modules = ["", *name.split(".")[:-1]]
    return not _OUTSIDE_BLOCKS.search(name) and any(
        module.isdecimal()
        and (_BLOCK_LIST.fullmatch(modules[at - 1]) or not "".join(modules[at:]).isdecimal())
        for at, module in enumerate(modules)
    )
