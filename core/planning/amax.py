"""Quantizing with an amax artefact (each layer's amax) and a config (each layer's format)."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..architectures.layers import is_matrix
from ..architectures.prefixes import align
from ..base import limits
from ..base.errors import Message, PathLike, WeightpressError
from ..base.expressions import Expression, compiled, first_matches
from ..base.options import keywords_from
from ..base.patterns import nearest
from ..base.text import brief, counted, some
from ..checkpoint import Checkpoint, Step, StepContext
from ..disk.documents import normalize_keys, parse_yaml, read_json, read_text
from ..disk.reader import absolute
from ..loaders.profile import LoaderProfile
from ..loaders.rule import model_rule
from ..lora.apply import refuse_lora
from ..weights.plan import Plan, RequestedFormat
from .choices import (
    Choice,
    EncodeSettings,
    apply_choices,
    skipped_layers_warning,
    without_old_marks,
)
from .drop_unused import without_unused
from .options import ConvertOptions

DTYPES = {
    "float8_e4m3fn": "fp8",
    "fp8_e4m3fn": "fp8",
    "fp8": "fp8",
    "float8_e5m2": "fp8-e5m2",
    "fp8_e5m2": "fp8-e5m2",
    "fp8-e5m2": "fp8-e5m2",
    "float4_e2m1fn_x2": "nvfp4",
    "nvfp4": "nvfp4",
}
_KEYS = ("disable_list", "per_layer_dtype")
_QUANTIZER = re.compile(r"(.+)\.(weight|input)_quantizer(?:\._?amax)?", re.I)
_NOTHING = ("", "~", "null", "none")


@dataclass(frozen=True)
class Config:
    """A parsed config, which disables layers of an artefact and chooses their formats."""

    rules: tuple[tuple[Expression, str | None], ...] = ()
    """Patterns, each with a format or with None to disable layers. The first match wins."""
    notes: tuple[Message, ...] = ()
    file: PathLike | None = None
    """The name to show in messages. For a config that was pasted, it is only a label."""
    path: Path | None = None
    """The file that the config was read from, if any."""

    def formats_of(self, layers: Collection[str]) -> dict[str, str | None]:
        """The format of each layer that a rule matches, or None if the rule disables it."""
        rule_numbers = first_matches([pattern for pattern, _ in self.rules], layers, self.file)
        return {layer: self.rules[number][1] for layer, number in rule_numbers.items()}


@keywords_from(ConvertOptions)
def apply_amax(
    checkpoint: Checkpoint,
    artefact: PathLike,
    config: PathLike | Config | None = None,
    **keywords: Any,
) -> Checkpoint:
    """Quantize the layers that an amax artefact (JSON) lists, with scales from its amax values.

    ``config`` is a YAML file that disables layers and chooses formats. Without it, every listed
    layer becomes FP8.
    """
    refuse_lora(checkpoint.opened)
    if not isinstance(config, Config):
        config = _read_config(config) if config else Config()
    options = ConvertOptions(**keywords)
    step = _ApplyAmax(absolute(artefact), config, options)
    return without_old_marks(without_unused(checkpoint, options.drop_unused)).then(step)


class _ApplyAmax(Step[Mapping[str, str]]):
    chooses_formats = True

    def __init__(self, artefact: Path, config: Config, options: ConvertOptions) -> None:
        self._artefact = artefact
        self._config = config
        self._fp8_matmul = options.fp8_matmul
        self.target = options.target
        self.goal = RequestedFormat(gguf=False)
        self.reads = (artefact, config.path) if config.path else (artefact,)
        self._weight_amax, self._input_amax = _read_artefact(artefact)
        self._formats = config.formats_of(self._weight_amax)
        self._disabled = {layer for layer, format in self._formats.items() if format is None}

    def match(self, plan: Plan) -> Mapping[str, str]:
        return _match(plan, self._weight_amax, self._disabled, self._artefact)

    def apply(self, plan: Plan, context: StepContext) -> Plan:
        profile = context.profile
        choices = dict.fromkeys(plan.weights, Choice(None, "not in the artefact"))
        defaulted = 0
        skipped = {}
        for layer, name in self.matched(plan).items():
            weight = plan.weights[name]
            reason = profile.why_unscaled(name) if is_matrix(weight) else "not a matrix"
            if layer in self._disabled:
                choices[name] = Choice(None, "disabled in the config")
            elif reason:
                choices[name] = Choice(None, reason)
                skipped[name] = reason
            else:
                if layer not in self._formats:
                    defaulted += 1
                choices[name] = Choice(
                    self._formats.get(layer) or "fp8",
                    amax=self._weight_amax[layer],
                    input_amax=self._input_amax.get(layer),
                )
        notes = [*self._config.notes, *skipped_layers_warning("the artefact", skipped)]
        notes += _beyond_the_rule(profile, choices)
        if defaulted:
            notes.append(
                Message(f"No dtype is set for {counted(defaulted, 'layer')}: using FP8 E4M3.")
            )
        if zero := [name for name, choice in choices.items() if choice.amax == 0]:
            notes.append(
                Message(f"The artefact's amax is 0 for {some(zero)}: measuring it instead.")
            )
        encoding = EncodeSettings("fast", self._fp8_matmul)
        return apply_choices(plan, choices, encoding, context).with_notes(notes)


def _beyond_the_rule(profile: LoaderProfile, choices: Mapping[str, Choice]) -> list[Message]:
    """A warning about the layers that the artefact quantizes but ``model_rule`` would keep."""
    reasons = model_rule(profile)
    names = [name for name, choice in choices.items() if choice.format and reasons[name]]
    if not names:
        return []
    cause = (
        f"The artefact quantizes {counted(len(names), 'layer')} that weightpress would keep, "
        f"which can cost much quality: {some(names)}."
    )
    return [Message(cause, "To keep them, add them to the config's disable_list.")]


def _match(
    plan: Plan, layers: Collection[str], disabled: set[str], artefact: PathLike
) -> dict[str, str]:
    """Map each of the artefact's layers to the name of its weight in the checkpoint."""
    known = [name[: -len(".weight")] for name in plan.weights if name.endswith(".weight")]
    matched = align(layers, known)
    missing = [layer for layer in layers if layer not in matched and layer not in disabled]
    model = plan.container.path.name
    if not matched:
        first = next(iter(layers))
        cause = f"none of its layers, such as {first}, is in {model}. {nearest(first, known)}"
        raise WeightpressError(cause, "Use the artefact that was made for this model.", artefact)
    if missing:
        cause = f"{model} lacks {some(missing)}. {nearest(missing[0], known)}"
        remedy = "Use the artefact made for this model, or add them to the config's disable_list."
        raise WeightpressError(cause, remedy, artefact)
    return {layer: f"{other}.weight" for layer, other in matched.items()}


