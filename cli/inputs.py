"""The inputs that a command line names: wildcards, the models of a pipeline, and their LoRAs."""

from __future__ import annotations

import glob
import os
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..core.base.errors import WeightpressError
from ..core.base.text import brief
from ..core.checkpoint import Checkpoint
from ..core.containers import locate, pipelines
from ..core.opening import is_whole_pipeline, load, model_path
from ..core.planning.merge_lora import apply_lora


class Input(NamedTuple):
    path: Path
    part: str | None
    is_named: bool
    """False if only a wildcard matched it."""

    @property
    def label(self) -> str:
        return f"{self.path.name} ({self.part})" if self.part else self.path.name

    def opened(self, flags: Namespace) -> Checkpoint:
        """The checkpoint with its LoRAs."""
        layout, key = flags.source_layout, flags.weights_key
        checkpoint = load(self.path, source_layout=layout, weights_key=key, part=self.part)
        for part, path, strength in flags.lora:
            if part in (None, self.part):
                checkpoint = apply_lora(checkpoint, path, strength, lora_partial=flags.lora_partial)
        return checkpoint


def is_wildcard(text: str) -> bool:
    return not os.path.exists(text) and any(character in text for character in "*?")


def inputs_of(flags: Namespace) -> list[Input]:
    named = {model_path(text) for text in flags.input}
    inputs = [
        Input(path, part, path in named)
        for path in _distinct(paths_in(flags.input))
        for part in dict.fromkeys(flags.part or _default_parts(path))
    ]
    for part, path, _ in flags.lora:
        if part and part not in [one.part for one in inputs]:
            cause = f"it is for the part {brief(part)}, which is not among the inputs."
            raise WeightpressError(cause, "Check that name, or leave it out.", path)
    if flags.lora_partial and not flags.lora:
        raise WeightpressError("No LoRA is given.", "Leave {lora_partial} out.")
    return inputs


def paths_in(texts: Sequence[str]) -> list[Path]:
    """Wildcards are expanded here, because Windows' shell leaves that to the program."""
    return [model_path(path) for text in texts for path in _expanded(text)]


def _expanded(text: str) -> list[str]:
    if not is_wildcard(text):
        return [text]
    # Brackets are common in the names of models, so they stand for themselves.
    if matches := sorted(glob.glob(text.replace("[", "[[]"))):
        return matches
    raise WeightpressError("nothing matches it.", "Check the folder and the pattern.", text)


def _distinct(paths: Sequence[Path]) -> list[Path]:
    """One path for each checkpoint, since several may be shards of the same one."""
    by_first_file: dict[Path, Path] = {}
    for path in paths:
        first = path
        with suppress(WeightpressError, OSError):  # The error is reported when it is opened.
            first = locate(path).files[0]
        by_first_file.setdefault(first, path)
    return list(by_first_file.values())


def _default_parts(path: Path) -> Sequence[str | None]:
    with suppress(WeightpressError, OSError):
        if is_whole_pipeline(path, None):
            return pipelines.diffusion_models_of(path) or [None]
    return [None]
