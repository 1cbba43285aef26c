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

from ..base.errors import Message, WeightpressError
from ..base.sizes import parse_size
from .probes import copied, effects_of
from .statistics import Calibration, LayerStatistics, as_tensor
from .sums import InputSums, structure_for

_FINGERPRINT = 256
"""This many values of each weight are stored, to recognize the model later."""
Call = tuple[Any, Any]


@dataclass
class _Layer:
    shape: tuple[int, ...]
    weight_amax: float
    fingerprint: Tensor
    sums: InputSums
    owns_sums: bool
    """False if the layer shares its input with an earlier layer, which updates the sums."""
    input_amax: float = 0.0
    effect: Tensor | None = None


class Recorder:
    """Gathers statistics over any number of runs, and leaves the module's results unchanged.

        recorder = Recorder(model)
        with recorder.recording():
            model(batch)
        quantize(checkpoint, calibration=recorder.snapshot())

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
        self._linears: dict[str, Any] = {
            name: part for name, part in module.named_modules() if _is_linear(part)
        }
        if not self._linears:
            raise WeightpressError("The model has no linear layers to calibrate.")
        columns = sum(layer.in_features for layer in self._linears.values())
        self._structure = structure_for(columns, parse_size(memory))
        self.reset()

    def reset(self) -> None:
        """Forget every run."""
        self._layers: dict[str, _Layer] = {}
        self._last: tuple[Callable[[], object], InputSums] | None = None
        self._runs = self._probed = 0
        self._failure: Message | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record one run. The module has hooks only inside this block."""
        calls: list[Call] = []
        keep = _reservoir(calls, 0 if self._failure else self._probes, self._runs)
        with ExitStack() as stack:
            stack.enter_context(self._module.register_forward_pre_hook(keep, with_kwargs=True))
            for name, layer in self._linears.items():
                record = partial(self._record, name)
                stack.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
            yield
        self._runs += 1
        for call in calls:
            self._probe(call)

    def snapshot(self) -> Calibration:
        """The statistics so far. Later runs do not change the result."""
        if not self._layers:
            raise WeightpressError("Nothing was recorded.", "{record_first}.")
        inputs = {layer.sums: None for layer in self._layers.values()}
        shared = {sums: sums.statistics() for sums in inputs}
        layers = {
            name: LayerStatistics(
                layer.shape,
                layer.input_amax,
                layer.weight_amax,
                shared[layer.sums],
                as_tensor(layer.fingerprint.numpy()),
                None if layer.effect is None else as_tensor(layer.effect.numpy() / self._probed),
            )
            for name, layer in self._layers.items()
        }
        return Calibration(layers, self._runs, (self._failure,) if self._failure else ())

    def _record(self, name: str, module: Any, arguments: Any, options: Any) -> None:
        x = arguments[0] if arguments else options["input"]
        if not x.numel():
            return
        with torch.inference_mode(), torch.autocast(x.device.type, enabled=False):
            if not math.isfinite(amax := _amax(x)):
                remedy = "The model overflows or is damaged: run it in BF16 or FP32."
                raise WeightpressError("its input holds NaN or infinity.", remedy, tensor=name)
            layer = self._layers.get(name) or self._new_layer(module, x)
            if layer.owns_sums:
                layer.sums.add(x)
        layer.input_amax = max(layer.input_amax, amax)
        self._layers[name] = layer
        self._last = weakref.ref(x), layer.sums

    def _new_layer(self, module: Any, x: Tensor) -> _Layer:
        weight = module.weight
        if hasattr(module, "convert_weight"):
            weight = module.convert_weight(weight)
        if weight.element_size() == 1:
            weight = weight.bfloat16()
        if (columns := getattr(module, "pre_quant_scale", None)) is not None:
            weight = weight * columns.to(weight)
        # Consecutive layers with the same input, such as q, k and v, share their sums.
        shared = self._last[1] if self._last and self._last[0]() is x else None
        sums = shared or InputSums(x.shape[-1], *self._structure)
        start = weight[0, :_FINGERPRINT].to("cpu", torch.float32, copy=True)
        return _Layer(tuple(weight.shape), _amax(weight), start, sums, shared is None)

    def _probe(self, call: Call) -> None:
        try:
            with self._around_probe(call) as prepared:
                effects = effects_of(self._module, self._linears, prepared, self._probed)
        except Exception as error:  # A model that does not support gradients can raise anything.
            if "Interrupt" in type(error).__name__:  # Older ComfyUI raises this for Cancel.
                raise
            reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
            again = " any more" if self._probed else ""
            cause = f"The layers' effects on the output cannot be measured{again} ({reason})."
            remedy = "Only fitting a size uses them, and it works without."
            self._failure = Message(cause, remedy)
            return
        self._probed += 1
        for name in effects.keys() & self._layers.keys():
            layer = self._layers[name]
            layer.effect = effects[name] + (0 if layer.effect is None else layer.effect)


def _is_linear(module: Module) -> bool:
    """This checks attributes, because ComfyUI's quantized layers are not ``torch.nn.Linear``."""
    return hasattr(module, "in_features") and isinstance(getattr(module, "weight", None), Tensor)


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
