"""Reading a LoRA's header: which tensors make up each change, and how they are combined."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ..base.dtypes import FLOATS, NUMPY, to_float32
from ..base.errors import WeightpressError
from ..base.text import counted, some
from ..containers.base import Container
from ..disk.reader import Reader
from ..disk.tensors import Tensor
from ..model.weights import Stored
from .matrices import Dense, Hadamard, Kernel, Kronecker, Matrix, Product

_SPELLINGS = {
    "up": r"\.lora_(?:up|B)(?:\.default)?(?:\.weight)?|[._]lora(?:_linear_layer)?\.up\.weight",
    "down": r"\.lora_(?:down|A)(?:\.default)?(?:\.weight)?"
    r"|[._]lora(?:_linear_layer)?\.down\.weight",
    "mid": r"\.lora_mid\.weight",
    "alpha": r"\.alpha",
    "diff": r"\.(?:diff|w_norm)",
    "diff_b": r"\.(?:diff_b|b_norm)",
    **{f"hada_w{n}_{side}": rf"\.hada_w{n}_{side}" for n in "12" for side in "ab"},
    **{f"lokr_w{n}{side}": rf"\.lokr_w{n}{side}" for n in "12" for side in ("", "_a", "_b")},
}
_KEY = re.compile(
    "(?P<module>.+?)(?:" + "|".join(f"(?P<{r}>{s})" for r, s in _SPELLINGS.items()) + ")", re.DOTALL
)
_REFUSED = {
    "DoRA": re.compile(r"\.(dora_scale|lora_magnitude_vector)"),
    "OFT or BOFT": re.compile(r"\.(b?oft_\w+|rescale)"),
    "GLoRA": re.compile(r"\.[ab][12]\.weight$"),
    "a LoHa or LoKr with a Tucker core": re.compile(r"\.(hada_t[12]|lokr_t2)$"),
    "a patch that replaces or widens tensors": re.compile(r"\.(set|reshape)_weight$"),
}
_DAMAGED = "Download the LoRA again."


class Change(NamedTuple):
    """What a LoRA adds to one weight or bias: ``factor`` times ``matrix``."""

    module: str
    """The layer's name as the LoRA spells it."""
    bias: bool
    matrix: Matrix
    factor: float
    key: str
    """The name of one of its tensors, for error messages."""


def is_lora(names: Collection[str]) -> bool:
    """Whether these are the tensors of a LoRA. A model that contains adapters does not count."""
    lora_tensors = others = 0
    for name in names:
        if _KEY.fullmatch(name):
            lora_tensors += 1
        elif not _refused(name):
            others += 1
            if name.endswith(".weight"):
                return False
    return lora_tensors > others and not all(name.endswith(".alpha") for name in names)


def read_changes(lora: Container) -> list[Change]:
    tensors = {name: t for member in lora.members for name, t in member.tensors.items()}
    _check_kinds(tensors, lora)
    groups: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name in sorted(tensors):
        match = _KEY.fullmatch(name)
        assert match and match.lastgroup
        group, tensor = groups[match["module"]], tensors[name]
        if match.lastgroup in group:
            cause = f"it repeats {group[match.lastgroup].name} in another spelling."
            raise WeightpressError(cause, _DAMAGED, lora.path, name)
        if match.lastgroup != "alpha" and (tensor.dtype not in FLOATS or 0 in tensor.shape):
            cause = f"it is {tensor.dtype} {list(tensor.shape)}, which is no part of a LoRA."
            raise WeightpressError(cause, _DAMAGED, lora.path, name)
        group[match.lastgroup] = Stored.plain(name, tensor)
    with closing(Reader()) as reader:
        return [c for name, group in groups.items() for c in _Module(name, group, reader).changes()]


def _refused(name: str) -> str | None:
    """The kind of adapter that this tensor belongs to, if it is one that cannot be merged."""
    return next((kind for kind, pattern in _REFUSED.items() if pattern.search(name)), None)


