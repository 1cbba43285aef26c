"""Writing MiniMax H3 in the pruned form that ComfyUI loads.

The modulation layers see only the curve that the timestep embedder traces, and a few directions
hold all of it. The pruned form replaces the embedder by a table of the curve's coordinates along
those directions, and each modulation layer by its response to them.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...kernels.numbers import Array
from ..architectures.timesteps import MINIMAX_H3, Embedder, timestep_embedder
from ..base.errors import Message, WeightpressError
from ..base.text import counted
from ..calibration.statistics import Calibration
from ..calibration.timesteps import TIMESTEPS, TimestepInput, curve_of, principal_directions
from ..checkpoint import Step, StepContext
from ..disk.documents import parse_json
from ..disk.reader import Extent
from ..disk.tensors import Tensor
from ..formats.plain import Plain
from ..weights.computed import Computed, is_patched, unpatched
from ..weights.encoded import unquantized
from ..weights.plan import Plan
from ..weights.weights import Weight
from ..weights.workers import Worker

TABLE = "adaln_t_table"
RANK = 16
_MODULATION = ".adaln_proj."
_MOST_ERROR = 0.004
"""The pruned curve may differ from the real one by this share, which is one step of BF16."""
_CHUNK_VALUES = 1 << 19
_EMBEDDER_SETTINGS = ("timestep_input_dim", "time_embed_hidden_size", "time_embed_dim")


class PruneModulation(Step[None]):
    def match(self, plan: Plan) -> None:
        pruned(plan)

    def apply(self, plan: Plan, context: StepContext) -> Plan:
        return pruned(plan)


def pruned(plan: Plan) -> Plan:
    """The plan with its modulation pruned. No values are read. A pruned plan stays as it is."""
    if pruned_tensors(plan.weights):
        return plan
    embedder = timestep_embedder(plan.weights)
    if embedder is None or embedder.embedding != MINIMAX_H3:
        cause = "it is not MiniMax H3, the only model that ComfyUI loads with pruned modulation."
        raise WeightpressError(cause, "Leave {prune_modulation} off.", plan.container.path)
    plan.check_scales()
    basis, float32 = _Basis(embedder), Plain("F32")
    dropped = {embedder.prefix + name for name in embedder.tensors}
    weights = {name: weight for name, weight in plan.weights.items() if name not in dropped}
    for name in embedder.driven:
        source, bias = weights[name], name.removesuffix("weight") + "bias"
        shape = source.shape[0], RANK
        weights[name] = _Projected(
            name=source.name, shape=shape, format=float32, basis=basis, source=source
        )
        if bias in weights:  # ComfyUI runs the pruned layers in float32.
            weights[bias] = unquantized(weights[bias], "fp32")
    table = embedder.prefix + TABLE
    weights[table] = _Table(name=table, shape=(TIMESTEPS, RANK), format=float32, basis=basis)
    cause = (
        f"{counted(len(embedder.driven), 'modulation layer')} were pruned to {RANK} columns. A "
        "LoRA that changes them or the timestep embedder no longer fits."
    )
    note = Message(cause, "Bake such a LoRA in first, with {lora}.", is_note=True)
    metadata = _without_embedder_settings(plan.metadata, plan.container.path)
    return replace(plan, weights=weights, metadata=metadata).with_notes([note])


def pruned_tensors(names: Collection[str]) -> list[str]:
    """The table and the modulation of a pruned H3, which must be neither quantized nor cast."""
    if not any(name.endswith(TABLE) for name in names):
        return []
    return [name for name in names if name.endswith(TABLE) or _MODULATION in name]


def without_pruned_layers(calibration: Calibration) -> Calibration:
    """The calibration, for use on H3 whether or not it was pruned when it was recorded."""
    gone = MINIMAX_H3.first, MINIMAX_H3.second, _MODULATION
    kept = {n: one for n, one in calibration.layers.items() if not any(p in n for p in gone)}
    return replace(calibration, layers=kept)


def _without_embedder_settings(metadata: Mapping[str, str], path: Path) -> Mapping[str, str]:
    """ComfyUI lets the metadata's config override the sizes that it reads from the tensors."""
    config = parse_json(metadata.get("config", "{}"), "its config", path)
    settings = config.get("transformer")
    if not isinstance(settings, dict) or settings.keys().isdisjoint(_EMBEDDER_SETTINGS):
        return metadata
    kept = {key: value for key, value in settings.items() if key not in _EMBEDDER_SETTINGS}
    return {**metadata, "config": json.dumps(config | {"transformer": kept})}


