"""Saying what a conversion mends in a file, or that nothing was wrong with it."""

from __future__ import annotations

from dataclasses import replace

from ..base.errors import Message
from ..checkpoint import Checkpoint
from ..comfyui.loader import StockLoader
from ..conventions import read_layers
from .diagnosis import diagnose


def with_repair_notes(checkpoint: Checkpoint) -> Checkpoint:
    """For a checkpoint that is about to be converted with no change of its values."""
    plan = checkpoint.opened
    if plan.container.loaded or plan.container.part or checkpoint.steps:
        return checkpoint
    problems, _ = diagnose(read_layers(plan.container), plan, StockLoader().for_model(plan))
    notes = [
        Message(f"Mended: {message.cause}", advice=True)
        for _, message, _ in problems
        if message.command[:1] == ("convert",)
    ]
    if not problems:
        notes = [Message("Nothing was found wrong with the input, so this is a copy.", advice=True)]
    return replace(checkpoint, opened=plan.with_notes(notes))
