"""The entry in a model's metadata that says what the model was calibrated on."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeGuard

from ..base.errors import WeightpressError
from ..disk.documents import parse_json
from ..model.plan import Plan

KEY = "weightpress_calibrated"
_MOST_PROMPTS = 1024


class CalibrationMark(NamedTuple):
    runs: int
    prompts: Sequence[str]
    """The digests of the calibration's prompts, so that a measurement can avoid them."""


def with_mark(metadata: Mapping[str, str], mark: CalibrationMark | None) -> dict[str, str]:
    """The metadata with this mark in place of any earlier one."""
    others = {key: value for key, value in metadata.items() if key != KEY}
    if mark is None:
        return others
    document = {"runs": mark.runs, "prompts": mark.prompts[-_MOST_PROMPTS:]}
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
    return mark.runs if mark and any(format.quantized for format in plan.formats) else None


def is_list_of_text(value: object) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
