"""Turning the core's options into a node's inputs, and the inputs' values back into keywords."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ..core.base.options import Kind, Option, Options
from .base import CALIBRATION, CHECKPOINT, Input, InputTypes, choice, switch, text

NONE = "none"
_WIRES = {"like": CHECKPOINT, "calibration": CALIBRATION}
"""In a node, these options are linked from another node instead of naming a file."""


def folded(types: InputTypes, *shown: str) -> InputTypes:
    """Mark all widgets but the named ones, so that ``web/folding.js`` folds them away."""
    for name, (kind, settings) in (types["required"] | types["optional"]).items():
        if name not in shown and kind not in _WIRES.values():
            settings["folded"] = True
    return types


def inputs_for(options: type[Options], *names: str) -> dict[str, Input]:
    """The inputs for these options, in this order."""
    declared = options.declared()
    return {name: _input(name, declared[name]) for name in names}


def other_inputs(options: type[Options], placed: Collection[str]) -> dict[str, Input]:
    """The inputs for all options that are not in ``placed``, so that no new option is missed."""
    return inputs_for(options, *(name for name in options.declared() if name not in placed))


def _input(name: str, declared: Option) -> Input:
    tooltip = declared.help
    match declared.kind:
        case Kind.CHOICE:
            if declared.default or declared.unset in declared.choices:
                return choice(declared.choices, tooltip)
            return choice([declared.unset, *declared.choices], tooltip)
        case Kind.SWITCH:
            return switch(tooltip)
        case Kind.PATTERNS:
            return text(f"{tooltip} Give one a line, or separate them by commas.", multiline=True)
        case Kind.NUMBER | Kind.SHARE:
            limits = {"min": 0, "max": 1 if declared.kind is Kind.SHARE else 32, "step": 0.05}
            return "FLOAT", {"default": 0.0, **limits, "tooltip": f"{tooltip} 0 is off."}
        case Kind.FILE:
            return _WIRES[name], {"tooltip": tooltip}
    return text(tooltip)


def keywords(options: type[Options], values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the values of a node's inputs to keyword arguments for ``options``.

    A widget always has a value, so an option's ``unset`` choice, empty text and zero become None.
    """
    declared = options.declared()
    result = {}
    for name, value in values.items():
        kind = declared[name].kind
        if kind is Kind.PATTERNS:
            lines = value.replace(",", "\n").splitlines()
            value = [line.strip() for line in lines if line.strip()]
        elif kind is Kind.CHOICE and not declared[name].default and value == declared[name].unset:
            value = None
        elif kind in (Kind.TEXT, Kind.SIZE):
            value = value.strip() or None
        elif kind in (Kind.NUMBER, Kind.SHARE):
            value = value or None
        result[name] = value
    return result
