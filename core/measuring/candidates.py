"""A checkpoint that is about to be measured against a running model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...kernels.cpu_choice import cpu_backend
from ..architectures.layers import in_block
from ..base.errors import WeightpressError
from ..calibration.linears import fingerprint_of, linear_layers, weight_of
from ..calibration.mark import mark_in
from ..calibration.matching import OtherModelError, check_weights, compared_layers, match_layers
from ..checkpoint import Checkpoint
from ..formats.input_rounding import InputRounding
from ..hardware.gpus import Gpu
from ..hardware.matmul import input_rounding, would_clip
from ..loaders.comfyui import ComfyUI
from ..lora.apply import refuse_lora
from ..output.files import default_name
from ..output.layout import lay_out
from ..weights.joined import stacked
from ..weights.plan import Plan
from ..weights.weights import Weight
from ..weights.workers import Progress
from .fine_tunes import Source, changed_tensors
from .module_names import Place, places_in_file


@dataclass(frozen=True)
class Candidate:
    given: Checkpoint
    checkpoint: Checkpoint
    """The one to run. For a stored file, it spells out which matmul ComfyUI would choose."""
    plan: Plan
    name: str
    bytes: int
    written: Mapping[str, Weight]
    """The weights as the file holds them, by their names there."""
    layers: Mapping[str, str]
    """For each linear layer of the model, the name of its weight in the file."""
    unmatched: Sequence[str]
    """The linear layers in the model's blocks for which the file has no weight of that name."""
    places: Mapping[str, Place]
    """If the file has ComfyUI's names and the model has others, where it holds each tensor."""
    changed: Sequence[str]
    """Some tensors in which the checkpoint's source differs from the model."""

    @classmethod
    def of(
        cls,
        given: Checkpoint,
        model: Module,
        comfyui: ComfyUI,
        progress: Progress | None,
    ) -> Candidate:
        """Plan the checkpoint. Raises an error if it is not a form of ``model``."""
        refuse_lora(given.opened)
        checkpoint = _as_stock_loaders_run_it(given) if is_stored(given) else given
        settled, destination = given.for_one_file(comfyui)
        if not is_stored(given):
            given = checkpoint = settled
        plan = checkpoint.plan_for(destination, progress)
        source = plan.container
        # Under the names of diffusers, a stored file is renamed by the loader and not by a step.
        renamed = destination.renamed(plan)
        named = renamed if destination.is_gguf and not is_stored(given) else plan
        shapes = {
            key: tuple(t.shape) for key, t in model.state_dict().items() if torch.is_tensor(t)
        }
        places = places_in_file(shapes, named.weights)
        try:
            layers = _matched_layers(named, model, places)
        except WeightpressError:
            if renamed is plan:
                raise
            layers, named = _matched_layers(renamed, model, places), renamed
        is_calibrated = mark_in(given.opened.metadata) is not None
        changed = changed_tensors(model, _sources(named, layers, places), is_calibrated)
        # A stored file is measured even if the loader would misread it.
        unchecked = replace(named, target="any") if is_stored(given) else named
        layout = lay_out(unchecked, destination, destination.profile(unchecked))
        written = layout.weights
        name, size = default_name(plan), layout.max_bytes
        if is_stored(given):
            name, size = source.path.name, source.size
        unmatched = [n for n in linear_layers(model) if n not in layers and in_block(f"{n}.weight")]
        return cls(given, checkpoint, plan, name, size, written, layers, unmatched, places, changed)

    def roundings(self, gpu: Gpu | None) -> dict[str, InputRounding]:
        """For each layer of the model whose input this GPU rounds, how it does."""
        found = {
            layer: input_rounding(self.written[name], gpu) for layer, name in self.layers.items()
        }
        return {layer: rounding for layer, rounding in found.items() if rounding}


def other_model(difference: object) -> WeightpressError:
    cause = f"The checkpoint is of another model than the reference: {difference}."
    return WeightpressError(cause, "Measure only forms of the reference model.")


def is_stored(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint is a file as it is on the disk, and not a plan."""
    return not checkpoint.steps and not checkpoint.opened.container.loaded


def _as_stock_loaders_run_it(stored: Checkpoint) -> Checkpoint:
    """ComfyUI uses FP8 matmul unless a file forbids it, even where a conversion would forbid it."""
    weights = {
        name: replace(weight, inputs=replace(weight.inputs, native_matmul=True))
        for name, weight in stored.opened.weights.items()
        if would_clip(weight) and weight.inputs.native_matmul is None
    }
    opened = replace(stored.opened, weights={**stored.opened.weights, **weights})
    return replace(stored, opened=opened)


def _original_at(plan: Plan, place: Place) -> Weight:
    weight = plan.weights[place.name].original
    if not place.rows:
        return weight
    if weight.shape[:1] != (place.height,):
        sizes = f"{list(weight.shape)} in {plan.container.path.name}"
        raise other_model(f"{place.name} should have {place.height} rows, but is {sizes}")
    return stacked([(weight, rows) for rows in place.rows])


def _sources(
    plan: Plan, layers: Mapping[str, str], places: Mapping[str, Place]
) -> dict[str, Source]:
    """What the plan holds for the weights and the biases of the model's linear layers."""
    places = places or {
        f"{layer}.{role}": Place(name.removesuffix("weight") + role)
        for layer, name in layers.items()
        for role in ("weight", "bias")
    }
    return {
        key: Source(_original_at(plan, place), plan.weights[place.name].original.format)
        for key, place in places.items()
        if place.name in plan.weights
    }


def _matched_layers(plan: Plan, model: Module, places: Mapping[str, Place]) -> dict[str, str]:
    if places:
        weights = {key: _original_at(plan, place) for key, place in places.items()}
        layers = _matched_layers(replace(plan, weights=weights, old_names={}), model, {})
        return {layer: places[key].name for layer, key in layers.items()}
    linears = {f"{name}.weight": layer for name, layer in linear_layers(model).items()}
    if not linears or any(type(part).__name__ == "Conv1D" for part in model.modules()):
        cause = "The model's layers cannot be measured: it has no linear ones, or uses Conv1D."
        raise WeightpressError(cause, "Only layers like torch.nn.Linear are supported.")
    try:
        names = match_layers(plan, {key: tuple(one.weight.shape) for key, one in linears.items()})
        fingerprints = {
            planned: fingerprint_of(weight_of(linears[key]))
            for key, planned in compared_layers(names).items()
        }
        check_weights(plan, fingerprints, "auto")
    except OtherModelError as error:
        raise other_model(error) from None
    return {key.removesuffix(".weight"): planned for key, planned in names.items()}


@contextmanager
def rounded_inputs(model: Module, roundings: Mapping[str, InputRounding]) -> Iterator[None]:
    """Inside this block, each of these layers gets its input rounded."""
    with ExitStack() as stack:
        for name, rounding in roundings.items():
            hook = partial(_round_input, rounding)
            layer = model.get_submodule(name)
            stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def _round_input(rounding: InputRounding, layer: Module, arguments: Any, options: Any) -> Any:
    x: Tensor = arguments[0] if arguments else options["input"]
    if not x.numel() or not x.isfinite().all():
        return None
    rows = x.reshape(-1, x.shape[-1]).to("cpu", torch.float32).numpy()
    rounded = torch.from_numpy(rounding.apply(rows, cpu_backend())).reshape(x.shape).to(x)
    if arguments:
        return (rounded, *arguments[1:]), options
    return arguments, options | {"input": rounded}
