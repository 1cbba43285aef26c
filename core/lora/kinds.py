"""The kinds of LoRA: how the tensors for one layer are combined into a change.

An ``alpha`` tensor scales a change by alpha / rank. The result is ComfyUI's, even where the
trainer's differs: DoRA divides each row by its norm before the change, and OFT's strength acts
twice.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...kernels.numbers import Array
from ..base.dtypes import FLOATS, NUMPY, to_float32
from ..base.errors import WeightpressError
from ..disk.reader import Reader
from ..weights.weights import Stored
from .changes import Change
from .matrices import Dense, Hadamard, Kernel, Kronecker, Matrix, Product, Transposed

DAMAGED = "Download the LoRA again."


class ModuleTensors:
    """A LoRA's tensors for one layer, by role. Each must be used exactly once."""

    def __init__(self, name: str, tensors: dict[str, Stored], reader: Reader) -> None:
        self._unused, self._reader = dict(tensors), reader
        example = next((t for role, t in tensors.items() if role != "alpha"), None)
        self._example = example or tensors["alpha"]
        if example is None:
            raise self._error("it is an alpha with no matrices to scale.")
        self._blank = Change(module=name, key=example.name, path=example.path)
        self._alpha = float(self._numbers("alpha", 1)[0]) if "alpha" in tensors else None

    def changes(self) -> Iterator[Change]:
        kinds = {"up": self._lora, "hada": self._loha, "lokr": self._lokr, "glora": self._glora}
        for start, read in kinds.items():
            if any(role.startswith(start) for role in self._unused):
                change, rank = read()
                factor = self._alpha / rank if rank and self._alpha is not None else 1.0
                yield self._with_magnitudes(replace(change, factor=factor))
        if "oft" in self._unused:
            yield self._oft()
        for role in ("diff", "diff_b", "set"):
            if role in self._unused:
                change = replace(self._blank, key=self._unused[role].name, bias=role == "diff_b")
                yield replace(change, matrix=self._take(role), replaces=role == "set")
        for role, tensor in self._unused.items():
            if role in ("down", "mid"):
                self._take("up")  # This raises the error that it is missing.
            cause = "no change of its layer uses it."
            raise WeightpressError(cause, DAMAGED, tensor.path, tensor.name)

    def _with_magnitudes(self, change: Change) -> Change:
        if "dora" in self._unused:
            return replace(change, magnitudes=self._take("dora"))
        if "peft_dora" in self._unused:
            return replace(change, magnitudes=self._take("peft_dora"), norm="new rows")
        return change

    def _lora(self) -> tuple[Change, int]:
        down = self._take("down")
        if "mid" in self._unused:
            down = self._kernel(self._take("mid"), down)
        change = replace(self._blank, matrix=self._product(self._take("up"), down))
        if "reshape" in self._unused:
            sides = self._numbers("reshape", math.prod(self._unused["reshape"].shape))
            change = replace(change, widened=tuple(map(int, sides)))
        return change, down.shape[0]

    def _loha(self) -> tuple[Change, int]:
        first, second = self._pair("hada_w1", "hada_t1"), self._pair("hada_w2", "hada_t2")
        if first.shape != second.shape:
            raise self._error("its two halves have different shapes.")
        matrix = Hadamard(first.shape, first.path, first, second)
        return replace(self._blank, matrix=matrix), first.down.shape[0]

    def _lokr(self) -> tuple[Change, int]:
        """If neither factor is a low-rank product, the rank is 0 and alpha is ignored."""
        outer, inner = (
            self._take(role) if role in self._unused else self._pair(role, core)
            for role, core in (("lokr_w1", None), ("lokr_w2", "lokr_t2"))
        )
        rank = next((m.down.shape[0] for m in (inner, outer) if isinstance(m, Product)), 0)
        shape = outer.shape[0] * inner.shape[0], outer.shape[1] * inner.shape[1]
        return replace(self._blank, matrix=Kronecker(shape, outer.path, outer, inner)), rank

    def _glora(self) -> tuple[Change, int]:
        """Early releases of LyCORIS stored each pair of matrices in the opposite order."""
        a1, a2, b1, b2 = (self._take(f"glora_{name}") for name in ("a1", "a2", "b1", "b2"))
        if a1.shape[0] == b1.shape[0] == a2.shape[1] == b2.shape[1] and a1.shape[0] <= a2.shape[0]:
            a1, a2, b1, b2 = a2, a1, b2, b1
        rank = self._product(a1, a2).down.shape[0]
        return replace(self._blank, matrix=self._product(b1, b2), input_mixers=(a1, a2)), rank

    def _oft(self) -> Change:
        """In BOFT, ``rescale`` is a magnitude for each channel. ComfyUI ignores it in OFT."""
        blocks = self._unused.pop("oft")
        if len(blocks.shape) not in (3, 4) or blocks.shape[-1] != blocks.shape[-2]:
            raise self._error(f"its blocks are {list(blocks.shape)}, which are not square.")
        change = replace(self._blank, rotation=blocks, rotation_limit=self._alpha or 0.0)
        if "rescale" in self._unused:
            change = replace(change, rescale=self._take("rescale"))
        return change

    def _pair(self, stem: str, core: str | None) -> Product:
        """Two low-rank factors, with a Tucker core between them if the file has that role."""
        up, down = self._take(f"{stem}_a"), self._take(f"{stem}_b")
        if core and core in self._unused:
            up, down = Transposed.of(up), self._kernel(self._take(core), down)
        return self._product(up, down)

    def _kernel(self, middle: Matrix, down: Matrix) -> Kernel:
        if middle.shape[1] % down.shape[0]:
            raise self._error("its middle and down matrices have different ranks.")
        width = down.shape[1] * middle.shape[1] // down.shape[0]
        return Kernel((middle.shape[0], width), down.path, middle, down)

    def _product(self, up: Matrix, down: Matrix) -> Product:
        if up.shape[1] != down.shape[0]:
            raise self._error(f"its matrices, {list(up.shape)} and {list(down.shape)}, do not fit.")
        return Product((up.shape[0], down.shape[1]), up.path, up, down)

    def _take(self, role: str) -> Matrix:
        if role not in self._unused:
            raise self._error(f"the '{role}' matrix that goes with it is missing.")
        return Dense.of(self._unused.pop(role))

    def _numbers(self, role: str, count: int) -> Array:
        tensor = self._unused.pop(role).tensors["weight"]
        is_number = tensor.dtype in FLOATS or tensor.dtype[0] in "IU"
        if is_number and math.prod(tensor.shape) == count <= 8:
            data = np.frombuffer(tensor.whole(self._reader), NUMPY[tensor.dtype])
            values = to_float32(data, tensor.dtype) if tensor.dtype in FLOATS else data
            if np.isfinite(values).all():
                return values
        raise self._error(f"its {role} is not {'one finite number' if count == 1 else 'a shape'}.")

    def _error(self, cause: str) -> WeightpressError:
        return WeightpressError(cause, DAMAGED, self._example.path, self._example.name)
