"""The entry in a model's metadata that says what the model was calibrated on."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeGuard

from ..base.errors import WeightpressError
from ..disk.documents import parse_json
from ..weights.plan import Plan

KEY = "weightpress_calibrated"
_MOST_PROMPTS = 1024


class CalibrationMark(NamedTuple):
    runs: int
    prompts: Sequence[str]
    """The digests of the calibration's prompts, so that a measurement can avoid them."""


def with_mark(metadata: Mapping[str, str], runs: int, prompts: Sequence[str]) -> dict[str, str]:
    """The metadata for a model that is quantized now, with ``runs`` of 0 if it is not calibrated.

    The prompts of an earlier calibration stay, because the weights were fitted to those too.
    """
    earlier = mark_in(metadata)
    prompts = list(dict.fromkeys([*(earlier.prompts if earlier else ()), *prompts]))
    others = {key: value for key, value in metadata.items() if key != KEY}
    if not runs and not prompts:
        return others
    document = {"runs": runs, "prompts": prompts[-_MOST_PROMPTS:]}
    return others | {KEY: json.dumps(document, separators=(",", ":"))}


def mark_in(metadata: Mapping[str, str]) -> CalibrationMark | None:
    """The mark, or None if there is none. A damaged mark is ignored, as no weight depends on it."""
    try:
        document = parse_json(metadata.get(KEY, "{}"), KEY, None)
    except WeightpressError:
        return None
    runs, prompts = document.get("runs"), document.get("prompts")
    if type(runs) is int and 0 <= runs < 2**31 and is_list_of_text(prompts):
        return CalibrationMark(runs, prompts)
    return None


def calibrated_runs(plan: Plan) -> int | None:
    """The number of runs that the plan's quantized layers were calibrated on, if it says so."""
    mark = mark_in(plan.metadata)
    is_quantized = any(format.quantized for format in plan.formats)
    return mark.runs if mark and mark.runs and is_quantized else None


def is_list_of_text(value: object) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
