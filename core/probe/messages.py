"""What the probe is asked and what it answers. All of it can be sent as JSON."""

from __future__ import annotations

from typing import Literal, TypedDict

Role = Literal["linear", "table", "router", "experts", "other"]
"""The kind of module that a tensor is the weight of."""


class Header(TypedDict):
    """A model file without its weights."""

    tensors: dict[str, tuple[str, tuple[int, ...]]]
    """Each tensor's safetensors dtype and its shape."""
    declarations: dict[str, str]
    """The text of those tensors that a loader parses."""
    metadata: dict[str, str]


class Abilities(TypedDict):
    release: str
    formats: list[str]
    """The names under which this ComfyUI knows its quantized formats."""
    row_scaled_banks: bool
    """Whether a bank of experts may be in a format that has a scale for each row."""


class Outcome(TypedDict):
    """What one loader made of one header."""

    route: str
    """The loader node's id, and for a text encoder also a colon and the ``type`` that it got."""
    model: str
    config: str
    """The settings that the detector chose. They are equal for two files of one model."""
    error: str | None
    """What the loader raised."""
    probe_failed: bool
    """True if that error may come from the lack of weights, and so says nothing of the file."""
    roles: dict[str, Role]
    """The tensors that became, whole and alone, the weight of a module."""
    scaled: dict[str, list[int]]
    """The tensors that became a quantized weight, with the shape that the model expects."""
    unused: list[str]
    missing: dict[str, list[int]]
    """The parameters that no tensor filled, with their shapes."""
    misshapen: dict[str, tuple[list[int], list[int]]]
    """For each tensor that does not fit, its shape and the one that the model expects."""
    widths_read: list[str]
    """The tensors whose number of columns the loader looked at."""
