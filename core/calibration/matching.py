"""Checking that a checkpoint is of the same model as one that ran in memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import closing

import numpy as np

from ...kernels.numbers import Array
from ..architectures.prefixes import align
from ..base.dtypes import Shape
from ..base.text import some
from ..weights.plan import Plan
from ..weights.workers import Pool, Worker

_COMPARED = 8
"""At most this many layers are compared to check that the weights are the same."""
_LEAST_SIMILARITY = 0.5


class OtherModelError(Exception):
    """Its text says how the checkpoint differs. The caller turns it into a message."""


def match_layers(plan: Plan, shapes: Mapping[str, Shape]) -> dict[str, str]:
    """For each weight of the running model that the plan has too, its name in the plan."""
    names = align(shapes, plan.weights)
    # The running model may have been one of diffusers, whose names the plan had at first.
    renamed = {olds[0]: new for new, olds in plan.old_names.items() if len(olds) == 1}
    by_old_names = {name: renamed[old] for name, old in align(shapes, renamed).items()}
    names = max(names, by_old_names, key=len)
    model = plan.container.path.name
    if 2 * len(names) <= len(shapes):
        raise OtherModelError(f"{model} lacks {some(name for name in shapes if name not in names)}")
    for name, planned in names.items():
        if (shape := plan.weights[planned].shape) != shapes[name]:
            sizes = f"{list(shapes[name])} there, but {list(shape)} in {model}"
            raise OtherModelError(f"{planned} is {sizes}")
    return names


def compared_layers(names: Mapping[str, str]) -> dict[str, str]:
    """A few of the matched layers, spread over the model."""
    return dict(list(names.items())[:: math.ceil(len(names) / _COMPARED)])


def check_weights(plan: Plan, fingerprints: Mapping[str, Array], backend: str) -> None:
    """Raise an error if the plan's weights do not start with about these values.

    It takes their cosine similarity. That stays high after fine-tuning, a LoRA or quantizing, but
    is low for a model that was trained separately.
    """
    similarities = []
    with closing(Worker(Pool(backend))) as worker:
        for name, recorded in fingerprints.items():
            weight = plan.weights[name].original
            with worker.borrowing():
                first_row = weight.float32(weight.chunks(1)[0], worker)[0]
                actual = first_row[: len(recorded)].astype("f8")
            norms = np.linalg.norm(actual) * np.linalg.norm(recorded)
            if 0 < norms < np.inf:
                similarities.append(actual @ recorded / norms)
    if similarities and np.median(similarities) < _LEAST_SIMILARITY:
        raise OtherModelError(f"{plan.container.path.name} has the same layers, but other weights")
