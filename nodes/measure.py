"""The nodes that measure the error that checkpoints give in the user's own sampling."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..core.base.errors import WeightpressError
from ..core.checkpoint import Checkpoint
from ..core.hardware.gpu_names import named_gpu
from .base import CHECKPOINT, InputTypes, Node, graph_errors, switch, text, with_panel
from .comfy.recordings import recording_key
from .comfy.upstream import GRAPH_INPUTS, GraphNode, nodes_before

_SLOTS = ("checkpoint", *(f"checkpoint_{number}" for number in range(2, 7)))
_EMPTY_SLOT = (
    "The output {0} of Measure Checkpoints is empty, because its input {0} is muted or not "
    "connected. Use the output that has the number of the row that you want."
)
_NO_PICTURES = (
    "Measure Checkpoints has no pictures. Wire the model's VAE to it, and turn quick off."
)


class WeightpressRecordCalls(Node):
    DESCRIPTION = (
        "Gives a model that keeps the sampler's runs, for Measure Checkpoints to repeat. "
        "The images do not change."
    )
    RETURN_TYPES = ("MODEL",)
    RETURN_NAMES = ("model",)
    OUTPUT_TOOLTIPS = ("To a sampler, and to Measure Checkpoints.",)

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        steps = "On how many evenly spaced steps of each run to measure one step's error."
        runs = "How many of the latest runs to keep, such as one for each of your prompts."
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "The reference, usually the unquantized model."}),
                "steps": ("INT", {"default": 4, "min": 1, "max": 64, "tooltip": steps}),
                "runs": ("INT", {"default": 1, "min": 1, "max": 64, "tooltip": runs}),
            },
            "hidden": GRAPH_INPUTS,
        }

    def run(
        self,
        model: Any,
        steps: int = 4,
        runs: int = 1,
        graph: Any = None,
        unique_id: str | None = None,
    ) -> tuple[Any]:
        from .comfy.sampling_calls import CallRecorder

        # A single run is replaced by the next one, so it need not outlive ComfyUI's cache.
        key = recording_key(graph, unique_id) if runs > 1 else None
        return (CallRecorder(steps, runs, key).attached_to(model),)


class WeightpressMeasure(Node):
    DESCRIPTION = (
        "Samples your run again with each checkpoint or plan, one at a time, and charts the error "
        "of the finished result against its size. It writes nothing."
    )
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING", *[CHECKPOINT] * len(_SLOTS), "IMAGE")
    RETURN_NAMES = ("report", *_SLOTS, "pictures")
    OUTPUT_TOOLTIPS = (
        "The panel's table, as text.",
        *["That checkpoint again. Saved from here, its report has the measured error."]
        * len(_SLOTS),
        "With a VAE: the reference's picture and then each candidate's, at full size.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        candidate = CHECKPOINT, {"tooltip": "A file or a plan of the same model."}
        gpu = (
            "Empty runs this machine's own kernels, and times them. A name such as RTX 5090 "
            "imitates how that GPU rounds the inputs, which is much slower."
        )
        quick = (
            "Measure only the error of single steps. That is faster, but can rank formats wrongly."
        )
        vae = "VAE", {"tooltip": "The model's VAE, to show the finished pictures side by side."}
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "From Record Calls."}),
                "latent": ("LATENT", {"tooltip": "From the sampler, so that this runs after it."}),
                _SLOTS[0]: candidate,
            },
            "optional": {
                **dict.fromkeys(_SLOTS[1:], candidate),
                "gpu": text(gpu),
                "vae": vae,
                "quick": switch(quick),
            },
            "hidden": GRAPH_INPUTS,
        }

    def run(
        self,
        model: Any,
        latent: Any,
        gpu: str = "",
        vae: Any = None,
        quick: bool = False,
        graph: Any = None,
        unique_id: str | None = None,
        **slots: Checkpoint | None,
    ) -> dict[str, Any]:
        from comfy_execution.graph import ExecutionBlocker

        from .comfy.measuring import measure_in_host
        from .comfy.pictures import with_pictures
        from .comfy.sampling_calls import CallRecorder

        given = {n: one for n, slot in enumerate(_SLOTS, 1) if (one := slots.get(slot))}
        with graph_errors():
            card = named_gpu(gpu) if gpu.strip() else None
            recorder = CallRecorder.of(model)
            if recorder is None:
                remedy = "Take it from Record Calls, and sample from that node's output."
                raise WeightpressError("This model does not record its calls.", remedy)
            if not recorder.steps:
                remedy = "Wire the output of Record Calls to the sampler as well as to this node."
                raise WeightpressError("No call was recorded.", remedy)
            runs = [] if quick else recorder.runs
            with _advising_on_snapshots(nodes_before(graph, unique_id, ("model", "latent"))):
                result = measure_in_host(model, recorder.steps, runs, list(given.values()), card)
        pictures = None
        if vae is not None and not quick:
            result, pictures = with_pictures(result, vae)
        rows = [replace(row, number=n) for n, row in zip(given, result.candidates, strict=True)]
        result = replace(result, candidates=rows, notes=[*recorder.warnings, *result.notes])
        outputs = [ExecutionBlocker(_EMPTY_SLOT.format(slot)) for slot in _SLOTS]
        for row in rows:
            outputs[row.number - 1] = row.checkpoint
        outputs.append(ExecutionBlocker(_NO_PICTURES) if pictures is None else pictures)
        shown = with_panel(result.to_dict("graph"), result.text("graph"))
        return shown | {"result": (*shown["result"], *outputs)}


@contextmanager
def _advising_on_snapshots(nodes: Mapping[str, GraphNode]) -> Iterator[None]:
    """A live snapshot records each new prompt as well, so another prompt would not help."""
    from ..core.measuring.replay import ALL_SEEN

    try:
        yield
    except WeightpressError as error:
        is_live = any(node["class_type"] == "WeightpressSnapshot" for node in nodes.values())
        if not (is_live and error.message.cause == ALL_SEEN):
            raise
        remedy = "Keep the snapshot with Save Calibration, and wire Load Calibration in its place."
        raise WeightpressError(ALL_SEEN, f"{remedy} Then measure with a new prompt.") from None