class _Fit(NamedTuple):
    directions: Array
    """As [RANK, width]."""
    coordinates: Array
    """As [TIMESTEPS, RANK]."""


class _Basis:
    """The curve's directions. They are computed when they are first needed."""

    def __init__(self, embedder: Embedder) -> None:
        self.input = TimestepInput(embedder)
        self.first_layer = embedder.tensors[f"{embedder.embedding.first}.weight"]
        self._embedder = embedder
        self._lock = threading.Lock()
        self._fit: _Fit | None = None

    def fit(self) -> _Fit:
        with self._lock:
            self._fit = self._fit or self._fitted()
            return self._fit

    def _fitted(self) -> _Fit:
        shares = np.linspace(0, 1, TIMESTEPS)
        curve = curve_of(self._embedder, shares)
        _, found = principal_directions(curve, RANK)
        directions = np.zeros((RANK, curve.shape[1]), np.float32)
        # The weakest directions are mostly noise, so they must be made orthogonal again.
        directions[: len(found)] = np.linalg.qr(found.T)[0].T
        coordinates = curve @ directions.T
        # ComfyUI interpolates the table, so it is least exact halfway between two rows.
        between = curve_of(self._embedder, (shares[:-1] + shares[1:]) / 2)
        errors = (coordinates[:-1] + coordinates[1:]) / 2 @ directions - between
        error, size = (float(np.linalg.norm(rows, axis=1).max()) for rows in (errors, between))
        if error > _MOST_ERROR * size:
            cause = (
                f"{RANK} directions do not hold this embedder's output, so pruning would give the "
                f"modulation an error of {error / size:.1%}."
            )
            layer = self.first_layer
            raise WeightpressError(cause, "Leave {prune_modulation} off.", layer.path, layer.name)
        return _Fit(directions, coordinates)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Table(Computed):
    basis: _Basis

    @property
    def patched(self) -> bool:
        return False

    @property
    def path(self) -> Path | None:
        return self.basis.first_layer.path

    @property
    def source_tensors(self) -> Sequence[Tensor]:
        return self.basis.input.tensors

    @property
    def fingerprint(self) -> object:
        return "pruned", RANK, self.basis.input.settings

    def float32(self, rows: range, worker: Worker) -> Array:
        return self.basis.fit().coordinates[rows.start : rows.stop].copy()

    def unpatched(self, rows: range, worker: Worker) -> Array:
        return self.float32(rows, worker)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Projected(Computed):
    """A modulation layer's response to each direction of the curve."""

    basis: _Basis
    source: Weight

    @property
    def patched(self) -> bool:
        return is_patched(self.source)

    @property
    def path(self) -> Path | None:
        return self.source.path

    @property
    def extents(self) -> list[Extent]:
        return self.source.extents

    @property
    def source_tensors(self) -> Sequence[Tensor]:
        return [*self.source.source_tensors, *self.basis.input.tensors]

    @property
    def fingerprint(self) -> object:
        return "pruned", RANK, self.basis.input.settings, self.source.fingerprint

    @property
    def row_multiple(self) -> int:
        return self.source.row_multiple

    def float32(self, rows: range, worker: Worker) -> Array:
        return self._projected(rows, worker, with_loras=True)

    def unpatched(self, rows: range, worker: Worker) -> Array:
        return self._projected(rows, worker, with_loras=False)

    def _projected(self, rows: range, worker: Worker, with_loras: bool) -> Array:
        directions, out = self.basis.fit().directions, worker.empty((len(rows), RANK), "f4")
        step = len(self.source.chunks(_CHUNK_VALUES)[0])
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            with worker.borrowing(), np.errstate(all="ignore"):
                source = self.source
                wide = (
                    source.float32(some, worker) if with_loras else unpatched(source, some, worker)
                )
                out[start : start + step] = wide @ directions.T
        return out
