"""Asking a real ComfyUI what it makes of a header. ``core/probe`` does the asking."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, TypeVar

from ..architectures.layers import in_block, other_part
from ..base.dtypes import Shape
from ..base.errors import WeightpressError
from ..disk.reader import Reader
from ..disk.tensors import Tensor
from ..probe.messages import Abilities, Header, Outcome
from ..weights.weights import Weight
from .verdict import Identity, Survey

T = TypeVar("T")
_DECLARATION = ".comfy_quant"
_REHEARSED_LAYER = "single_blocks.0.linear1.weight"
_TINY_FLUX: dict[str, Shape] = {
    "img_in.weight": (128, 64),
    "txt_in.weight": (128, 768),
    "vector_in.in_layer.weight": (128, 768),
    "double_blocks.0.img_attn.norm.key_norm.scale": (128,),
    _REHEARSED_LAYER: (896, 128),
}


class Probe(Protocol):
    """``probe.asking.Probe``, in this process or in another."""

    def abilities(self) -> Abilities: ...

    def identify(self, header: Header, folder: str | None) -> Outcome | None: ...

    def load(self, header: Header, route: str) -> Outcome: ...


class CheckFailed(Exception):
    """The check itself went wrong, which says nothing about the file."""


@dataclass
class Host:
    """One ComfyUI. It is asked about each model only once."""

    start: Callable[[], Probe]
    """Gives a running probe. It is called again after a failure, which may have ended the probe."""
    only_if_unknown: bool = False
    """Whether to ask it only about what the table has no answer for."""
    _models: dict[object, HostModel | CheckFailed | None] = field(default_factory=dict)
    _abilities: Abilities | CheckFailed | None = None
    _probe: Probe | None = None

    @property
    def abilities(self) -> Abilities:
        """If this check fails, the host is not asked about any model."""
        if self._abilities is None:
            try:
                self._abilities = self._checked_abilities()
            except CheckFailed as failure:
                self._abilities = failure
        if isinstance(self._abilities, CheckFailed):
            raise self._abilities
        return self._abilities

    def _checked_abilities(self) -> Abilities:
        abilities = self._ask(lambda probe: probe.abilities())
        # If ComfyUI's internals changed so that we saw no scales, we would refuse every model.
        tensors = {name: ("BF16", shape) for name, shape in _TINY_FLUX.items()}
        header = Header(tensors=tensors, declarations={}, metadata={})
        outcome = self.load(_with_fp8(header, [_REHEARSED_LAYER]), "UNETLoader")
        is_seen = _REHEARSED_LAYER in outcome["scaled"]
        if not is_seen or f"{_REHEARSED_LAYER}_scale" in outcome["unused"]:
            raise CheckFailed(outcome["error"] or "it saw no scale in a test model")
        return abilities

    def model(
        self, weights: Mapping[str, Weight], metadata: Mapping[str, str], folder: str | None
    ) -> HostModel | None:
        """What the host takes these weights for, or None if none of its loaders knows them."""
        release = self.abilities["release"]
        key = tuple((name, weight.shape) for name, weight in weights.items()), str(metadata)
        if key not in self._models:
            header = _unquantized_header(weights, metadata)
            try:
                outcome = self._ask(lambda probe: probe.identify(header, folder))
                self._models[key] = outcome and HostModel(self, header, _checked(outcome), release)
            except CheckFailed as failure:
                self._models[key] = failure
        if isinstance(model := self._models[key], CheckFailed):
            raise model
        return model

    def load(self, header: Header, route: str) -> Outcome:
        return _checked(self._ask(lambda probe: probe.load(header, route)))

    def _ask(self, question: Callable[[Probe], T]) -> T:
        try:
            self._probe = self._probe or self.start()
            return question(self._probe)
        except WeightpressError:
            raise
        except Exception as error:
            self._probe = None
            raise CheckFailed(str(error) or type(error).__name__) from error


def _checked(outcome: Outcome) -> Outcome:
    if outcome["probe_failed"]:
        raise CheckFailed(outcome["error"])
    return outcome


@dataclass(frozen=True, eq=False)
class HostCheck:
    """The question of what a host makes of one model. It is asked when it is first needed."""

    host: Host
    weights: Mapping[str, Weight] = field(repr=False)
    metadata: Mapping[str, str]
    folder: str | None

    @cached_property
    def model(self) -> HostModel | None:
        return self.host.model(self.weights, self.metadata, self.folder)


@dataclass
class HostModel:
    """A model that one of the host's loaders recognises."""

    host: Host
    header: Header
    """The model's header if it were not quantized."""
    outcome: Outcome
    """What the loader made of that header."""
    release: str
    _failure: CheckFailed | None = None

    @property
    def identity(self) -> Identity:
        node, _, clip_type = self.outcome["route"].partition(":")
        return Identity(node, self.outcome["model"], "host", self.release, clip_type or None)

    @cached_property
    def survey(self) -> Survey:
        """Declare every layer as FP8, and see which of them the loader then holds quantized."""
        roles, unused = self.outcome["roles"], set(self.outcome["unused"])
        outcome = self.load(_with_fp8(self.header, roles))
        if outcome["error"]:  # One small part that takes no scale may have stopped the loader.
            in_blocks = [name for name in roles if in_block(name) and not other_part(name)]
            outcome = self.load(_with_fp8(self.header, in_blocks))
        scaled = outcome["scaled"]
        return Survey(
            self.identity,
            {name: role for name, role in roles.items() if name in scaled},
            unscaled=self.header["tensors"].keys() - scaled.keys() - unused,
            unused=unused,
            widths_read=set(self.outcome["widths_read"]),
        )

    def load(self, header: Header) -> Outcome:
        """After one failure, the host is not asked about this model again."""
        if self._failure is None:
            try:
                return self.host.load(header, self.outcome["route"])
            except CheckFailed as failure:
                self._failure = failure
        raise self._failure

    def share_of(self, names: Iterable[str]) -> float:
        """The share of the model's values that these tensors hold."""
        sizes = {name: math.prod(shape) for name, (_, shape) in self.header["tensors"].items()}
        return sum(sizes[name] for name in names) / max(sum(sizes.values()), 1)


def header_of(
    described: Iterable[tuple[str, str, Shape]],
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
) -> Header:
    """The header of a file, given each tensor's name, dtype and shape.

    The declarations are read from among ``tensors``.
    """
    with closing(Reader()) as reader:
        declarations = {
            name: tensor.whole(reader).decode(errors="replace")
            for name, tensor in tensors.items()
            if name.endswith(_DECLARATION)
        }
    shapes = {name: (dtype, shape) for name, dtype, shape in described}
    return Header(tensors=shapes, declarations=declarations, metadata=dict(metadata))


def _unquantized_header(weights: Mapping[str, Weight], metadata: Mapping[str, str]) -> Header:
    tensors = {
        name: ("BF16" if weight.floating else weight.layout["weight"].dtype, weight.shape)
        for name, weight in weights.items()
    }
    kept = {key: value for key, value in metadata.items() if key != "_quantization_metadata"}
    return Header(tensors=tensors, declarations={}, metadata=kept)


def _with_fp8(header: Header, layers: Iterable[str]) -> Header:
    tensors, declarations = dict(header["tensors"]), {}
    for name in layers:
        tensors[name] = "F8_E4M3", tensors[name][1]
        tensors[f"{name}_scale"] = "F32", ()
        declarations[name.removesuffix(".weight") + _DECLARATION] = json.dumps(
            {"format": "float8_e4m3fn"}
        )
    return Header(tensors=tensors, declarations=declarations, metadata=header["metadata"])
