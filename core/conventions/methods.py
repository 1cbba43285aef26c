"""Refusing quantization methods and options that no reader handles, and naming them.

Shapes alone cannot tell methods apart: a rotated weight, for example, looks like any other. So this
check runs before the readers, and looks at the configs, the metadata and the tensors' names.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..base.dtypes import BITS, WIDE_FLOATS
from ..base.errors import FROM_ORIGINAL, Message, WeightpressError
from ..base.text import brief
from ..containers.base import Container
from ..disk.documents import parse_json
from ..disk.tensors import Tensor

_METHODS = {
    "fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "quanto", "bitsandbytes", "compressed-tensors",
    "modelopt", "modelopt_fp4", "comfy",
}  # fmt: skip
_ALLOWED_VALUES = {
    "quant_algo": {
        "fp8", "fp8_pb_wo", "fp8_per_channel_per_token", "w8a16", "w8a8_sq_per_channel", "nvfp4",
        "nvfp4_awq", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "mxfp8", "mixed_precision",
    },
    "format": {
        "dense", "naive-quantized", "int-quantized", "float-quantized", "pack-quantized",
        "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
        "fakequant",
    },
    "strategy": {"tensor", "channel", "group", "tensor_group", "block"},
    "type": {"int", "float"},
    "actorder": {"weight", "static"},  # The other kinds store the columns in another order.
    "fmt": {"e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2"},
    "store_dtype": {"fp8"},
    "scale_fmt": {"float", "ue8m0"},
    "expert_dtype": {"fp8", "fp4"},
    "weights": {"int8", "float8"},
    "weights_dtype": {"int8", "float8"},
}  # fmt: skip
"""The options that say how weights are stored, with the values that a reader handles."""
_ACCOUNTED_FOR = {
    # A reader uses these, or finds the same fact in the tensors.
    "quant_method", "weight_block_size", "group_size", "block_structure", "num_bits", "symmetric",
    "scale_dtype", "zp_dtype", "pre_quant_scale", "weight_per_tensor", "load_in_4bit",
    "_load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_quant_storage",
    "is_checkpoint_fp8_serialized", "quantization_status",
    # These only say which layers are quantized.
    "modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "targets",
    "exclude_modules", "llm_int8_skip_modules", "packed_modules_mapping",
    # These concern the layers' inputs, or how the model is run.
    "activation_scheme", "activation_scale_ub", "act_per_tensor", "activations", "dynamic",
    "input_activations", "output_activations", "bnb_4bit_compute_dtype", "llm_int8_threshold",
    "llm_int8_enable_fp32_cpu_offload", "dequantize", "compute_dtype", "pre_quantized",
    # These tell how the file was made.
    "producer", "quant_library", "version",
    "observer", "observer_kwargs", "global_compression_ratio",
}  # fmt: skip
_SECTIONS = ("quantization", "weights")
_SECTION_TABLES = ("config_groups", "quantized_layers")
_FUSED_TRANSFORMS = ("weight_input", "weight_output")
"""compressed-tensors merges these transforms into the weights, so a loader can ignore them."""

_TENSOR_SIGNS = {
    "torchao": r"_\w+_qdata",
    "SDNQ": r"svd_up|svd_down",
    "ModelOpt's NVFP4_SVD": r"svdquant_lora_[ab]",
    "Nunchaku's SVDQuant": r"wscales|wcscales|wtscale",
    "GPTQ or AWQ": r"qweight|qzeros",
    "bitsandbytes' LLM.int8": r"SCB",
    "HQQ": r"W_q",
    "quanto's 2- or 4-bit format": r"_data\._data|_shift",
    "compressed-tensors' activation ordering": r"weight_g_idx",
}
"""For each method that is not read, a pattern for the last part of its tensors' names."""
_SIGN = re.compile(r"\.(?:" + "|".join(f"({sign})" for sign in _TENSOR_SIGNS.values()) + r")$")


def quantization_configs(container: Container) -> list[tuple[Path, Any]]:
    """List every quantization config in the folder or in the metadata, each with its file."""
    in_metadata = {
        member.metadata["quantization_config"]: member.file.path
        for member in container.members
        if member.metadata.get("quantization_config", "null") not in ("", "null")
    }
    parsed = []
    for text, path in in_metadata.items():
        try:
            parsed.append((path, parse_json(text, "its quantization_config", path)))
        except WeightpressError:  # A broken config matters only if there are quantized weights.
            tensors = (tensor for member in container.members for tensor in member.tensors.values())
            if any(BITS[tensor.dtype] <= 8 and len(tensor.shape) > 1 for tensor in tensors):
                raise
    return [*container.quantization_configs, *parsed]