def _read_artefact(path: Path) -> tuple[dict[str, float], dict[str, float]]:
    """Return the amax of each layer's weight, and the amax of each layer's input."""
    document = normalize_keys(read_json(path, "the artefact"), "the artefact", path)
    entries = document.get("amax_values")
    amax_by_kind: dict[str, dict[str, float]] = {"weight": {}, "input": {}}
    if not isinstance(entries, dict):
        entries = {}
    for key, value in entries.items():
        limits.check(len(key), limits.NAME_LENGTH, "characters in a name", path)
        if match := _QUANTIZER.fullmatch(key.strip()):
            amax_by_kind[match[2].lower()][match[1]] = _largest(value, path, key)
    if not amax_by_kind["weight"]:
        cause = "it has no 'amax_values' with names that end in .weight_quantizer."
        raise WeightpressError(cause, "Check that it is an amax artefact.", path)
    return amax_by_kind["weight"], amax_by_kind["input"]


def _largest(value: Any, path: Path, key: str) -> float:
    """Read an amax. The artefact may give a list of numbers, and then the largest counts."""
    try:
        values = np.asarray(math.nan if isinstance(value, bool) else value, np.float64)
        if values.min() >= 0 and values.max() <= float(np.finfo(np.float32).max):
            return float(values.max())
    except (TypeError, ValueError, OverflowError):
        pass
    cause = f"its amax is {brief(value)}, but must be finite and not negative."
    raise WeightpressError(cause, "Calibrate the model again.", path, key)


def _read_config(path: PathLike) -> Config:
    return replace(parse_config(read_text(Path(path)), path), path=absolute(path))


def _pattern(text: Any, file: PathLike | None) -> Expression:
    """In a config's regular expressions, ``*`` stands for ``.*``."""
    return compiled(re.sub(r"\*+", ".*", text.strip()) if isinstance(text, str) else text, file)


def parse_config(text: str, file: PathLike | None) -> Config:
    if text.strip().lower() in DTYPES:  # A format's name alone is for all layers.
        text = f"per_layer_dtype: {text.strip()}"
    document = normalize_keys(parse_yaml(text, "the config", file), "the config", file)
    unknown = [key for key in document if key not in _KEYS]
    if unknown and len(unknown) == len(document):
        cause = f"the config has {some(unknown)}, but neither disable_list nor per_layer_dtype."
        raise WeightpressError(cause, "Correct the keys.", file)
    disabled, dtypes = (_unless_null(document.get(key, "")) for key in _KEYS)
    if not isinstance(disabled, list):
        disabled = [disabled] if disabled else []
    if not isinstance(dtypes, dict):
        dtypes = {"*": dtypes} if dtypes else {}
    rules: list[tuple[Expression, str | None]] = [(_pattern(text, file), None) for text in disabled]
    rules += [(_pattern(text, file), _format(dtype, file)) for text, dtype in dtypes.items()]
    unused = Message(f"the config's {some(unknown)} is not used.", "", file)
    notes = [unused] if unknown else []
    if any(format == "nvfp4" for _, format in rules):
        cause = "NVFP4 from an artefact can have more error than with no calibration at all."
        notes.append(
            Message(cause, "For less, use {quantize}, best with {calibration}.", is_note=True)
        )
    return Config(tuple(rules), tuple(notes), file)


def _unless_null(value: Any) -> Any:
    return "" if isinstance(value, str) and value.lower() in _NOTHING else value


def _format(dtype: Any, file: PathLike | None) -> str:
    spelling = dtype.strip().lower().removeprefix("torch.") if isinstance(dtype, str) else ""
    if spelling not in DTYPES:
        cause = f"the config's dtype {brief(dtype)} is unknown."
        remedy = "Use float8_e4m3fn, float8_e5m2 or nvfp4, or put the layers in disable_list."
        raise WeightpressError(cause, remedy, file)
    return DTYPES[spelling]
