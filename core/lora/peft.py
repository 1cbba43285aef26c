"""PEFT's ``adapter_config.json``, which sets the scaling factor of each layer's change."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import WeightpressError
from ..base.expressions import compiled, first_matches
from ..base.text import brief
from ..containers.base import Container
from ..containers.folders import checkpoints_in, stem_of
from ..disk.documents import read_json
from ..weights.weights import Weight
from .changes import Change
from .matrices import Transposed

_ALPHA_KEYS = {"LORA": "lora_alpha", "LOHA": "alpha", "LOKR": "alpha"}
_DEFAULT = 8
"""PEFT's rank and alpha, where the config gives none."""
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""Other initializations, such as PiSSA, also change the base model's weights."""
_ACCOUNTED_FOR = {
    "peft_type", "r", "lora_alpha", "alpha", "rank_pattern", "alpha_pattern", "use_rslora",
    "fan_in_fan_out", "init_lora_weights",
    # The effect of these is already in the adapter's tensors.
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias",
    "modules_to_save", "lora_bias", "decompose_both", "decompose_factor", "use_effective_conv2d",
    "ensure_weight_tying", "use_dora",
    # These matter only in training, or tell how the file was made.
    "lora_dropout", "rank_dropout", "module_dropout", "rank_dropout_scale", "init_weights",
    "eva_config", "inference_mode", "task_type", "auto_mapping", "base_model_name_or_path",
    "revision", "peft_version", "megatron_core", "qalora_group_size", "runtime_config",
}  # fmt: skip
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_fc", "c_proj")
"""In GPT-2 and its relatives, these layers store their weights transposed."""
_MERGE_THERE = "Merge it into its model with PEFT, and convert the result."


class AdapterConfig(NamedTuple):
    path: Path
    options: Mapping[str, Any]

    def applied(self, changes: Sequence[Change], weights: Mapping[str, Weight]) -> list[Change]:
        """The changes as PEFT would add them to a model with these weights."""
        options = self.options
        layers = [change.module.removeprefix("base_model.model.") for change in changes]
        alpha_key = _ALPHA_KEYS[options.get("peft_type", "LORA")]
        alphas = _by_layer(options, alpha_key, "alpha_pattern", layers, self.path)
        ranks = _by_layer(options, "r", "rank_pattern", layers, self.path)
        # The config's fan_in_fan_out is unreliable: PEFT sets it per layer but saves only the last.
        has_conv1d = any(
            name.endswith("c_fc.weight") and weight.matrix[0] < weight.matrix[1]
            for name, weight in weights.items()
        )
        result = []
        for change, layer in zip(changes, layers, strict=True):
            divisor = math.sqrt(ranks[layer]) if options.get("use_rslora") else ranks[layer]
            change = replace(change, factor=alphas[layer] / divisor)
            is_transposed = has_conv1d and layer.rpartition(".")[2] in _CONV1D_LAYERS
            if is_transposed and change.matrix and not change.bias:
                change = replace(change, matrix=Transposed.of(change.matrix), norm="new columns")
            result.append(change)
        return result


def config_of(lora: Container) -> AdapterConfig | None:
    """The PEFT config beside a LoRA, if there is one.

    In a folder with several LoRAs, it belongs only to the file called ``adapter_model``.
    """
    main = lora.members[0].file.path
    path = main.with_name("adapter_config.json")
    if not path.is_file():
        return None
    if stem_of(main) != "adapter_model" and len(checkpoints_in(path.parent)) > 1:
        return None
    options = read_json(path, "the adapter's config")
    _check_options(options, path)
    return AdapterConfig(path, options)


def _check_options(config: Mapping[str, Any], path: Path) -> None:
    unknown = [key for key, value in config.items() if value and key not in _ACCOUNTED_FOR]
    if config.get("peft_type", "LORA") not in list(_ALPHA_KEYS):
        unknown.insert(0, f"peft_type = {config['peft_type']}")
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        unknown.insert(0, f"init_lora_weights = {config['init_lora_weights']}")
    if unknown:
        cause = f"the adapter uses PEFT's {brief(unknown[0])}, which cannot be merged here."
        raise WeightpressError(cause, _MERGE_THERE, path)


def _by_layer(
    config: Mapping[str, Any], key: str, patterns_key: str, layers: Sequence[str], path: Path
) -> dict[str, float]:
    """Each layer's value of the option ``key``, unless a pattern in ``patterns_key`` overrides it.

    A pattern is a regular expression for the last segments of a layer's name. The first match wins.
    """
    patterns = config.get(patterns_key) or {}
    if not isinstance(patterns, dict):
        raise WeightpressError(f"its {patterns_key} is not a JSON object.", "Correct it.", path)
    values = [*patterns.values(), config.get(key, _DEFAULT)]
    for value in values:
        if type(value) not in (int, float) or not abs(value) < 1e30 or (key == "r" and value < 1):
            raise WeightpressError(f"{brief(value)} is not a valid {key}.", "Correct it.", path)
    expressions = [compiled(text, path, r"(?:.*\.)?(?:{})$") for text in patterns]
    pattern_numbers = first_matches(expressions, layers, path)
    return {layer: values[pattern_numbers.get(layer, -1)] for layer in layers}
