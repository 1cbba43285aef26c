"""Recipes: small YAML or JSON files that say which layers get which format."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from . import architectures
from .architectures import is_matrix
from .checkpoint import Checkpoint
from .documents import any_case, parse_yaml, read_text
from .families import without_prefix
from .files import absolute
from .formats import FORMATS
from .job_files import JobFiles
from .like import format_name
from .messages import Message, PathLike, WeightpressError, brief, some
from .patterns import OldNames, matching, nearest
from .plan import EFFORTS, Choice, fitted, not_carried_out
from .staging import write_file
from .weights import Encoded

VERSION = 1
KEEP = "keep"
_KEYS = ("version", "format", "effort", "layers")


@dataclass(frozen=True)
class Recipe:
    format: str | None = None
    """For the layers that the rule picks and no entry matches."""
    effort: str | None = None
    layers: Mapping[str, str] = field(default_factory=dict)
    file: PathLike | None = None
    path: Path | None = None
    """The recipe's file. ``file`` may be only a label, for a recipe that was pasted."""

    def choices(
        self, checkpoint: Checkpoint, target: str, old_names: OldNames
    ) -> tuple[dict[str, Choice], list[Message]]:
        """A weight's whole name wins over any pattern; of patterns, the first that matches."""
        names = {form: name for name in checkpoint.weights for form in (without_prefix(name), name)}
        patterns = [key for key in self.layers if key not in names]
        entries = {key: [names[key]] for key in self.layers if key in names}
        entries.update(
            zip(patterns, matching(patterns, checkpoint.weights, old_names, self.file), strict=True)
        )
        choices: dict[str, Choice] = {}
        overruled, skipped = [], {}
        for key, matches in entries.items():
            format = self.layers[key]
            own = {n: self._choice(checkpoint, n, format, target, key in names) for n in matches}
            self._check_entry(checkpoint, key, own, target)
            new = {name: choice for name, choice in own.items() if name not in choices}
            choices |= new
            if not new:
                overruled.append(f"'{key}'")
            for name, choice in new.items():
                if format != KEEP and not choice.format and is_matrix(checkpoint.weights[name]):
                    skipped[name] = choice.reason
        notes = not_carried_out("the recipe", skipped)
        if overruled:
            cause = f"The recipe's {some(overruled)} changes nothing: other entries come first."
            notes.append(Message(cause, "Put the narrower pattern above the wider one."))
        return choices, notes

    def _check_entry(
        self, checkpoint: Checkpoint, key: str, choices: Mapping[str, Choice], target: str
    ) -> None:
        """Refuse an entry that cannot be carried out for any tensor."""
        weights = checkpoint.weights
        if not choices:
            model = checkpoint.container.path.name
            cause = f"the recipe's '{key}' matches no tensor of {model}. {nearest(key, weights)}"
            raise WeightpressError(cause, "Correct it, or use this model's recipe.", self.file)
        if self.layers[key] == KEEP or any(choice.format for choice in choices.values()):
            return
        name = max(choices, key=lambda name: weights[name].nbytes)
        cause = f"the recipe's '{key}' cannot be carried out: {choices[name].reason}."
        remedy = "Remove the entry."
        if self._choice(checkpoint, name, self.layers[key], target, named=True).format:
            remedy = "Remove the entry or, to quantize the tensor even so, give its whole name."
        raise WeightpressError(cause, remedy, self.file, name)

    def _choice(
        self, checkpoint: Checkpoint, name: str, format: str, target: str, named: bool
    ) -> Choice:
        if format == KEEP:
            return Choice(None, "kept by the recipe")
        reason = architectures.why_unfit(name, checkpoint.weights[name], target, named)
        if reason:
            return Choice(None, reason)
        fit = fitted(name, checkpoint.weights[name], Choice(format), target)
        return Choice(format) if fit.format else fit


def read_recipe(path: PathLike) -> Recipe:
    return replace(parse_recipe(read_text(Path(path)), path), path=absolute(path))


def parse_recipe(text: str, file: PathLike | None) -> Recipe:
    def one_of(what: str, value: Any, choices: Collection[str]) -> str:
        word = value.strip().lower() if isinstance(value, str) else f"(a {type(value).__name__})"
        if word not in choices:
            cause = f"the recipe's {what} {brief(word)} is unknown. Choose {', '.join(choices)}."
            raise WeightpressError(cause, "", file)
        return word

    document = any_case(parse_yaml(text, "the recipe", file), "the recipe", file)
    document = {one_of("key", key, _KEYS): value for key, value in document.items()}
    if not document:
        raise WeightpressError("the recipe is empty.", "Give it a format, or layers.", file)
    if document.get("version", "1") not in (f"{VERSION}", f"{VERSION}.0"):
        raise WeightpressError(
            f"the recipe's version is not {VERSION}.", "Update weightpress.", file
        )
    layers, formats = document.get("layers") or {}, [*FORMATS, KEEP]
    if not isinstance(layers, dict) or not all(key.strip() for key in layers):
        raise WeightpressError(
            "the recipe's layers are not lines of 'pattern: format'.", "Correct them.", file
        )
    return Recipe(
        one_of("format", document["format"], formats) if "format" in document else None,
        one_of("effort", document["effort"], EFFORTS) if "effort" in document else None,
        {key.strip(): one_of("format", value, formats) for key, value in layers.items()},
        file,
    )


def recipe_text(checkpoint: Checkpoint, path: Path) -> str:
    """Every quantized layer by name, as JSON if ``path`` ends so and else as YAML."""
    import yaml

    layers, searched = {}, set()
    for name, weight in checkpoint.weights.items():
        if weight.format.quantized and (format := format_name(weight)) in FORMATS:
            layers[without_prefix(name)] = format
            if isinstance(weight, Encoded) and weight.best != weight.format.best_by_default:
                searched.add("best" if weight.best else "fast")
    if not layers:
        raise WeightpressError(
            "no layer has a format that a recipe can name.", "Use {quantize}.", path
        )
    effort = searched.pop() if searched else "auto"
    document = {"version": VERSION, "format": KEEP, "effort": effort, "layers": layers}
    if path.suffix.lower() == ".json":
        return json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    return yaml.safe_dump(document, sort_keys=False)


def save_recipe(checkpoint: Checkpoint, path: PathLike) -> None:
    """Write a checkpoint's layer plan for ``quantize(recipe=)``. An existing file is replaced."""
    final = absolute(path)
    JobFiles(checkpoint.reads, [final]).check(overwrite=True)
    text = recipe_text(checkpoint, final).encode()
    with write_file(final) as sink:
        sink.write(0, text)
