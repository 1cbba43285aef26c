"""What a LoRA does to one tensor, and fitting that to the model's weight."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from ..base.dtypes import Shape
from ..weights.weights import Weight
from .matrices import Matrix
from .of_weight import Decomposed, MixedInputs, Norm, Rotation, Sum


class MisfitError(Exception):
    """A change does not fit its place in the model. The text says what the change is."""


@dataclass(frozen=True, kw_only=True)
class Change:
    module: str
    """The layer's name as the LoRA spells it."""
    key: str
    """The name of one of its tensors, for messages."""
    path: Path | None
    bias: bool = False
    matrix: Matrix | None = None
    """The matrix to add. It leaves out the terms that depend on the weight, such as DoRA's."""
    factor: float = 1.0
    replaces: bool = False
    """Whether ``matrix`` takes the weight's place, at any strength."""
    input_mixers: tuple[Matrix, Matrix] | None = None
    """GLoRA's two matrices, by which the weight is multiplied."""
    rotation: Weight | None = None
    """The blocks of OFT or BOFT."""
    rotation_limit: float = 0.0
    rescale: Matrix | None = None
    """A factor for each rotated channel."""
    magnitudes: Matrix | None = None
    """DoRA's magnitude of each channel."""
    norm: Norm | None = None
    """The norm that DoRA divides by. None chooses as ComfyUI does, by the magnitudes' shape."""
    widened: Shape | None = None
    """The shape to which the weight's inputs are first padded with zeros."""

    def on(self, weight: Matrix, inputs: int, strength: float) -> tuple[Matrix, float]:
        """The matrix to add to a weight with this many input channels, and its factor."""
        if self.rotation:
            return self._rotated(weight, self.rotation, strength), strength
        assert self.matrix
        shape, change = weight.shape, self.matrix
        if change.shape != shape:
            raise MisfitError(f"it makes a change of {list(change.shape)}")
        if self.replaces:
            return Sum(shape, self.path, change, weight, -1), 1.0
        if self.input_mixers:
            left, right = self.input_mixers
            if not left.shape[0] == right.shape[1] in (inputs, shape[1]):
                raise MisfitError(f"it mixes {left.shape[0]} inputs")
            mixed = MixedInputs(shape, self.path, weight, left, right)
            change = Sum(shape, self.path, change, mixed, 1)
        if self.magnitudes is None:
            return change, strength * self.factor
        norm = self.norm or ("old rows" if self.magnitudes.shape[0] == shape[0] else "new columns")
        count = math.prod(self.magnitudes.shape)
        if count != (inputs if norm == "new columns" else shape[0]):
            raise MisfitError(f"it has {count} magnitudes")
        dora = Decomposed(shape, self.path, weight, change, self.factor, self.magnitudes, norm)
        return dora, strength

    def _rotated(self, weight: Matrix, blocks: Weight, strength: float) -> Matrix:
        *stages, count, side, _ = blocks.shape
        fits_stages = not stages or (side % 2 == 0 and count % 2 ** min(stages[0] - 1, 32) == 0)
        if count * side != weight.shape[0] or not fits_stages:
            raise MisfitError(f"it rotates blocks of {list(blocks.shape)}")
        rescale = self.rescale if stages else None
        if rescale and rescale.shape != (weight.shape[0], 1):
            raise MisfitError(f"it rescales by {list(rescale.shape)}")
        limit = self.rotation_limit
        return Rotation(weight.shape, self.path, weight, blocks, limit, rescale, strength)
