"""Telling whether a candidate was made from the reference's weights, or from a fine-tune."""

from __future__ import annotations

import random
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np
from torch.nn import Module

from ...kernels.numbers import Array
from ..base.dtypes import COMPUTE
from ..calibration.linears import fingerprint_of, linear_layers, weight_of
from ..formats.base import Format
from ..formats.plain import Plain
from ..formats.typical import typical_weight_error
from ..weights.computed import Decoded
from ..weights.weights import Weight
from ..weights.workers import Pool, Worker

_COMPARED = 32
"""The number of layers that are compared. A merged LoRA may have changed only some of them."""
_ROUNDING = 2**-7
"""Casts between 16 and 32 bits change no value by more than this share."""
_LEAST_CHANGE = 0.03
"""A quantized layer differs if it is off by this much more than twice its format's usual error."""


class Source(NamedTuple):
    """What a candidate holds for one of the reference's tensors, before any planned rounding."""

    values: Weight
    format: Format


def changed_tensors(model: Module, sources: Mapping[str, Source], calibrated: bool) -> list[str]:
    """Those of a sample of the model's tensors that differ by more than rounding explains.

    Unquantized weights and biases show even a slight change. A quantized layer shows only a large
    one, and none if it is ``calibrated``, because that raises the error of its weights.
    """
    layers = [
        (name, layer)
        for name, layer in linear_layers(model).items()
        if layer.weight.element_size() > 1 and not hasattr(layer.weight, "_qdata")
    ]
    changed, quantized = [], {}
    with closing(Worker(Pool("auto"))) as worker:
        for name, layer in random.Random(0).sample(layers, min(len(layers), _COMPARED)):
            tensors = {f"{name}.weight": weight_of(layer)}
            if getattr(layer, "bias", None) is not None:
                tensors[f"{name}.bias"] = layer.bias.detach()[None]
            for key in (key for key in tensors if key in sources):
                values, format = sources[key]
                if values.shape[-1:] != tensors[key].shape[-1:] or not tensors[key].numel():
                    continue
                exact = fingerprint_of(tensors[key]).astype("f8")
                difference = np.abs(_start_of(values, len(exact), worker) - exact)
                if _is_exact(format):
                    if np.mean(difference > _ROUNDING * np.abs(exact) + 1e-7) > 0.1:
                        changed.append(key)
                elif (
                    format.quantized and not calibrated and (usual := typical_weight_error(format))
                ):
                    limit = (2 * usual + _LEAST_CHANGE) * np.linalg.norm(exact)
                    quantized[key] = bool(np.linalg.norm(difference) > limit)
    # A single quantized layer may be far off because of an outlier.
    if 4 * sum(quantized.values()) > len(quantized):
        changed += [key for key, is_changed in quantized.items() if is_changed]
    return sorted(changed)


def _is_exact(format: Format) -> bool:
    is_plain = isinstance(format, Plain) and not isinstance(format, Decoded)
    return is_plain and getattr(format, "dtype", None) in COMPUTE.values()


def _start_of(weight: Weight, count: int, worker: Worker) -> Array:
    """The first values of a matrix's first row, or of a vector."""
    rows = weight.chunks(1)[0] if len(weight.shape) > 1 else range(weight.matrix[0])
    with worker.borrowing():
        return weight.float32(rows, worker).ravel()[:count].astype("f8")