def _check_kinds(names: Collection[str], lora: Container) -> None:
    unknown = [name for name in names if not _KEY.fullmatch(name)]
    remedy = "If ComfyUI loads it, bake it there with Load LoRA and WeightpressFromModel."
    for name in unknown:
        if kind := _refused(name):
            raise WeightpressError(f"{kind} cannot be merged here.", remedy, lora.path, name)
    if len(unknown) == len(names):
        cause = f"it is not a LoRA: it holds {some(names) or 'no tensors'}."
        raise WeightpressError(cause, "Check the path, and which file is the model.", lora.path)
    if unknown:
        cause = f"it has {counted(len(unknown), 'tensor')} of no known kind: {some(unknown)}."
        raise WeightpressError(cause, remedy, lora.path)


class _Module:
    """A LoRA's tensors for one layer, by role. Each must be used exactly once."""

    def __init__(self, name: str, tensors: dict[str, Stored], reader: Reader) -> None:
        self._name = name
        self._unused = dict(tensors)
        alpha = self._unused.pop("alpha", None)
        self._example = next(iter((self._unused or tensors).values()))
        if not self._unused:
            raise self._error("it is an alpha with no matrices to scale.")
        self._alpha = self._number(alpha.tensors["weight"], reader) if alpha else None

    def changes(self) -> Iterator[Change]:
        for start, read in (("up", self._lora), ("hada", self._loha), ("lokr", self._lokr)):
            if any(role.startswith(start) for role in self._unused):
                matrix, rank = read()
                factor = self._alpha / rank if rank and self._alpha is not None else 1.0
                yield Change(self._name, False, matrix, factor, self._example.name)
        for role in ("diff", "diff_b"):
            if role in self._unused:
                key = self._unused[role].name
                yield Change(self._name, role == "diff_b", self._take(role), 1.0, key)
        if self._unused:
            # Only "down" or "mid" can be left, so this raises the error that "up" is missing.
            self._take("up")

    def _lora(self) -> tuple[Matrix, int]:
        down = self._take("down")
        if "mid" in self._unused:
            middle = self._take("mid")
            if middle.shape[1] % down.shape[0]:
                raise self._error("its middle and down matrices have different ranks.")
            width = down.shape[1] * middle.shape[1] // down.shape[0]
            down = Kernel((middle.shape[0], width), down.path, middle, down)
        return self._product(self._take("up"), down), down.shape[0]

    def _loha(self) -> tuple[Matrix, int]:
        first, second = self._pair("hada_w1"), self._pair("hada_w2")
        if first.shape != second.shape:
            raise self._error("its two halves have different shapes.")
        return Hadamard(first.shape, first.path, first, second), first.down.shape[0]

    def _lokr(self) -> tuple[Matrix, int]:
        """Return the matrix and its rank.

        If neither factor is a low-rank product, the rank is 0 and alpha is ignored.
        """
        outer, inner = (
            self._take(role) if role in self._unused else self._pair(role)
            for role in ("lokr_w1", "lokr_w2")
        )
        rank = next((m.down.shape[0] for m in (inner, outer) if isinstance(m, Product)), 0)
        shape = outer.shape[0] * inner.shape[0], outer.shape[1] * inner.shape[1]
        return Kronecker(shape, outer.path, outer, inner), rank

    def _pair(self, stem: str) -> Product:
        return self._product(self._take(f"{stem}_a"), self._take(f"{stem}_b"))

    def _product(self, up: Matrix, down: Matrix) -> Product:
        if up.shape[1] != down.shape[0]:
            raise self._error(f"its matrices, {list(up.shape)} and {list(down.shape)}, do not fit.")
        return Product((up.shape[0], down.shape[1]), up.path, up, down)

    def _take(self, role: str) -> Matrix:
        if role not in self._unused:
            raise self._error(f"the '{role}' matrix that goes with it is missing.")
        return Dense.of(self._unused.pop(role))

    def _number(self, tensor: Tensor, reader: Reader) -> float:
        value = math.nan
        if math.prod(tensor.shape) == 1 and (tensor.dtype in FLOATS or tensor.dtype[0] in "IU"):
            data = np.frombuffer(tensor.whole(reader), NUMPY[tensor.dtype])
            value = float((to_float32(data, tensor.dtype) if tensor.dtype in FLOATS else data)[0])
        if not math.isfinite(value):
            raise self._error("its alpha is not one finite number.")
        return value

    def _error(self, cause: str) -> WeightpressError:
        return WeightpressError(cause, _DAMAGED, self._example.path, self._example.name)
