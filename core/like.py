"""Giving a model the layer plan of another file of its architecture. No weight of that is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from . import architectures
from .checkpoint import Checkpoint, assemble
from .containers import open_container
from .conventions import read_layers
from .diffusers import to_comfy_names
from .dtypes import FP8_VALUES
from .families import family_of
from .formats import FORMATS
from .messages import Message, PathLike, WeightpressError, counted, some
from .plan import Choice, not_carried_out
from .prefixes import align
from .weights import Weight


def format_name(weight: Weight) -> str | None:
    """The format that we write that is most like this weight's; None if it is not quantized."""
    own, dtype = weight.format.name.split()[0], weight.layout["weight"].dtype
    if own in FORMATS:
        return own
    if dtype in FP8_VALUES:
        return "fp8-e5m2" if "E5M2" in dtype else "fp8"
    return weight.format.name if weight.format.quantized else None


def choices_like(
    checkpoint: Checkpoint,
    example: Checkpoint,
    format: str | None,
    input_scales: bool,
    target: str,
) -> tuple[dict[str, Choice], list[Message]]:
    """``format``, if given, stands in for those of the example's layers."""
    path, theirs = example.container.path, _under_our_names(example, checkpoint)
    layers = {n: name for n, w in theirs.items() if len(w.shape) == 2 and (name := format_name(w))}
    if not layers:
        raise WeightpressError(
            "it has no quantized layer.", "Give a quantized model in {like}.", path
        )
    matched = align(theirs, checkpoint.weights)
    fitting = [
        n
        for n in layers
        if n in matched and checkpoint.weights[matched[n]].shape == theirs[n].shape
    ]
    _check_alike(checkpoint, example, theirs, len(fitting) / len(layers))
    choices = dict.fromkeys(checkpoint.weights, Choice(None, "not quantized in the like model"))
    dropped: dict[str, str] = {}
    for layer in fitting:
        name, weight = matched[layer], theirs[layer]
        if (format or layers[layer]) not in FORMATS:
            cause = f"it is {layers[layer]}, which ComfyUI's stock loaders do not have."
            raise WeightpressError(cause, "Choose a format for its layers.", path, layer)
        if reason := architectures.why_unfit(
            name, checkpoint.weights[name], target, weight.format.quantized
        ):
            choices[name] = Choice(None, reason)
            dropped |= {name: reason} if weight.format.quantized else {}
            continue
        scale = weight.inputs.scale if input_scales else None
        amax = scale and scale * (weight.format.input_range or 0)
        slow = weight.inputs.native_matmul is False
        choices[name] = Choice(format or layers[layer], input_amax=amax, full_precision=slow)
    calibrated = any(theirs[layer].inputs.scale for layer in fitting)
    notes = _notes(sorted(layers.keys() - fitting), calibrated, input_scales)
    return choices, [*notes, *not_carried_out("the like model", dropped)]


def open_example(path: PathLike) -> Checkpoint:
    """The order of NVFP4's bytes does not matter here, so any that fits the shapes will do."""
    container = open_container(path)
    found = read_layers(container, "comfy")
    found = read_layers(container, "modelopt") if found.problems else found
    return assemble(found.checked())


def _under_our_names(example: Checkpoint, ours: Checkpoint) -> Mapping[str, Weight]:
    renamed = None if to_comfy_names(ours.weights) else to_comfy_names(example.weights)
    if renamed is None:
        return example.weights
    return {  # A fused layer takes the format of its first part.
        name: replace(example.weights[parts[0]], shape=renamed.weights[name].shape)
        for name, parts in renamed.sources.items()
    }


def _check_alike(
    ours: Checkpoint, example: Checkpoint, theirs: Mapping[str, Weight], share: float
) -> None:
    families = [family_of(weights) for weights in (theirs, ours.weights)]
    if share <= 0.5 or (all(families) and families[0] != families[1]):
        its, our = (family.name if family else "unknown" for family in families)
        cause = (
            f"it is another architecture or size ({its}) than {ours.container.path.name} ({our}): "
            f"{share:.0%} of its quantized layers have a counterpart."
        )
        remedy = "Give a quantized form of the same base model in {like}."
        raise WeightpressError(cause, remedy, example.container.path)


def _notes(unmatched: list[str], calibrated: bool, wanted: bool) -> list[Message]:
    notes = []
    if unmatched:
        count = counted(len(unmatched), "quantized layer")
        notes.append(Message(f"{count} of the like model have no counterpart: {some(unmatched)}."))
    if wanted and not calibrated:
        notes.append(Message("The like model has no input scales to take."))
    if calibrated and not wanted:
        remedy = "For fast matmul on a close fine-tune, take them with {like_input_scales}."
        notes.append(Message("The like model has input scales.", remedy, advice=True))
    return notes
