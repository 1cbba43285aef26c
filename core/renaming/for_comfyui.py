"""Everything that a model from diffusers or transformers needs before ComfyUI can load it."""

from __future__ import annotations

from dataclasses import replace

from ..base.errors import Message, WeightpressError
from ..base.text import counted
from ..containers import open_container
from ..containers.row_order import ORDER_KEY
from ..weights.plan import Plan
from ..weights.weights import Stored
from .rename import KEEP_THE_NAMES, renamed
from .schemes import scheme_of
from .settings import check_config, with_settings
from .tokenizers import with_tokenizer

_CONNECTORS = ("video_connector.", "audio_connector.")


def for_comfyui(plan: Plan) -> Plan:
    """Give a plan the names, settings and tokenizer that ComfyUI needs, if it lacks them."""
    if plan.is_for_comfyui:
        return plan
    given, scheme = plan, scheme_of(plan.weights)
    if scheme:
        check_config(plan, scheme)
        if scheme.name == "LTX" and "audio_proj_in.weight" in plan.weights:
            plan = _with_connectors(plan)
    if result := renamed(plan.weights):
        cause = f"The layers had the names of {'diffusers' if scheme else 'transformers'}."
        cause += " They now have ComfyUI's."
        if result.unused:
            unused = counted(len(result.unused), "tensor")
            cause += f" That leaves out {unused} that it does not use, such as {result.unused[0]}."
        plan = replace(plan, weights=result.weights, old_names=result.sources)
        plan = plan.with_notes(
            [Message(cause, "For another reader, set {target_any}.", is_note=True)]
        )
    plan = with_tokenizer(with_settings(plan, scheme))
    is_unchanged = plan is given and ORDER_KEY not in plan.metadata
    return plan if is_unchanged else replace(plan, is_for_comfyui=True)


def _with_connectors(plan: Plan) -> Plan:
    """ComfyUI's LTX-2 includes two models that diffusers keeps in the pipeline's ``connectors``."""
    source = plan.container
    if any(name.startswith(_CONNECTORS) for name in plan.weights):
        return plan
    if source.pipeline is None or not (source.pipeline / "connectors").is_dir():
        cause = "ComfyUI needs LTX-2 together with its connectors, and no such folder is beside it."
        raise WeightpressError(
            cause, f"Give the whole pipeline folder. {KEEP_THE_NAMES}", source.path
        )
    connectors = open_container(source.pipeline / "connectors")
    if connectors.quantization_configs:
        remedy = "Use the pipeline's original connectors."
        raise WeightpressError("the connectors are quantized.", remedy, connectors.path)
    added = {
        name: Stored.plain(name, tensor)
        for member in connectors.members
        for name, tensor in member.tensors.items()
        if "text_proj_in." not in name  # Those belong to the text encoder.
    }
    container = replace(source, merged=(*source.merged, *connectors.files))
    return replace(plan, container=container, weights={**plan.weights, **added})
