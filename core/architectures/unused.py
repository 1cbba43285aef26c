"""The tensors that a trainer left in a checkpoint, and that no loader reads."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from ..weights.weights import Weight

_EMA = re.compile(r"(first_stage_model\.|vae\.)?(model|net)_ema\.")
_TRAINER_STATE = re.compile(
    r"(optimizer|optimizer_states|lr_schedulers?)\.|(global_step|epoch)$"
    r"|(first_stage_model\.|vae\.)?loss\.(discriminator\.|perceptual_loss\.|logvar$)"
)


def unused_tensors(weights: Mapping[str, Weight]) -> list[str]:
    """The names of the EMA copies and of the trainer's state, such as a VAE's discriminator.

    EMA weights count as a copy only if the file has the model itself too.
    """
    state = list(filter(_TRAINER_STATE.match, weights))
    ema = list(filter(_EMA.match, weights))
    if not (state or ema):
        return []
    others = weights.keys() - {*state, *ema}

    def matrices(names: list[str] | set[str]) -> int:
        shapes = (weights[name].shape for name in names)
        return sum(math.prod(shape) for shape in shapes if len(shape) > 1)

    return [*state, *(ema if matrices(ema) <= matrices(others) else ())] if others else []
