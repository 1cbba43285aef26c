"""Reading a LoRA's header: each tensor's layer, and its role in that layer's change.

The prefixes are ``lora_unet_``, ``lora_transformer_``, ``lycoris_``, ``lora_te_`` and ``lora_te1_``
to ``lora_te3_`` (kohya, OneTrainer, LyCORIS); ``transformer.``, ``unet.``, ``base_model.model.``,
``text_encoder.``, ``text_encoder_2.`` or none (PEFT, diffusers); and ``diffusion_model.`` and
``text_encoders.`` (ComfyUI). XLabs and USO have names such as
``double_blocks.0.processor.qkv_lora1``. DiffSynth has no prefix, and adds ``.default``.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace

from ..base.dtypes import FLOATS
from ..base.errors import WeightpressError
from ..base.text import counted, some
from ..containers.base import Container
from ..containers.row_order import HEAD_ROWS
from ..disk.reader import Reader
from ..renaming.heads import stacked_by_role
from ..weights.weights import Stored
from .changes import Change
from .kinds import DAMAGED, ModuleTensors

_SPELLINGS = {
    "up": r"\.lora_(?:up|B)(?:\.default)?(?:\.weight)?|[._]lora(?:_linear_layer)?\.up\.weight"
    r"|(?<=_lora[12])\.up\.weight",
    "down": r"\.lora_(?:down|A)(?:\.default)?(?:\.weight)?"
    r"|[._]lora(?:_linear_layer)?\.down\.weight|(?<=_lora[12])\.down\.weight",
    "mid": r"\.lora_mid\.weight",
    "alpha": r"\.alpha",
    "diff": r"\.(?:diff|w_norm)",
    "diff_b": r"\.(?:diff_b|b_norm|lora_B(?:\.default)?\.bias)",
    "set": r"\.set_weight|(?<=_norm)\.scale",
    "reshape": r"\.reshape_weight",
    "dora": r"\.dora_scale",
    "peft_dora": r"\.lora_magnitude_vector(?:\.default)?(?:\.weight)?",
    "oft": r"\.oft_blocks",
    "rescale": r"\.rescale",
    **{f"glora_{name}": rf"\.{name}\.weight" for name in ("a1", "a2", "b1", "b2")},
    **{core: rf"\.{core}" for core in ("hada_t1", "hada_t2", "lokr_t2")},
    **{f"hada_w{n}_{side}": rf"\.hada_w{n}_{side}" for n in "12" for side in "ab"},
    **{f"lokr_w{n}{side}": rf"\.lokr_w{n}{side}" for n in "12" for side in ("", "_a", "_b")},
}
_KEY = re.compile(
    "(?P<module>.+?)(?:" + "|".join(f"(?P<{r}>{s})" for r, s in _SPELLINGS.items()) + ")", re.DOTALL
)
_PEFT_ROTATION = re.compile(r"\.b?oft_[rRs]\b")
_FLUX_CONTROL = "single_blocks.0.norm.key_norm.scale"
"""Flux's Canny and Depth LoRAs have this tensor. They widen ``img_in`` without saying so."""
_DIFFSYNTH_H3 = re.compile(
    r"(diffusion_model\.)?(token_refiner\.)?blocks\.\d+\.attn\.qkv_proj"
    r"\.(lora_B|lora_magnitude_vector)\.default\.weight"
)
"""DiffSynth's H3 LoRAs have the maker's row order, and are recognized only by ``.default``."""
_NOT_MATRICES = ("alpha", "reshape")


def is_lora(names: Collection[str]) -> bool:
    """Whether these are the tensors of a LoRA. A model that contains adapters does not count."""
    lora_tensors = others = 0
    for name in names:
        if _KEY.fullmatch(name):
            lora_tensors += 1
        elif not _PEFT_ROTATION.search(name):
            others += 1
            if name.endswith(".weight"):
                return False
    return lora_tensors > others and not all(name.endswith(".alpha") for name in names)


def read_changes(lora: Container, partial: bool) -> tuple[list[Change], list[str]]:
    """Return the LoRA's changes and its unknown tensors, which are an error unless ``partial``."""
    tensors = {name: t for member in lora.members for name, t in member.tensors.items()}
    unknown = [name for name in tensors if not _KEY.fullmatch(name)]
    _check_kinds(tensors, unknown, lora, partial)
    groups: dict[str, dict[str, Stored]] = defaultdict(dict)
    for match in filter(None, map(_KEY.fullmatch, sorted(tensors))):
        name, role = match[0], str(match.lastgroup)
        group, tensor = groups[match["module"]], tensors[name]
        if role in group:
            cause = f"it repeats {group[role].name} in another spelling."
            raise WeightpressError(cause, DAMAGED, lora.path, name)
        if role not in _NOT_MATRICES and (tensor.dtype not in FLOATS or 0 in tensor.shape):
            cause = f"it is {tensor.dtype} {list(tensor.shape)}, which is no part of a LoRA."
            raise WeightpressError(cause, DAMAGED, lora.path, name)
        group[role] = Stored.plain(name, tensor)
        if _DIFFSYNTH_H3.fullmatch(name):
            group[role] = stacked_by_role(group[role], HEAD_ROWS)
    with closing(Reader()) as reader:
        modules = (ModuleTensors(name, group, reader) for name, group in groups.items())
        changes = [change for module in modules for change in module.changes()]
    if _FLUX_CONTROL in tensors:
        changes = [_widening(change) for change in changes]
    return changes, unknown


def _widening(change: Change) -> Change:
    if change.module != "img_in" or change.bias or change.matrix is None:
        return change
    return replace(change, widened=change.matrix.shape)


def _check_kinds(
    names: Collection[str], unknown: list[str], lora: Container, partial: bool
) -> None:
    if refused := next(filter(_PEFT_ROTATION.search, unknown), None):
        cause = "it is PEFT's OFT or BOFT, which cannot be merged here, nor in ComfyUI."
        remedy = "Merge it into its model with PEFT, and convert the result."
        raise WeightpressError(cause, remedy, lora.path, refused)
    if len(unknown) == len(names):
        cause = f"it is not a LoRA: it holds {some(names) or 'no tensors'}."
        raise WeightpressError(cause, "Check the path, and which file is the model.", lora.path)
    if unknown and not partial:
        cause = f"it has {counted(len(unknown), 'tensor')} of no known kind: {some(unknown)}."
        raise WeightpressError(cause, "To merge the rest, set {lora_partial}.", lora.path)