def unknown_method(
    configs: list[tuple[Path, Any]], tensors: Mapping[str, Tensor]
) -> Message | None:
    """Return the error for the first method or option that no reader handles, or None."""
    for path, config in configs:
        if unknown := next(_unknown_in_config(config), None):
            remedy = FROM_ORIGINAL
            if path.suffix == ".json":
                remedy += " If that does not apply to these weights, remove it from this file."
            cause = f"the model is quantized with {unknown}, which weightpress does not read."
            return Message(cause, remedy, path)
    quantized_layers = {
        _layer_of(name) for name, t in tensors.items() if t.dtype not in WIDE_FLOATS
    }
    for name, tensor in tensors.items():
        if method := _method_by_tensor(name, tensors, _layer_of(name) in quantized_layers):
            cause = f"its layer is of an unknown kind: weightpress does not read {method}."
            return Message(cause, FROM_ORIGINAL, tensor.path, name)
    return None


def _layer_of(name: str) -> str:
    return name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]


def _method_by_tensor(name: str, tensors: Mapping[str, Tensor], has_codes: bool) -> str | None:
    """Return the unsupported method that a tensor's name and shape point to, or None."""
    # An ordinary float parameter may have such a name too, so it counts only in a quantized layer.
    match = _SIGN.search(name) if has_codes else None
    if match and match.lastindex:
        return list(_TENSOR_SIGNS)[match.lastindex - 1]
    layer, _, last = name.rpartition(".")
    weight = tensors.get(f"{layer}.weight")
    if last not in ("scale", "scales") or weight is None:
        return None
    if last == "scales":
        return "MLX's or another packed format" if weight.dtype in ("U32", "I32") else None
    # SDNQ has a float scale per row. DeepSeek V4 uses this name too, but its scales are per block
    # or one byte wide.
    scale = tensors[name]
    has_byte_codes = weight.dtype in ("I8", "U8") or weight.dtype.startswith("F8")
    by_row = len(scale.shape) > 1 and scale.shape[-1] == 1 and scale.shape[0] > 1
    by_row = by_row and (len(weight.shape) == 1 or scale.shape[0] == weight.shape[0])
    return "SDNQ" if has_byte_codes and by_row and scale.dtype not in ("U8", "F8_E8M0") else None


def _unknown_in_config(config: Any) -> Iterator[str]:
    if not isinstance(config, dict):
        yield f"the config {brief(config)}"
        return
    method = config.get("quant_method") or config.get("method")
    if method and str(method).lower() not in _METHODS:
        yield f"the method {brief(method)}"
    for option in _unknown_options(config, depth=0):
        yield f"the option {option} of {method}" if method else f"the option {option}"


def _unknown_options(section: Mapping[str, Any], depth: int) -> Iterator[str]:
    """Yield the options that no reader handles. False, null and empty values count as absent."""
    for key, value in section.items():
        if not value or key in _ACCOUNTED_FOR or key.startswith("kv_cache"):
            continue
        if key in _SECTIONS and isinstance(value, dict) and depth < 4:
            yield from _unknown_options(value, depth + 1)
        elif key in _SECTION_TABLES and isinstance(value, dict) and depth < 4:
            for inner in value.values():
                if isinstance(inner, dict):  # A list only names the layers that use a preset.
                    yield from _unknown_options(inner, depth + 1)
        elif key in _ALLOWED_VALUES:
            if str(value).lower() not in _ALLOWED_VALUES[key]:
                yield f"{key} = {brief(value)}"
        elif not _is_inert(key, value):
            yield brief(key)


def _is_inert(key: str, value: Any) -> bool:
    """Whether compressed-tensors' sparsity or transforms leave ordinary weights in the file."""
    try:
        if key == "sparsity_config":
            return bool(value["format"] == "dense")
        if key == "transform_config":
            steps = [step for group in value["config_groups"].values() for step in group["apply"]]
            return all(step["location"] in _FUSED_TRANSFORMS for step in steps)
    except (KeyError, TypeError, AttributeError):
        return False
    return False
