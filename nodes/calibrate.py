"""The nodes that record a calibration while a model runs, and that save and load it."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.architectures.families import family_of
from ..core.base.errors import Message, WeightpressError
from ..core.base.text import counted, some
from ..core.calibration.statistics import load_calibration
from .base import CALIBRATION, InputTypes, Node, choice, graph_errors, switch, text
from .comfy import folders
from .comfy.compiler import without_memory_compiler
from .comfy.fused_layers import observed, training_mode
from .comfy.recordings import Recordings, recording_key
from .comfy.saved_files import SavedFiles, document_paths
from .comfy.upstream import GRAPH_INPUTS

if TYPE_CHECKING:
    from ..core.calibration.prompts import Call
    from ..core.calibration.recorder import RecordedRuns, Recorder
    from ..core.calibration.statistics import Calibration

_KEY = "weightpress_calibrate"
_WRAPPER = "sampler_sample"
_CONNECT_ONE = "Connect either a model or a clip."
_RECORDINGS: Recordings[RecordedRuns] = Recordings()


class _Recording:
    """A recorder that goes on where an earlier one with the same key stopped."""

    def __init__(self, recorder: Recorder, key: str) -> None:
        self._recorder, self._key = recorder, key
        recorder.recorded = _RECORDINGS.get(key, lambda: recorder.recorded)

    @contextmanager
    def one_run(self) -> Iterator[None]:
        _RECORDINGS.hold(self._key)
        with graph_errors(), without_memory_compiler(), self._recorder.recording(), observed():
            yield

    def snapshot(self) -> Calibration:
        return self._recorder.snapshot()

    def reset(self) -> None:
        self._recorder.reset()
        _RECORDINGS.forget(self._key)

    @property
    def warnings(self) -> list[Message]:
        return _RECORDINGS.warnings(self._key)


class _Sampling:
    """A sampler wrapper that records the run.

    Clones of a model share their modules, so the hooks must exist only while this clone is sampled.
    """

    def __init__(self, recording: _Recording) -> None:
        self.recording = recording

    def __call__(self, executor: Any, *arguments: Any, **options: Any) -> Any:
        with self.recording.one_run():
            return executor(*arguments, **options)


class _Encoding:
    """A proxy for a CLIP's ``cond_stage_model`` that records each encoding. Clones inherit it."""

    def __init__(self, inner: Any, recording: _Recording) -> None:
        self.__dict__.update(_inner=inner, recording=recording)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_inner"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    def encode_token_weights(self, tokens: Any) -> Any:
        with self.recording.one_run():
            return self._inner.encode_token_weights(tokens)


@contextmanager
def _differentiable(call: Call) -> Iterator[Call]:
    """Prepare ComfyUI for repeating a call to the model with gradients.

    Its kernels have gradients only in training mode. The model's wrappers are removed from the
    call, so that those that cache results do not see it.
    """
    import comfy.model_management as management

    management.throw_exception_if_processing_interrupted()
    arguments, options = call
    if "transformer_options" in options:
        plain = {"wrappers": {}, "prefetch_dynamic_vbars": False}
        options = options | {"transformer_options": options["transformer_options"] | plain}
    with training_mode():
        yield arguments, options


def _largest_encoder(clip: Any) -> Any:
    parts = clip.cond_stage_model.named_modules()
    encoders = [part for name, part in parts if name.endswith(".transformer")]
    if not encoders:
        raise WeightpressError("This clip has no transformer to calibrate.")
    return max(encoders, key=lambda part: sum(weight.numel() for weight in part.parameters()))


