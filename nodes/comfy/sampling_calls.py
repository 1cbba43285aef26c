"""Recording a sampler's runs and some of their calls, and making those calls on any model."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from ...core.base.errors import Message
from ...core.calibration.prompts import Call
from ...core.measuring.replay import Prediction, predict
from .compiler import without_memory_compiler
from .recordings import Recordings
from .sampler_runs import SamplerRun

_KEY = "weightpress_calls"
_RUNNING, _SAMPLING, _CALLING = "outer_sample", "sampler_sample", "apply_model"
_OPTIONS = 5
"""The position of ``transformer_options`` among the arguments of ComfyUI's ``apply_model``."""


@dataclass(frozen=True)
class _Parked:
    """A tensor's copy in main memory."""

    tensor: torch.Tensor
    was_on_cpu: bool


Step = list[Call]
"""The calls of one sampling step. The positive and the negative prompt may take one each."""


class _Recorded(NamedTuple):
    run: SamplerRun
    steps: list[Step]


_RECORDINGS: Recordings[deque[_Recorded]] = Recordings()


class CallRecorder:
    """Keeps the latest ``runs`` runs, and the calls of ``steps`` evenly spaced steps of each.

    With a ``key``, it goes on where an earlier recorder with that key stopped.
    """

    def __init__(self, steps: int, runs: int, key: str | None = None) -> None:
        self._steps, self._key = steps, key
        empty: deque[_Recorded] = deque(maxlen=runs)
        self._runs = _RECORDINGS.get(key, lambda: empty) if key else empty
        self._sigmas: list[float] = []
        self._wanted: set[int] = set()
        self._current: dict[int, tuple[float, Step]] = {}

    @staticmethod
    def of(model: Any) -> CallRecorder | None:
        wrappers = model.get_wrappers(_SAMPLING, _KEY)
        return wrappers[0].__self__ if wrappers else None

    @property
    def steps(self) -> list[Step]:
        return [step for recorded in self._runs for step in recorded.steps]

    @property
    def runs(self) -> list[SamplerRun]:
        return [recorded.run for recorded in self._runs]

    @property
    def warnings(self) -> list[Message]:
        """A warning if earlier runs were dropped, until new ones have taken their places."""
        is_full = len(self._runs) == self._runs.maxlen
        return _RECORDINGS.warnings(self._key) if self._key and not is_full else []

    def attached_to(self, model: Any) -> Any:
        """A clone of the model that records into this."""
        model = model.clone()
        wrappers = {_RUNNING: self._run, _SAMPLING: self._sample, _CALLING: self._call}
        for kind, wrapper in wrappers.items():
            model.remove_wrappers_with_key(kind, _KEY)
            model.add_wrapper_with_key(kind, _KEY, wrapper)
        return model

    def _run(self, executor: Any, *arguments: Any, **options: Any) -> Any:
        run = SamplerRun(executor.class_obj, *arguments, **options)
        try:
            result = executor(*arguments, **options)
            if self._current:
                self._runs.append(_Recorded(run, [step for _, step in self._current.values()]))
                if self._key:
                    _RECORDINGS.hold(self._key)
            return result
        finally:
            self._current, self._wanted = {}, set()

    def _sample(self, executor: Any, guider: Any, sigmas: Any, *rest: Any, **options: Any) -> Any:
        self._sigmas = sigmas.tolist()
        count = len(self._sigmas) - 1
        self._wanted = {(2 * n + 1) * count // (2 * self._steps) for n in range(self._steps)}
        return executor(guider, sigmas, *rest, **options)

    def _call(self, executor: Any, *arguments: Any, **options: Any) -> Any:
        sigma = float(arguments[1].max())
        index = min(
            range(len(self._sigmas)), key=lambda n: abs(self._sigmas[n] - sigma), default=-1
        )
        if index in self._wanted:
            # Some samplers also call the model between two steps. One sigma of a step is kept.
            kept_sigma, step = self._current.setdefault(index, (sigma, []))
            if sigma == kept_sigma:
                step.append(_park(_without_wrappers(arguments), options))
        return executor(*arguments, **options)


def _without_wrappers(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """A replay must skip the wrappers, since some record and others answer from a cache."""
    plain = arguments[_OPTIONS] | {"wrappers": {}}
    return *arguments[:_OPTIONS], plain, *arguments[_OPTIONS + 1 :]


def _park(arguments: Any, options: Any) -> Call:
    def park(tensor: torch.Tensor) -> _Parked:
        return _Parked(tensor.to("cpu", copy=True), tensor.is_cpu)

    parked: Call = pytree.tree_map_only(torch.Tensor, park, (arguments, options))
    return parked


@without_memory_compiler()
def replay(model: Any, reference: Any, steps: Sequence[Step], timed: bool) -> list[Prediction]:
    """Load a MODEL as a sampler would, make the calls on it, and unload it again."""
    import comfy.model_management as management

    def unpark(parked: _Parked) -> torch.Tensor:
        return parked.tensor.to("cpu" if parked.was_on_cpu else model.load_device, copy=True)

    def make(call: Call) -> None:
        management.throw_exception_if_processing_interrupted()
        arguments, options = pytree.tree_map_only(_Parked, unpark, call)
        model.model.apply_model(*arguments, **options)

    calls = [call for step in steps for call in step]
    needed = max(_memory_required(model.model, call) for call in calls)
    try:
        management.load_models_gpu([model], memory_required=needed)
        if timed:  # The first call also loads weights and tunes kernels.
            model.pre_run()
            make(calls[0])
            _empty_caches(reference, calls)
        model.pre_run()
        return predict(model.model.diffusion_model, (partial(make, call) for call in calls))
    finally:
        model.cleanup()
        _empty_caches(reference, calls)
        management.unload_all_models()


def _empty_caches(reference: Any, calls: Sequence[Call]) -> None:
    """Empty the caches that some of the patches in the calls keep.

    The calls of earlier runs may hold patches of a model that ComfyUI has since made again, and the
    ``cleanup`` of ``reference`` does not reach those.
    """
    reference.cleanup()
    for arguments, _ in calls:
        patches = [arguments[_OPTIONS].get(kind) for kind in ("patches", "patches_replace")]
        for patch in pytree.tree_leaves(patches):
            if hasattr(patch, "cleanup"):
                patch.cleanup()


def _memory_required(network: Any, call: Call) -> float:
    """ComfyUI's estimate for the call's latent, and for the reference images that go with it."""
    arguments, options = call
    others = [options.get(name) for name in getattr(network, "memory_usage_factor_conds", ())]
    latents = [one for one in pytree.tree_leaves([arguments[0], others]) if type(one) is _Parked]
    return sum(float(network.memory_required(list(one.tensor.shape))) for one in latents)
