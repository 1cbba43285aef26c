"""Recording the inputs of a torch module's linear layers. Importing this module imports torch."""

from __future__ import annotations

import math
import random
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...kernels.numbers import Array
from ..base.errors import Message, WeightpressError
from ..base.sizes import parse_size
from .linears import fingerprint_of, linear_layers, weight_of
from .probes import Effects, copied, effects_of
from .prompts import Call, PromptLog, prompts_of
from .statistics import Calibration, LayerStatistics, as_tensor
from .sums import InputSums, structure_for


@dataclass
class RecordedLayer:
    shape: tuple[int, ...]
    weight_amax: float
    fingerprint: Array
    sums: InputSums
    owns_sums: bool
    """False if the layer shares its input with an earlier layer, which updates the sums."""
    input_amax: float = 0.0


class RecordedRuns:
    """All that a recorder has gathered. It does not refer to the module, so it can outlive that."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.layers: dict[str, RecordedLayer] = {}
        self.runs = self.probed = 0
        self.effects: Effects = {}
        self.prompts = PromptLog()
        self.identity = object()
        self.failure: Message | None = None
        """Why a probe failed. No probe is tried after that."""


class Recorder:
    """Gathers statistics over any number of runs, and leaves the module's results unchanged.

        recorder = Recorder(model)
        with recorder.recording():
            model(batch)
        quantize(checkpoint, calibration=recorder.snapshot())

    Give each run a different prompt, or batch of prompts. Some are held out of the statistics, to
    find out how far those can be trusted on new ones.

    ``memory`` limits the size of the running sums, and a snapshot takes the same amount again.
    After each run, ``probes`` of its calls are repeated with gradients, to measure each layer's
    effect on the output. ``around_probe`` makes a context manager for each such call. It receives
    the call's ``(args, kwargs)``, and yields the ``(args, kwargs)`` to use.
    """

    def __init__(
        self,
        module: Module,
        *,
        memory: str | int = "1GB",
        probes: int = 2,
        around_probe: Callable[[Call], AbstractContextManager[Call]] = nullcontext,
    ) -> None:
        self._module = module
        self._probes = probes
        self._around_probe = around_probe
        self._linears = linear_layers(module)
        if not self._linears:
            raise WeightpressError("The model has no linear layers to calibrate.")
        columns = sum(layer.in_features for layer in self._linears.values())
        self._structure = structure_for(columns, parse_size(memory))
        self._last: tuple[Callable[[], object], InputSums] | None = None
        self._holding_out = False
        self.recorded = RecordedRuns()
        """This is not public. Recorders of copies of one model may share it."""

    def reset(self) -> None:
        """Forget every run."""
        self.recorded.clear()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record one run. The module has hooks only inside this block."""
        calls: list[Call] = []
        keep = _reservoir(calls, 0 if self.recorded.failure else self._probes, self.recorded.runs)
        self.recorded.prompts.start_run()
        self._holding_out, self._last = False, None
        with ExitStack() as stack:
            for hook in (self._begin_call, keep):
                stack.enter_context(self._module.register_forward_pre_hook(hook, with_kwargs=True))
            for name, layer in self._linears.items():
                record = partial(self._record, name)
                stack.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
            yield
        self.recorded.runs += 1
        for call in calls:
            if not self.recorded.failure:
                self._probe(call)

    def snapshot(self) -> Calibration:
        """The statistics so far. Later runs do not change the result."""
        if not self.recorded.layers:
            raise WeightpressError("Nothing was recorded.", "{record_first}.")
        inputs = {layer.sums: None for layer in self.recorded.layers.values()}
        shared = {sums: sums.statistics() for sums in inputs}
        mean_effects = {
            key: as_tensor(total.numpy() / self.recorded.probed)
            for key, total in self.recorded.effects.items()
        }
        layers = {
            name: LayerStatistics(
                layer.shape,
                layer.input_amax,
                layer.weight_amax,
                shared[layer.sums],
                as_tensor(layer.fingerprint),
                mean_effects.get((name, "rows")),
                mean_effects.get((name, "columns")),
            )
            for name, layer in self.recorded.layers.items()
        }
        return Calibration(
            layers,
            self.recorded.runs,
            (self.recorded.failure,) if self.recorded.failure else (),
            distinct_runs=self.recorded.prompts.distinct_runs,
            prompts=self.recorded.prompts.digests,
            recording=self.recorded.identity,
        )

    def _begin_call(self, module: Module, arguments: Any, options: Any) -> None:
        self._holding_out = self.recorded.prompts.holds_out(prompts_of((arguments, options)))

    def _record(self, name: str, module: Any, arguments: Any, options: Any) -> None:
        x = arguments[0] if arguments else options["input"]
        if not x.numel():
            return
        with torch.inference_mode(), torch.autocast(x.device.type, enabled=False):
            if not math.isfinite(amax := _amax(x)):
                remedy = "The model overflows or is damaged: run it in BF16 or FP32."
                raise WeightpressError("its input holds NaN or infinity.", remedy, tensor=name)
            layer = self.recorded.layers.get(name) or self._new_layer(module, x)
            if layer.owns_sums:
                layer.sums.add(x, self._holding_out)
        layer.input_amax = max(layer.input_amax, amax)
        self.recorded.layers[name] = layer
        self._last = weakref.ref(x), layer.sums

    def _new_layer(self, module: Any, x: Tensor) -> RecordedLayer:
        weight = weight_of(module)
        # Consecutive layers with the same input, such as q, k and v, share their sums.
        shared = self._last[1] if self._last and self._last[0]() is x else None
        sums = shared or InputSums(x.shape[-1], self._structure)
        return RecordedLayer(
            tuple(weight.shape), _amax(weight), fingerprint_of(weight), sums, shared is None
        )

    def _probe(self, call: Call) -> None:
        try:
            with self._around_probe(call) as prepared:
                effects = effects_of(self._module, self._linears, prepared, self.recorded.probed)
        except Exception as error:  # A model that does not support gradients can raise anything.
            if "Interrupt" in type(error).__name__:  # Older ComfyUI raises this for Cancel.
                raise
            reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
            again = " any more" if self.recorded.probed else ""
            cause = f"The layers' effects on the output cannot be measured{again} ({reason})."
            remedy = "Without them, layers get more bits by their own error alone."
            self.recorded.failure = Message(cause, remedy)
            return
        self.recorded.probed += 1
        for key, effect in effects.items():
            self.recorded.effects[key] = effect + self.recorded.effects.get(key, 0)


def _amax(values: Tensor) -> float:
    return float(torch.stack(values.aminmax()).abs().max())


def _reservoir(calls: list[Call], size: int, seed: int) -> Callable[[Module, Any, Any], None]:
    """A hook that keeps a uniform random sample of ``size`` calls, by reservoir sampling."""
    generator = random.Random(seed)
    seen = 0

    def keep(module: Module, arguments: Any, options: Any) -> None:
        nonlocal seen
        seen += 1
        if seen <= size:
            calls.append(copied((arguments, options)))
        elif (index := generator.randrange(seen)) < size:
            calls[index] = copied((arguments, options))

    return keep
