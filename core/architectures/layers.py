"""What the name and the shape of a tensor tell about it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache

from ..formats.base import Format, is_bank
from ..probe.messages import Role
from ..weights.weights import Weight
from .families import segments
from .prefixes import BUNDLED_ENCODERS

BUNDLED_ENCODER = "part of the bundled text encoder"
_OTHER_PARTS: dict[str, Callable[[str], bool]] = {
    "part of a VAE or vocoder": segments("vae|first_stage_model|audio_vae|video_vae|vocoder"),
    "part of a vision or audio tower": segments(
        "visual|vision_(?:tower|model|encoder)|audio_(?:tower|model)|multi_modal_projector"
    ),
    BUNDLED_ENCODER: lambda name: name.startswith(BUNDLED_ENCODERS),
    "part of a LoRA": segments("lora_(?:A|B|up|down)"),
}
_IGNORES_SCALES = segments(
    r"vae|first_stage_model|conditioner|cond_stage_model|clip_[lgh]|ff_i\.gate"
    r"|pixel_blocks\.\d+\.adaLN_modulation"  # ComfyUI splits this layer in two as it loads.
)
_TABLE = re.compile(r"(?:\w*_)?embed(?:dings?|_tokens\w*|_positions)?|\w*_(?:emb|table)|w[tp]e")
_TABLE_NAMES = ("shared", "relative_attention_bias", "token_embd")
_ROUTERS = ("router", "wg", "shared_expert_gate")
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
_cached = lru_cache(maxsize=1 << 13)
"""A cache for tests of names, since the table of formats plans one model many times."""


def is_matrix(weight: Weight) -> bool:
    return weight.floating and len(weight.shape) == 2 and 0 not in weight.shape


def mixtures_in(names: Iterable[str]) -> frozenset[str]:
    """The modules that hold experts."""
    return frozenset(name.partition(".experts")[0] for name in names if ".experts" in name)


def role_by_name(name: str, weight: Weight, mixtures: Collection[str]) -> Role:
    """A guess at the kind of module that a tensor is the weight of."""
    if not (weight.floating and name.endswith(".weight")):
        return "other"
    if is_bank(weight.shape) and ".experts." in name:
        return "experts"
    if not is_matrix(weight):
        return "other"
    parent, _, module = name.removesuffix(".weight").rpartition(".")
    # Many models call a full-size linear layer "gate", so only one in a mixture is a router.
    is_in_mixture = parent in mixtures or "moe" in parent
    if module in _ROUTERS or ".router." in name or (module == "gate" and is_in_mixture):
        return "router"
    return "table" if is_table(name) else "linear"


@_cached
def other_part(name: str) -> str | None:
    """Describe the part of the file that a tensor belongs to, unless it is the main model."""
    for part, has in _OTHER_PARTS.items():
        if has(name):
            return part
    return None


def is_table(name: str) -> bool:
    """Whether the name is that of an embedding table or a position table."""
    return _is_table_module(name.removesuffix(".weight").rpartition(".")[2])


@_cached
def _is_table_module(module: str) -> bool:
    return module in _TABLE_NAMES or bool(_TABLE.fullmatch(module))


@_cached
def detector_reads(name: str) -> bool:
    """Whether ComfyUI detects the model from this layer's width, which packing would change."""
    return bool(_DETECTOR_READS.search(name))


def why_no_gpu_kernel(weight: Weight, format: Format) -> str | None:
    """Why ComfyUI's GPU kernels for this format do not take a layer of this shape."""
    rows, columns = weight.shape[-2:]
    row_multiple, column_multiple = format.kernel_multiples
    if rows % row_multiple:
        return f"needs a multiple of {row_multiple} rows"
    if columns % column_multiple:
        return f"needs a multiple of {column_multiple} columns"
    return None


@_cached
def always_ignores_scale(name: str) -> bool:
    """Whether the name is that of a layer whose scale ComfyUI ignores in any model."""
    return _IGNORES_SCALES(name)


_MODULATION = segments(r"\w*modulation\w*|\w+_mod|adaln\w*|norm1?(_context)?\.linear")
_OUTPUT_PROJECTION = re.compile(
    r"\.(o|wo|w2|out|o_proj|out_proj|to_out(\.0)?|to_add_out|\w*attn2?\.proj|down_proj|fc2|linear2"
    r"|layer2|output_proj|(\w*mlp|ffn|net)\.2)\.weight$"
)
_VALUE_PROJECTION = re.compile(r"\.(v|v_img|w[12]v|to_v(_t)?|(add_)?v_proj)\.weight$")
MODULATION_NEEDS_8_BITS = "modulation needs 8 bits"
_DEEP = 8
"""In a stack with at least this many blocks, the blocks at each end are given more bits."""


@_cached
def is_modulation(name: str) -> bool:
    return _MODULATION(name)


@_cached
def is_output_projection(name: str) -> bool:
    return bool(_OUTPUT_PROJECTION.search(name))


def is_value_projection(name: str) -> bool:
    return bool(_VALUE_PROJECTION.search(name))


def _places(layers: Collection[str]) -> dict[str, tuple[int, int]]:
    """For each layer in a stack of blocks, its distance from the nearer end, and the depth."""
    found = {name: match for name in layers if (match := re.match(r"(.*?)\.(\d{1,9})\.", name))}
    depths: dict[str, int] = {}
    for stack, number in (match.groups() for match in found.values()):
        depths[stack] = max(depths.get(stack, 0), int(number) + 1)
    return {
        name: (min(int(match[2]), depths[match[1]] - 1 - int(match[2])), depths[match[1]])
        for name, match in found.items()
    }


def outer_blocks(layers: Collection[str]) -> set[str]:
    """The layers that are in the first or the last block of their stack, or in no stack."""
    places = _places(layers)
    return {name for name in layers if name not in places or places[name][0] == 0}


def sensitive_layers(layers: Collection[str]) -> dict[str, str]:
    """The layers that need 8 bits in a model that otherwise has fewer, each with the reason."""
    reasons = {}
    for name, (from_end, depth) in _places(layers).items():
        if is_modulation(name):
            reasons[name] = MODULATION_NEEDS_8_BITS
        elif depth >= _DEEP and from_end == 0:
            reasons[name] = "the first and last blocks need 8 bits"
        elif from_end < depth // _DEEP and is_output_projection(name):
            reasons[name] = "output projections near either end need 8 bits"
    return reasons


@_cached
def in_block(name: str) -> bool:
    """Whether the tensor belongs to one of the model's repeated blocks.

    "blocks.3.ffn" and "blocks.3" do. "time_embedding.2" does not: it is a step of a Sequential.
    """
    if _OUTSIDE_BLOCKS(name):
        return False
    modules = ["", *name.split(".")[:-1]]
    for index, module in enumerate(modules):
        if module.isdecimal():
            has_named_child = not "".join(modules[index:]).isdecimal()
            if has_named_child or _BLOCK_LIST.fullmatch(modules[index - 1]):
                return True
    return False
