"""What ComfyUI must be told of a model's config, and the settings that it cannot follow."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..base.errors import Message, WeightpressError
from ..base.text import brief
from ..containers.pipelines import document_in
from ..disk.tensors import BytesTensor
from ..weights.plan import Plan
from ..weights.weights import Stored
from .minimax import H3
from .rename import KEEP_THE_NAMES
from .scheme import Scheme

_LTX = {
    name: name
    for name in (
        "in_channels", "num_attention_heads", "attention_head_dim", "cross_attention_dim",
        "caption_channels", "audio_in_channels", "audio_num_attention_heads",
        "audio_attention_head_dim", "audio_cross_attention_dim", "vae_scale_factors", "rope_type",
        "timestep_scale_multiplier", "ff_bias", "audio_ff_bias", "use_prompt_adaln_single",
    )
} | {
    "rope_theta": "positional_embedding_theta",
    "cross_attn_timestep_scale_multiplier": "av_ca_timestep_scale_multiplier",
    "gated_attn": "apply_gated_attention",
    "cross_attn_mod": "cross_attention_adaln",
}  # fmt: skip
"""For each setting of LTX in diffusers, its name in the ``config`` metadata that ComfyUI reads."""
_LTX_CONNECTORS = {
    "video_connector_num_attention_heads": "connector_num_attention_heads",
    "video_connector_attention_head_dim": "connector_attention_head_dim",
    "video_connector_num_layers": "connector_num_layers",
    "audio_connector_num_attention_heads": "audio_connector_num_attention_heads",
    "audio_connector_attention_head_dim": "audio_connector_attention_head_dim",
    "video_gated_attn": "connector_apply_gated_attention",
}


def check_config(plan: Plan, scheme: Scheme) -> None:
    """Raise an error if ComfyUI would run the model with other settings than its config has."""
    config, assumed = plan.container.config, dict(scheme.assumes)
    if (layers := config.get("vace_layers")) and type(count := config.get("num_layers")) is int:
        step = max(count // len(layers), 1) if isinstance(layers, list) else 1
        assumed["vace_layers"] = list(range(0, min(count, 1000), step))
    for key, value in assumed.items():
        if config.get(key, value) not in (value, str(value)):
            cause = (
                f"its config has {key} = {brief(config[key])}, but ComfyUI would run it with "
                f"{brief(value)}, and give wrong results."
            )
            raise WeightpressError(cause, KEEP_THE_NAMES, plan.container.path)


def with_settings(plan: Plan, scheme: Scheme | None) -> Plan:
    """Add the metadata and markers that tell ComfyUI the config. The plan must be renamed first."""
    if scheme and scheme.name == "LTX":
        return _with_ltx_config(plan)
    if scheme is H3:
        return _with_rope_frequencies(plan)
    if scheme and "input_blocks.0.0.weight" in plan.weights:
        return _with_prediction_type(plan)
    if plan.container.config.get("zero_cond_t") and "txt_norm.weight" in plan.weights:
        return _with_markers(plan, "__index_timestep_zero__")  # This is Qwen-Image-Edit 2511.
    return plan


def _with_markers(plan: Plan, *names: str) -> Plan:
    """ComfyUI reads some settings from the presence of empty tensors."""
    if all(name in plan.weights for name in names):
        return plan
    markers = {name: Stored.plain(name, BytesTensor("F32", (0,), b"")) for name in names}
    return replace(plan, weights={**plan.weights, **markers})


def _with_rope_frequencies(plan: Plan) -> Plan:
    """diffusers computes these from H3's config, and ComfyUI reads them from the file."""
    config = plan.container.config
    count, theta = config.get("rope_freq_dim", 16), config.get("rope_theta", 10000.0)
    if (
        type(count) is not int
        or type(theta) not in (int, float)
        or not 0 < count < 4096
        or theta < 1
    ):
        cause = f"its config has rope_freq_dim = {brief(count)} and rope_theta = {brief(theta)}."
        raise WeightpressError(cause, "Download the config again.", plan.container.path)
    values = (float(theta) ** -(np.arange(count) / count)).astype(np.float32)
    added = Stored.plain("rope.inv_freq", BytesTensor("F32", (count,), values.tobytes()))
    return replace(plan, weights={**plan.weights, added.name: added})


def _with_prediction_type(plan: Plan) -> Plan:
    scheduler = document_in(plan.container.pipeline, "scheduler/scheduler_config.json")
    if scheduler.get("prediction_type") == "v_prediction":
        zero_snr = ["ztsnr"] if scheduler.get("rescale_betas_zero_snr") else []
        if "label_emb.0.0.weight" in plan.weights:
            return _with_markers(plan, "v_pred", *zero_snr)
        cause = "It predicts v, and only a file of SDXL can tell ComfyUI so."
        return plan.with_notes([Message(cause, "Set v_prediction in ModelSamplingDiscrete.")])
    if "EDM" in str(scheduler.get("_class_name")):
        cause = "It has an EDM scheduler, which the file does not record."
        return plan.with_notes([Message(cause, "Sample it with ModelSamplingContinuousEDM.")])
    return plan


def _with_ltx_config(plan: Plan) -> Plan:
    config, pipeline = plan.container.config, plan.container.pipeline
    settings = _translated(config, _LTX)
    if "audio_patchify_proj.weight" not in plan.weights:
        # In diffusers, the pipeline decides how LTX's first frame is placed in time.
        kind = document_in(pipeline, "model_index.json").get("_class_name")
        settings["causal_temporal_positioning"] = kind == "LTXConditionPipeline"
    elif config:
        settings |= _ltx2_settings(config)
        settings |= _translated(document_in(pipeline, "connectors/config.json"), _LTX_CONNECTORS)
    elif "config" not in plan.metadata:
        cause = "LTX-2 cannot run without its settings, and there is no config.json beside it."
        raise WeightpressError(cause, "Give the whole pipeline folder.", plan.container.path)
    if not config:
        return plan
    return replace(
        plan, metadata={**plan.metadata, "config": json.dumps({"transformer": settings})}
    )


def _ltx2_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    sides = config.get("base_height", 2048), config.get("base_width", 2048)
    is_double = config.get("rope_double_precision", True)
    has_projection = config.get("use_prompt_embeddings", True)
    return {
        "positional_embedding_max_pos": [config.get("pos_embed_max_pos", 20), *sides],
        "audio_positional_embedding_max_pos": [config.get("audio_pos_embed_max_pos", 20)],
        "frequencies_precision": "float64" if is_double else "float32",
        "causal_temporal_positioning": config.get("causal_offset", 1) == 1,
        "use_middle_indices_grid": True,
        "caption_proj_before_connector": not has_projection,
        "caption_projection_first_linear": has_projection,
    }


def _translated(config: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {new: config[old] for old, new in names.items() if old in config}
