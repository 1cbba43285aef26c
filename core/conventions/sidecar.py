"""Scales in a file of their own, under ``L.weight_scale`` or ``L``: AngelSlim and HunyuanVideo."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..dtypes import FLOATS, FP8_VALUES
from ..formats.scaled import Scaled
from ..messages import Message, WeightpressError, some
from ..tensors import Tensor
from ..weights import Inputs, Weight
from .evidence import Evidence
from .scales import claim_scaled
from .writer import Entry, Writer


def read(found: Evidence) -> None:
    side = found.container.scales
    if side is None:
        return
    unused = []
    for key, scale in side.tensors.items():
        if key.endswith(".input_scale"):
            continue  # It is taken together with its layer's weight scale.
        with found.attempt():
            name = key.removesuffix(".weight_scale").removesuffix(".weight") + ".weight"
            if name not in found.stored:
                cause = f"it scales {name}, which the checkpoint lacks."
                remedy = "Use the scales that were saved with these weights."
                raise WeightpressError(cause, remedy, side.file.path, key)
            if found.stored[name].dtype in FLOATS - FP8_VALUES.keys():
                unused.append(name)
            else:
                input_name = name.removesuffix("weight") + "input_scale"
                if input_name in side.tensors and name not in found.layers:
                    found.tensors.setdefault(input_name, side.tensors[input_name])
                _claim(found, name, scale)
    if unused:
        cause = f"its scales for {some(unused)} are not applied: those weights are not FP8."
        found.notes.append(Message(cause, "", side.file.path))


def _claim(found: Evidence, name: str, scale: Tensor) -> None:
    """The weights' own file may hold the same scale: it is applied once."""
    scale_name, claimed = f"{name}_scale", found.layers.get(name)
    inside = claimed.tensors.get("weight_scale") if claimed else found.tensors.get(scale_name)
    if inside:
        ours, theirs = found.numbers(name, inside), found.numbers(name, scale)
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=2**-7, atol=0):
            cause = "it has one scale in the checkpoint and another beside it: they contradict"
            raise found.error(
                name, f"{cause} each other.", "Remove the file of scales if it is stale."
            )
    if not claimed:
        found.tensors[scale_name] = scale
        inputs = Inputs(found.take_input_scale(name.removesuffix("weight") + "input_scale"))
        claim_scaled(found, name, scale_name, inputs)


class SidecarWriter(Writer):
    name = "sidecar"
    for_comfyui = False

    def entry(self, name: str, layer: Weight) -> Entry:
        format = layer.format
        if not isinstance(format, Scaled) or format.dtype not in FP8_VALUES or format.block[1]:
            raise self.cannot_hold(name, f"{format.name}: only FP8 with a scale per layer or row")
        return Entry(name, layer, {"weight": name})

    def side_entries(self, entries: Sequence[Entry]) -> list[Entry]:
        layers = (entry for entry in entries if entry.weight.format.quantized)
        return [Entry(e.name, e.weight, {"weight_scale": f"{e.name}_scale"}) for e in layers]
