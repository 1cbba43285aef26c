"""Deciding which of a workflow's LoRAs can be merged into their model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..base.errors import WeightpressError
from ..checkpoint import Checkpoint
from ..lora.apply import open_lora
from ..lora.names import for_text_encoder
from ..planning.merge_lora import apply_lora
from ..workflows.folders import ModelFolders
from ..workflows.loaders import LORAS
from ..workflows.uses import AppliedLora


class Baking(NamedTuple):
    checkpoint: Checkpoint
    names: Sequence[str] = ()
    """The LoRAs that the checkpoint has merged."""
    obstacle: str | None = None
    """Why the next one is not merged."""


def baked(checkpoint: Checkpoint, loras: Sequence[AppliedLora], folders: ModelFolders) -> Baking:
    """Merge the LoRAs in order, up to the first that would not give what its node gives."""
    names: list[str] = []
    for name, strength in loras:
        if name is None or strength is None:
            return Baking(checkpoint, names, "A node computes the next LoRA's name or strength.")
        if (path := folders.find(LORAS, name)) is None:
            return Baking(checkpoint, names, f"The LoRA {name} is missing.")
        try:
            if any(for_text_encoder(c.module) for c in open_lora(path, strength, False).changes):
                return Baking(checkpoint, names, f"The LoRA {name} changes a text encoder too.")
            checkpoint = apply_lora(checkpoint, path, strength)
        except WeightpressError as error:
            return Baking(checkpoint, names, f"{name} cannot be baked: {error.message.cause}")
        names.append(name)
    return Baking(checkpoint, names)
