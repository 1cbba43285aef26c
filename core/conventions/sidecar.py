"""The sidecar convention of AngelSlim and HunyuanVideo: the scales are in a separate file.

That file holds the scale of a layer L under ``L.weight_scale`` or under ``L``.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..base.dtypes import FLOATS, FP8_VALUES
from ..base.errors import Message, WeightpressError
from ..base.text import some
from ..disk.tensors import Tensor
from ..formats.base import Format
from ..formats.scaled import WHOLE, Scaled
from ..weights.weights import Inputs, Weight
from .claims import TensorClaims
from .scales import claim_scaled
from .writer import Convention, Entry


def read(claims: TensorClaims) -> None:
    side = claims.container.scales
    if side is None:
        return
    unused = []
    for key, scale in side.tensors.items():
        if key.endswith(".input_scale"):
            continue  # It is taken together with its layer's weight scale.
        with claims.attempt():
            name = key.removesuffix(".weight_scale").removesuffix(".weight") + ".weight"
            if name not in claims.stored:
                cause = f"it scales {name}, which the checkpoint lacks."
                remedy = "Use the scales that were saved with these weights."
                raise WeightpressError(cause, remedy, side.file.path, key)
            if claims.stored[name].dtype in FLOATS - FP8_VALUES.keys():
                unused.append(name)
            else:
                input_name = name.removesuffix("weight") + "input_scale"
                if input_name in side.tensors and name not in claims.layers:
                    claims.tensors.setdefault(input_name, side.tensors[input_name])
                _claim(claims, name, scale)
    if unused:
        cause = f"its scales for {some(unused)} are not applied: those weights are not FP8."
        claims.notes.append(Message(cause, "", side.file.path))


def _claim(claims: TensorClaims, name: str, scale: Tensor) -> None:
    """Claim a weight with its sidecar scale. If the checkpoint has one too, the two must agree."""
    scale_name = f"{name}_scale"
    claimed = claims.layers.get(name)
    inner_scale = claimed.tensors.get("weight_scale") if claimed else claims.tensors.get(scale_name)
    if inner_scale:
        in_file, in_sidecar = claims.numbers(name, inner_scale), claims.numbers(name, scale)
        if in_file.shape != in_sidecar.shape or not np.allclose(
            in_file, in_sidecar, rtol=2**-7, atol=0
        ):
            cause = "it has one scale in the checkpoint and another beside it: they contradict"
            raise claims.error(
                name, f"{cause} each other.", "Remove the file of scales if it is stale."
            )
    if not claimed:
        claims.tensors[scale_name] = scale
        inputs = Inputs(claims.take_input_scale(name.removesuffix("weight") + "input_scale"))
        claim_scaled(claims, name, scale_name, inputs)


class Sidecar(Convention):
    name = "sidecar"
    for_comfyui = False
    what_it_holds = "FP8 with a scale per layer or row"

    def holds(self, format: Format) -> bool:
        return (
            isinstance(format, Scaled) and format.dtype in FP8_VALUES and format.block[1] == WHOLE
        )

    def entry(self, name: str, layer: Weight) -> Entry:
        return Entry(name, layer, {"weight": name})

    def side_entries(self, entries: Sequence[Entry]) -> list[Entry]:
        layers = (entry for entry in entries if entry.weight.format.quantized)
        return [Entry(e.name, e.weight, {"weight_scale": f"{e.name}_scale"}) for e in layers]