class WeightpressCalibrate(Node):
    DESCRIPTION = (
        "Gives a model or a clip that records its layers' inputs whenever it runs, over as many "
        "queued prompts as you like. The images do not change."
    )
    RETURN_TYPES = ("MODEL", "CLIP")
    RETURN_NAMES = ("model", "clip")
    OUTPUT_TOOLTIPS = (
        "To a sampler, and to Calibration Snapshot.",
        "To a text encoder node, and to Calibration Snapshot.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        probes = (
            "How many steps of each run are repeated with gradients, to learn which layers matter "
            "most. Only fitting a size and exact_inputs use that; 0 saves the time."
        )
        memory = "For the statistics, in main memory. A snapshot takes as much again."
        return {
            "required": {
                "memory_gb": (
                    "FLOAT",
                    {"default": 1.0, "min": 0.01, "step": 0.1, "tooltip": memory},
                ),
                "probes": ("INT", {"default": 2, "min": 0, "max": 64, "tooltip": probes}),
            },
            "optional": {
                "model": ("MODEL", {"tooltip": "A diffusion model, with its LoRAs."}),
                "clip": (
                    "CLIP",
                    {"tooltip": "A text encoder; of several, the largest is recorded."},
                ),
            },
            "hidden": GRAPH_INPUTS,
        }

    def run(
        self,
        memory_gb: float = 1.0,
        probes: int = 2,
        model: Any = None,
        clip: Any = None,
        graph: Any = None,
        unique_id: str | None = None,
    ) -> tuple[Any, Any]:
        from ..core.calibration.recorder import Recorder

        key = recording_key(graph, unique_id) or uuid.uuid4().hex

        def recording(module: Any, kind: str) -> _Recording:
            memory = round(memory_gb * 1e9)
            recorder = Recorder(module, memory=memory, probes=probes, around_probe=_differentiable)
            return _Recording(recorder, f"{kind} {key}")

        with graph_errors():
            if model is None and clip is None:
                raise WeightpressError("There is nothing to calibrate.", _CONNECT_ONE)
            if model is not None:
                model = model.clone()
                sampling = _Sampling(recording(model.model.diffusion_model, "model"))
                model.remove_wrappers_with_key(_WRAPPER, _KEY)
                model.add_wrapper_with_key(_WRAPPER, _KEY, sampling)
            if clip is not None:
                clip = clip.clone()
                inner = getattr(clip.cond_stage_model, "_inner", clip.cond_stage_model)
                clip.cond_stage_model = _Encoding(inner, recording(_largest_encoder(clip), "clip"))
        return model, clip


class WeightpressSnapshot(Node):
    DESCRIPTION = "Gives all that Calibrate has recorded so far. Later runs do not change it."
    RETURN_TYPES = (CALIBRATION,)
    RETURN_NAMES = ("calibration",)
    OUTPUT_TOOLTIPS = ("To a quantize node, or to Save Amax Artefact.",)
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        return {
            "required": {"reset": switch("After this snapshot, forget every run.")},
            "optional": {
                "model": ("MODEL", {"tooltip": "From Calibrate."}),
                "latent": ("LATENT", {"tooltip": "From the sampler, so that this runs after it."}),
                "clip": ("CLIP", {"tooltip": "From Calibrate, in place of a model."}),
                "conditioning": ("CONDITIONING", {"tooltip": "From the node that uses the clip."}),
            },
        }

    def run(
        self, reset: bool = False, model: Any = None, clip: Any = None, **after: Any
    ) -> dict[str, Any]:
        with graph_errors():
            if (model is None) == (clip is None):
                raise WeightpressError("A snapshot is of one model.", _CONNECT_ONE)
            if model is None:
                wrappers = [clip.cond_stage_model]
            else:
                wrappers = model.get_wrappers(_WRAPPER, _KEY)
            if not wrappers or not isinstance(wrappers[0], _Sampling | _Encoding):
                raise WeightpressError("This model does not record.", "Take it from Calibrate.")
            if not after:
                remedy = "Connect the sampler's latent, or the encoder's conditioning."
                raise WeightpressError("Nothing puts this node after the run.", remedy)
            recording = wrappers[0].recording
            calibration = recording.snapshot()
        warnings = [*recording.warnings, *calibration.warnings]
        if reset:
            recording.reset()
        lines = [repr(calibration), *(note.text("graph") for note in warnings)]
        return {"ui": {"text": ["\n".join(lines)]}, "result": (calibration,)}


