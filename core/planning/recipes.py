"""Recipes: small YAML or JSON files that say which layers get which format."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..architectures.layers import is_matrix
from ..architectures.prefixes import without_prefix
from ..base.errors import Message, PathLike, WeightpressError
from ..base.patterns import matching, nearest
from ..base.text import brief, some
from ..calibration.mark import is_list_of_text
from ..disk.documents import normalize_keys, parse_yaml, read_text
from ..disk.reader import absolute
from ..formats import FORMATS
from ..formats.mixes import MIXES
from ..hardware.matmul import has_exact_inputs, would_clip
from ..loaders.profile import LoaderProfile
from ..weights.encoded import Encoded
from ..weights.plan import Plan
from .choices import EFFORTS, Choice, skipped_layers_warning, why_not_quantizable, with_fallback
from .like import format_name

VERSION = 1
KEEP = "keep"
_KEYS = ("version", "format", "effort", "layers", "exact_inputs")


@dataclass(frozen=True)
class Recipe:
    format: str | None = None
    """The format of the layers that ``model_rule`` selects and that no entry matches."""
    effort: str | None = None
    layers: Mapping[str, str] = field(default_factory=dict)
    """The entries: each maps a pattern or a whole name to a format, or to ``keep``."""
    file: PathLike | None = None
    """The name to show in messages. For a recipe that was pasted, it is only a label."""
    path: Path | None = None
    """The file that the recipe was read from, if any."""
    exact_inputs: Collection[str] = ()
    """The keys of those entries whose layers get exact inputs."""

    def match(self, plan: Plan) -> dict[str, list[str]]:
        """The tensors that each entry matches. Whole names come first, and then patterns."""
        if not self.layers:
            return {}
        names = {form: name for name in plan.weights for form in (without_prefix(name), name)}
        matches = {key: [names[key]] for key in self.layers if key in names}
        patterns = [key for key in self.layers if key not in names]
        pattern_matches = matching(patterns, plan.weights, plan.old_names, self.file)
        for pattern, tensors in zip(patterns, pattern_matches, strict=True):
            if not tensors:
                model = plan.container.path.name
                offer = nearest(pattern, plan.weights)
                cause = f"the recipe's '{pattern}' matches no tensor of {model}. {offer}"
                raise WeightpressError(cause, "Correct it, or use this model's recipe.", self.file)
            matches[pattern] = tensors
        return matches

    def choices(
        self, plan: Plan, matches: Mapping[str, Sequence[str]], profile: LoaderProfile
    ) -> tuple[dict[str, Choice], list[Message]]:
        """The choice for each matched tensor, and warnings. The first entry to match it wins."""
        choices: dict[str, Choice] = {}
        overruled = []
        skipped = {}
        for key, names in matches.items():
            entry_choices = self._entry_choices(plan, key, names, profile)
            new = {name: choice for name, choice in entry_choices.items() if name not in choices}
            choices |= new
            if not new:
                overruled.append(f"'{key}'")
            for name, choice in new.items():
                if self.layers[key] != KEEP and not choice.format and is_matrix(plan.weights[name]):
                    skipped[name] = choice.reason
        notes = skipped_layers_warning("the recipe", skipped)
        if overruled:
            cause = f"The recipe's {some(overruled)} changes nothing: other entries come first."
            notes.append(Message(cause, "Put the narrower pattern above the wider one."))
        return choices, notes

    def _entry_choices(
        self, plan: Plan, key: str, names: Sequence[str], profile: LoaderProfile
    ) -> dict[str, Choice]:
        """The choices that one entry makes. Raises if none of its tensors can be quantized."""
        format = self.layers[key]
        weights = plan.weights
        if format == KEEP:
            return dict.fromkeys(names, Choice(None, "kept by the recipe"))
        named = key in (names[0], without_prefix(names[0]))
        choices = {name: _choice(name, format, profile, named) for name in names}
        if key in self.exact_inputs:
            choices = {name: replace(one, full_precision=True) for name, one in choices.items()}
        if any(choice.format for choice in choices.values()):
            return choices
        name = max(names, key=lambda name: weights[name].nbytes)
        cause = f"the recipe's '{key}' cannot be carried out: {choices[name].reason}."
        remedy = "Remove the entry."
        if _choice(name, format, profile, named=True).format:
            remedy = "Remove the entry or, to quantize the tensor even so, give its whole name."
        raise WeightpressError(cause, remedy, self.file, name)


def _choice(name: str, format: str, profile: LoaderProfile, named: bool) -> Choice:
    if reason := why_not_quantizable(name, profile, named):
        return Choice(None, reason)
    return with_fallback(name, Choice(format), profile)


def read_recipe(path: PathLike) -> Recipe:
    return replace(parse_recipe(read_text(Path(path)), path), path=absolute(path))


def parse_recipe(text: str, file: PathLike | None) -> Recipe:
    def one_of(what: str, value: Any, choices: Collection[str]) -> str:
        word = value.strip().lower() if isinstance(value, str) else f"(a {type(value).__name__})"
        if word not in choices:
            cause = f"the recipe's {what} {brief(word)} is unknown. Choose {', '.join(choices)}."
            raise WeightpressError(cause, "", file)
        return word

    document = normalize_keys(parse_yaml(text, "the recipe", file), "the recipe", file)
    document = {one_of("key", key, _KEYS): value for key, value in document.items()}
    if not document:
        raise WeightpressError("the recipe is empty.", "Give it a format, or layers.", file)
    if document.get("version", "1") not in (f"{VERSION}", f"{VERSION}.0"):
        raise WeightpressError(
            f"the recipe's version is not {VERSION}.", "Update weightpress.", file
        )
    layers = document.get("layers") or {}
    formats = [*FORMATS, KEEP]
    if not isinstance(layers, dict) or not all(key.strip() for key in layers):
        raise WeightpressError(
            "the recipe's layers are not lines of 'pattern: format'.", "Correct them.", file
        )
    exact = document.get("exact_inputs") or []
    if not (is_list_of_text(exact) and set(exact) <= set(layers)):
        cause = "the recipe's exact_inputs are not a list of names from its layers."
        raise WeightpressError(cause, "Correct them.", file)
    return Recipe(
        one_of("format", document["format"], [*formats, *MIXES]) if "format" in document else None,
        one_of("effort", document["effort"], EFFORTS) if "effort" in document else None,
        {key.strip(): one_of("format", value, formats) for key, value in layers.items()},
        file,
        exact_inputs=frozenset(key.strip() for key in exact),
    )


def recipe_text(plan: Plan, path: Path) -> str:
    """A recipe that lists every quantized layer: JSON if ``path`` ends in .json, else YAML."""
    import yaml

    layers = {}
    efforts = set()
    exact = []
    for name, weight in plan.weights.items():
        if weight.format.quantized and (format := format_name(weight)) in FORMATS:
            layers[without_prefix(name)] = format
            # E5M2, and FP8 with no input scale, have exact inputs whatever a recipe says.
            if has_exact_inputs(weight) and format != "fp8-e5m2" and not would_clip(weight):
                exact.append(without_prefix(name))
            if isinstance(weight, Encoded) and weight.best != weight.format.best_by_default:
                efforts.add("best" if weight.best else "fast")
    if not layers:
        raise WeightpressError(
            "no layer has a format that a recipe can name.", "Use {quantize}.", path
        )
    effort = efforts.pop() if efforts else "auto"
    document = {"version": VERSION, "format": KEEP, "effort": effort, "layers": layers}
    if exact:
        document["exact_inputs"] = exact
    if path.suffix.lower() == ".json":
        return json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    return yaml.safe_dump(document, sort_keys=False)
