"""Measuring the output error of checkpoints in any torch module."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree

from ..architectures.prefixes import align
from ..base.errors import PathLike, WeightpressError
from ..base.options import keywords_from
from ..base.text import some
from ..calibration.prompts import Call
from ..checkpoint import Checkpoint
from ..hardware.gpu_names import as_gpu
from ..hardware.gpus import Gpu
from ..job import prepare
from ..loaders.comfyui import ComfyUI
from ..loaders.options import HostOptions
from ..opening import load
from ..saving.options import SaveOptions
from ..torch_api.in_memory import run_in_memory
from ..weights.encoded import unquantized
from ..weights.workers import Progress
from .candidates import Candidate, other_model, rounded_inputs
from .module_names import Place
from .replay import Outcome, finish, measure_candidates, predict
from .result import Measurement

_DECODED = {torch.bfloat16: "bf16", torch.float16: "fp16"}


@keywords_from(HostOptions)
def measure(
    module: Module,
    calls: Iterable[Any],
    checkpoints: Checkpoint | PathLike | Iterable[Checkpoint | PathLike],
    *,
    gpu: Gpu | str | None = None,
    round_inputs: bool = True,
    progress: Progress | None = None,
    runs: Iterable[Callable[[], Tensor]] = (),
    **keywords: Any,
) -> Measurement:
    """Run ``module`` with the weights of each checkpoint, and compare its output with its own.

    Each of ``calls`` is a tensor, a tuple of arguments or a dict of keyword arguments. Calls with
    a prompt that a checkpoint was calibrated on do not count. A checkpoint is a file or a plan.

    Each of ``runs`` is a function that uses the module, as a sampler does, and returns the finished
    result. It must fix its own seed. With runs, the candidates are ranked by those results.

    Each layer's input is rounded as the native matmul of ``gpu`` rounds it. With no ``gpu``, every
    format is taken to run natively. ``round_inputs=False`` measures the weights alone.

    Plans are made as ``save`` makes them, for the ComfyUI that the other keywords name.
    One checkpoint at a time is decoded beside the module, which is left as it was.
    """
    if isinstance(calls, Tensor | Mapping):
        calls = [calls]
    if isinstance(checkpoints, str) or not isinstance(checkpoints, Iterable):
        checkpoints = [checkpoints]
    prepared = [_as_call(call) for call in calls]
    opened = [one if isinstance(one, Checkpoint) else load(one) for one in checkpoints]
    if not prepared or not opened:
        raise WeightpressError("There is nothing to measure.", "Give a call and a checkpoint.")
    if any(map(_depends_on_training, module.modules())):
        cause = "The module is in training mode, so it would not give the same output twice."
        raise WeightpressError(cause, "Call its eval().")
    card = as_gpu(gpu)
    with HostOptions(**keywords).opened() as comfyui:
        candidates = [Candidate.of(one, module, comfyui, progress) for one in opened]
    for candidate in candidates:
        if candidate.unmatched:
            raise other_model(f"{candidate.name} lacks {some(candidate.unmatched)}")

    whole_runs = [_Run(module, one) for one in runs]

    def replay(weights: Mapping[str, Tensor]) -> Outcome:
        run = partial(torch.func.functional_call, module, dict(weights), tie_weights=False)
        made = (partial(run, *pytree.tree_map(_copy, call)) for call in prepared)
        predictions = predict(module, made)
        finished = [finish(module, partial(one.with_weights, weights)) for one in whole_runs]
        return Outcome(predictions, finished)

    def run_candidate(candidate: Candidate) -> Outcome:
        with rounded_inputs(module, candidate.roundings(card) if round_inputs else {}):
            return replay(_decoded(candidate, module, progress))

    run_on = f"as {card.name} rounds the inputs" if card else "as native matmuls round the inputs"
    run_on = run_on if round_inputs else "with exact inputs"
    return measure_candidates(replay({}), candidates, run_candidate, run_on)


class _Run(Module):
    """A run as the parent of its module, so that torch can swap the weights for all of it."""

    def __init__(self, module: Module, function: Callable[[], Tensor]) -> None:
        super().__init__()
        self.module, self._function = module, function

    def forward(self) -> Tensor:
        return self._function()

    def with_weights(self, weights: Mapping[str, Tensor]) -> Any:
        named = {f"module.{key}": tensor for key, tensor in weights.items()}
        return torch.func.functional_call(self, named, (), tie_weights=False)


def _depends_on_training(part: Module) -> bool:
    is_dropout = isinstance(part, torch.nn.Dropout) and part.p > 0
    return part.training and (is_dropout or getattr(part, "track_running_stats", False))


def _copy(argument: object) -> object:
    """Each call gets its own arguments, since a module may change them, as it does a cache."""
    return argument.clone() if isinstance(argument, Tensor) else copy.deepcopy(argument)


def _as_call(call: Any) -> Call:
    if isinstance(call, Mapping):
        return (), dict(call)
    return (tuple(call) if isinstance(call, tuple | list) else (call,)), {}


def _decoded(candidate: Candidate, module: Module, progress: Progress | None) -> dict[str, Tensor]:
    """The candidate's tensors, under the module's names and in its dtypes and devices."""
    state = module.state_dict()
    places = candidate.places or {
        key: Place(name) for key, name in align(state, candidate.written).items()
    }
    path = candidate.plan.container.path
    weights = {}
    for key, (name, rows, _) in places.items():
        weight = candidate.written[name]
        shape = (sum(map(len, rows)), *weight.shape[1:]) if rows else weight.shape
        # ComfyUI keeps a few of diffusers' matrices as vectors.
        is_flattened = bool(candidate.places) and shape == (state[key].numel(),)
        if shape != state[key].shape and not is_flattened:
            cause = f"it is {list(weight.shape)}, but {list(state[key].shape)} in the module."
            raise WeightpressError(cause, "Measure only forms of that module.", path, name)
        dtype = _DECODED.get(state[key].dtype, "fp32") if weight.format.quantized else None
        weights[name] = unquantized(weight, dtype)
    plan = replace(candidate.plan, weights=weights, target="any", goal=None)
    job = prepare(Checkpoint(plan), SaveOptions(progress=progress), ComfyUI())
    tensors = run_in_memory(job).tensors
    decoded = {
        key: _taken(tensors[name], rows).reshape(state[key].shape).to(state[key])
        for key, (name, rows, _) in places.items()
    }
    # A file holds tied weights only once, and they share their memory in the module.
    tied = {state[key].data_ptr(): tensor for key, tensor in decoded.items()}
    twins = {key: tied[own.data_ptr()] for key, own in state.items() if own.data_ptr() in tied}
    return {key: twin for key, twin in twins.items() if twin.shape == state[key].shape} | decoded


def _taken(tensor: Tensor, rows: Sequence[range]) -> Tensor:
    """These rows of a fused tensor, or all of it if none are given. One run of rows is a view."""
    parts = [tensor[run.start : run.stop] for run in rows] or [tensor]
    return torch.cat(parts) if len(parts) > 1 else parts[0]