_SUFFIXES = ".safetensors", ".json"
_WRITTEN: dict[tuple[object, str], tuple[list[Path], str | None]] = {}
"""The files of each recording and file name. A later snapshot replaces them, if unchanged."""


def _paths_for(
    calibration: Calibration, filename: str, overwrite: bool
) -> tuple[list[Path], list[Message]]:
    """The files to write, and a warning for each file that is spared because it has more runs."""
    name = filename or "calibration"
    replaceable = [document_paths(name, _SUFFIXES, overwrite=True)] if overwrite else []
    earlier, stamp = _WRITTEN.get((calibration.recording, filename), ([], None))
    is_ours = calibration.recording is not None and folders.stamp(earlier) == stamp
    if is_ours and earlier not in replaceable:
        replaceable.append(earlier)
    notes: list[Message] = []
    for paths in replaceable:
        if (runs := _runs_in(paths[0])) <= calibration.runs:
            return paths, notes
        cause = f"it holds {counted(runs, 'run')}, which is more, so it was not replaced."
        notes.append(Message(cause, "Delete it if you no longer want it.", paths[0].name))
    return document_paths(name, _SUFFIXES), notes


def _runs_in(path: Path) -> int:
    """The number of runs in a saved calibration, or 0 if the file is missing or is not one."""
    with suppress(WeightpressError):
        return load_calibration(path).runs
    return 0


class WeightpressSaveAmax(SavedFiles, Node):
    DESCRIPTION = (
        "Writes a calibration to output/weightpress: a .json for Apply Amax Artefact, and a "
        ".safetensors with everything, for Load Calibration and --calibration."
    )
    RETURN_TYPES = RETURN_NAMES = OUTPUT_TOOLTIPS = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        return {
            "required": {
                "calibration": (CALIBRATION, {"tooltip": "From Calibration Snapshot."}),
                "filename": text("May start with a subfolder. Empty: calibration."),
                "overwrite": switch(
                    "Replace files of that name, unless they hold more runs. Off: take the next "
                    "free number."
                ),
            },
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    def run(
        self,
        calibration: Calibration,
        filename: str = "",
        overwrite: bool = False,
        unique_id: str | None = None,
    ) -> dict[str, Any]:
        with graph_errors():
            paths, notes = _paths_for(calibration, filename, overwrite)
            for path in paths:
                calibration.save(path)
            _WRITTEN[calibration.recording, filename] = paths, folders.stamp(paths)
        self.remember(paths, unique_id, filename)
        names = " and ".join(path.name for path in paths)
        lines = [f"Wrote {names} in output/weightpress: {calibration!r}."]
        lines += [note.text("graph") for note in notes]
        return {"ui": {"text": ["\n".join(lines)]}}


class WeightpressLoadCalibration(Node):
    DESCRIPTION = "Opens the statistics that Save Amax Artefact wrote."
    RETURN_TYPES = (CALIBRATION,)
    RETURN_NAMES = ("calibration",)
    OUTPUT_TOOLTIPS = ("To a quantize node.",)

    @classmethod
    def INPUT_TYPES(cls) -> InputTypes:
        tooltip = "From models/weightpress or output/weightpress."
        return {"required": {"name": choice(folders.documents(".safetensors"), tooltip)}}

    @classmethod
    def IS_CHANGED(cls, name: str | None = None) -> str | float:
        return folders.document_stamp(name)

    def run(self, name: str) -> dict[str, Any]:
        with graph_errors():
            calibration = load_calibration(folders.find_document(name))
        family = family_of([f"{layer}.weight" for layer in calibration.layers])
        model = f"Of {family.name}" if family else f"Of a model with {some(calibration.layers, 1)}"
        lines = [
            f"{model}: {calibration!r}.",
            *(note.text("graph") for note in calibration.warnings),
        ]
        return {"ui": {"text": ["\n".join(lines)]}, "result": (calibration,)}
