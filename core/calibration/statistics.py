"""The immutable result of calibration, and the files that hold it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...kernels.numbers import Array, widen
from ..base.dtypes import NUMPY
from ..base.errors import Message, PathLike, WeightpressError
from ..base.sizes import format_size
from ..base.text import counted
from ..containers.kinds import read_file
from ..containers.safetensors import write_tensors
from ..disk.documents import parse_json
from ..disk.job_files import JobFiles
from ..disk.reader import Reader, absolute
from ..disk.staging import write_file
from ..disk.tensors import BytesTensor, FilledTensor, Tensor
from ..formats.hessian import Hessian
from ..loaders.profile import for_any
from ..loaders.rule import model_rule
from ..weights.weights import Stored
from .mark import is_list_of_text
from .migration import DrawnRows, migrated

VERSION = 2
KEY = "weightpress_calibration"
SIDES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
AGAIN = "Calibrate the model again."
ENOUGH_RUNS = 4


def as_tensor(values: Array) -> Tensor:
    return BytesTensor("F32", values.shape, values.astype("<f4").tobytes())


def as_array(tensor: Tensor) -> Array:
    with closing(Reader()) as reader:
        values = np.frombuffer(tensor.whole(reader), NUMPY[tensor.dtype]).reshape(tensor.shape)
    values = widen(values)
    if not np.isfinite(values).all():
        raise WeightpressError("the statistics hold NaN or infinity.", AGAIN, tensor.path)
    return values


@dataclass(frozen=True, eq=False)
class InputStatistics:
    """What is known of one input, which all layers with that input share.

    ``blocks`` and ``factor`` are the arrays of its ``Hessian``, which was made of ``samples`` rows.
    """

    blocks: Tensor
    factor: Tensor
    samples: int
    damping: float
    rows: Tensor
    """A sample of the input's rows."""
    tokens: int | None = None
    """The number of rows that the layer multiplied in the whole recording, if that is known."""
    held_out: bool = False
    """Whether those rows come from prompts that the Hessian was not made of."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.blocks, self.factor

    @property
    def has_recorded_rows(self) -> bool:
        return not isinstance(self.rows, DrawnRows)

    @property
    def is_of_one_prompt(self) -> bool:
        """Whether the recording is known to have had no second prompt to hold out."""
        return self.has_recorded_rows and not self.held_out

    @property
    def settings(self) -> object:
        return self.samples, self.damping

    def measured(self) -> Hessian:
        """The Hessian as it was measured, with no damping."""
        return Hessian(as_array(self.blocks), as_array(self.factor))

    def hessian(self) -> Hessian:
        """The damped Hessian. Raises an error if its blocks are not positive definite."""
        try:
            measured = self.measured()
            with np.errstate(all="ignore"):
                hessian = measured.damped(self.damping)
            np.linalg.cholesky(hessian.blocks)
        except np.linalg.LinAlgError:
            raise WeightpressError("its statistics are damaged.", AGAIN, self.blocks.path) from None
        return hessian


@dataclass(frozen=True)
class LayerStatistics:
    shape: tuple[int, ...]
    input_amax: float
    weight_amax: float
    input: InputStatistics
    fingerprint: Tensor
    """The start of the weight's first row, used to recognize the model."""
    effect: Tensor | None
    """Each row's effect on the model's output, or None if it was not measured.

    An error e in a row adds its effect times e^T H e / trace(H) to the output's squared relative
    error.
    """
    input_effect: Tensor | None = None
    """Each input column's effect on the model's output, or None if it was not measured.

    An error n in a column of an input x adds its effect times n^2 / |x|^2 to the same figure.
    """


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The statistics of a model's layers, recorded as it ran. Only the field ``runs`` is public."""

    layers: Mapping[str, LayerStatistics]
    runs: int
    notes: tuple[Message, ...] = ()
    file: Path | None = None
    distinct_runs: int | None = None
    """The number of runs that brought a new prompt, if that is known."""
    prompts: tuple[str, ...] = ()
    """The digests of the prompts that were recorded."""
    recording: object = None
    """The snapshots of one recording share this object, until the recorder is reset."""

    @property
    def warnings(self) -> list[Message]:
        """The recorder's notes, and a warning if the prompts were too few or too alike."""
        distinct = self.runs if self.distinct_runs is None else self.distinct_runs
        if distinct >= ENOUGH_RUNS:
            return list(self.notes)
        cause = f"The calibration has only {counted(self.runs, 'run')}."
        if distinct < self.runs:
            cause = (
                f"Only {distinct} of the calibration's {self.runs} runs had a prompt that was "
                "unlike the earlier ones."
            )
        if self.distinct_runs is not None:
            cause += " It is used with caution, so it gains less."
        remedy = f"Record at least {ENOUGH_RUNS} different prompts; a new seed does not count."
        return [*self.notes, Message(cause, remedy)]

    def __repr__(self) -> str:
        size = format_size(sum(tensor.nbytes for tensor in self._contents()[0].values()))
        layers = counted(len(self.layers), "layer")
        runs = counted(self.runs, "run")
        probed = any(layer.effect for layer in self.layers.values())
        return f"{runs}, {layers}, {size} of statistics, {'with' if probed else 'without'} probes"

    def save(self, path: PathLike) -> None:
        """Write everything to a ``.safetensors`` file, or the amax artefact to a ``.json`` one.

        An existing file is replaced.
        """
        final = absolute(path)
        JobFiles([self.file] if self.file else [], [final]).check(overwrite=True)
        if final.suffix.lower() == ".json":
            with write_file(final) as sink:
                sink.write(0, self._artefact())
        else:
            tensors, document = self._contents()
            write_tensors(tensors, final, {KEY: json.dumps(document)})

    def _artefact(self) -> bytes:
        """The amax artefact as JSON.

        A reader quantizes every layer that an artefact lists, so this lists only those that
        ``model_rule`` selects. If the model is so small that the rule selects none, it lists them
        all.
        """
        weights = {
            f"{name}.weight": Stored.plain(name, FilledTensor("F32", layer.shape, bytes(4)))
            for name, layer in self.layers.items()
        }
        reasons = model_rule(for_any(weights))
        layers = {n: layer for n, layer in self.layers.items() if not reasons[f"{n}.weight"]}
        values = {
            f"{name}.{kind}_quantizer": amax
            for name, layer in (layers or self.layers).items()
            for kind, amax in (("weight", layer.weight_amax), ("input", layer.input_amax))
        }
        document = {"metadata": {"producer": "weightpress", "runs": self.runs}}
        return json.dumps(document | {"amax_values": values}, indent=2).encode() + b"\n"

    def _contents(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the JSON description of a ``.safetensors`` calibration file."""
        tensors, layers = {}, {}
        owners: dict[InputStatistics, str] = {}  # A shared input is stored under its first layer.
        for name, layer in self.layers.items():
            owner = owners.setdefault(layer.input, name)
            tensors[f"{owner}.blocks"] = layer.input.blocks
            tensors[f"{owner}.factor"] = layer.input.factor
            tensors[f"{name}.fingerprint"] = layer.fingerprint
            if layer.input.has_recorded_rows:
                tensors[f"{owner}.rows"] = layer.input.rows
            if layer.effect:
                tensors[f"{name}.effect"] = layer.effect
            if layer.input_effect:
                tensors[f"{name}.input_effect"] = layer.input_effect
            layers[name] = {
                "shape": layer.shape,
                "input_amax": layer.input_amax,
                "weight_amax": layer.weight_amax,
                "input": owner,
                "samples": layer.input.samples,
                "tokens": layer.input.tokens,
                "damping": layer.input.damping,
                "held_out": layer.input.held_out,
            }
        return tensors, {
            "version": VERSION,
            "runs": self.runs,
            "distinct_runs": self.distinct_runs,
            "prompts": self.prompts,
            "layers": layers,
        }


def load_calibration(path: PathLike) -> Calibration:
    """Open a file that ``Calibration.save`` wrote. The Hessians are read only when needed."""
    file = absolute(path)
    if file.suffix.lower() == ".json":
        remedy = "Give the .safetensors file beside it, or put this one through {apply_amax}."
        raise WeightpressError("an amax artefact holds too little for this.", remedy, file)
    member = read_file(file)
    if KEY not in member.metadata:
        raise WeightpressError("it holds no calibration.", "Check that it is the right file.", file)
    document = parse_json(member.metadata[KEY], "its description", file)
    if document.get("version") not in (1, VERSION):
        raise WeightpressError(f"its version is not 1 or {VERSION}.", "Update weightpress.", file)
    entries, runs = document.get("layers"), document.get("runs")
    distinct, prompts = document.get("distinct_runs"), document.get("prompts", [])
    if not (
        isinstance(entries, dict)
        and entries
        and type(runs) is int
        and (distinct is None or type(distinct) is int)
        and is_list_of_text(prompts)
    ):
        raise WeightpressError("its description is damaged.", AGAIN, file)
    inputs: dict[str, InputStatistics] = {}
    layers = {}
    for name, entry in entries.items():
        try:
            layers[name] = _layer(name, entry, member.tensors, inputs)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise WeightpressError("its statistics are damaged.", AGAIN, file, name) from None
    return Calibration(layers, runs, file=file, distinct_runs=distinct, prompts=tuple(prompts))


def _layer(
    name: str, entry: Any, tensors: Mapping[str, Tensor], inputs: dict[str, InputStatistics]
) -> LayerStatistics:
    """Read and check one layer's statistics. ``inputs`` caches those that layers share."""
    owner = entry["input"]
    rows, width = entry["shape"]
    blocks, factor = tensors[f"{owner}.blocks"], tensors[f"{owner}.factor"]
    fingerprint, effect = tensors[f"{name}.fingerprint"], tensors.get(f"{name}.effect")
    amaxes = float(entry["input_amax"]), float(entry["weight_amax"])
    sample, input_effect = tensors.get(f"{owner}.rows"), tensors.get(f"{name}.input_effect")
    tokens, damping = entry.get("tokens"), entry.get("damping")
    _, side, _ = blocks.shape
    _, rank = factor.shape
    (length,) = fingerprint.shape
    is_valid = (
        side in SIDES
        and 0 < rank <= SIDES[-1]
        and (blocks.shape, factor.shape) == ((-(-width // side), side, side), (width, rank))
        and length <= width
        and (effect is None or effect.shape == (rows,))
        and (input_effect is None or input_effect.shape == (width,))
        and all(t.dtype == "F32" for t in (blocks, factor, fingerprint, effect, input_effect) if t)
        and all(0 <= amax < math.inf for amax in amaxes)
        and (sample is None or (sample.dtype, sample.shape[1:]) == ("BF16", (width,)))
        and (sample is None or 0 < sample.shape[0] <= SIDES[-1])
        and all(number is None or 0 < number < 1e18 for number in (tokens, damping))
    )
    if not is_valid:
        raise ValueError(name)
    if owner not in inputs:
        samples, held_out = int(entry["samples"]), bool(sample and entry.get("held_out"))
        damping, sample = migrated(blocks, factor, samples, damping, sample)
        inputs[owner] = InputStatistics(blocks, factor, samples, damping, sample, tokens, held_out)
    return LayerStatistics((rows, width), *amaxes, inputs[owner], fingerprint, effect, input_effect)
