"""The nodes that record a calibration while a model runs, and that save and load it."""

from __future__ import annotations

import uuid
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.architectures.families import family_of
from ..core.base.errors import Message, WeightpressError
from ..core.base.text import counted, some
from ..core.calibration.statistics import ENOUGH_RUNS, load_calibration
from .base import CALIBRATION, NEW_FILES, InputTypes, Node, choice, graph_errors, switch, text
from .comfy import folders
from .comfy.recording_hooks import Recording, recording_clip, recording_model, recording_of
from .comfy.recordings import Recordings, recording_key
from .comfy.saved_files import SavedFiles, document_paths
from .comfy.upstream import GRAPH_INPUTS

if TYPE_CHECKING:
    from ..core.calibration.recorder import RecordedRuns
    from ..core.calibration.statistics import Calibration

_ONE_MODEL = "A snapshot is of one model."
_CONNECT_ONE = "Connect either a model or a clip."
_RECORDINGS: Recordings[RecordedRuns] = Recordings()


class _LastingRecording(Recording):
    """A recording that goes on where an earlier one with the same key stopped."""

    def __init__(self, module: Any, key: str, **options: Any) -> None:
        super().__init__(module, **options)
        self._key = key
        self.recorder.recorded = _RECORDINGS.get(key, lambda: self.recorder.recorded)

    def one_run(self) -> AbstractContextManager[None]:  # type: ignore[override]
        _RECORDINGS.hold(self._key)
        return super().one_run()

    def reset(self) -> None:
        self.recorder.reset()
        _RECORDINGS.forget(self._key)

    @property
    def warnings(self) -> list[Message]:
        return _RECORDINGS.warnings(self._key)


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
            "most. Those layers then get more bits; 0 saves the time."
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
        key = recording_key(graph, unique_id) or uuid.uuid4().hex
        make = partial(_LastingRecording, memory=round(memory_gb * 1e9), probes=probes)
        with graph_errors():
            if model is None and clip is None:
                raise WeightpressError("There is nothing to calibrate.", _CONNECT_ONE)
            if model is not None:
                model = recording_model(model, partial(make, key=f"model {key}"))
            if clip is not None:
                clip = recording_clip(clip, partial(make, key=f"clip {key}"))
        return model, clip


class WeightpressSnapshot(Node):
    DESCRIPTION = "Gives all that Calibrate has recorded so far. Later runs do not change it."
    RETURN_TYPES = (CALIBRATION,)
    RETURN_NAMES = ("calibration",)
    OUTPUT_TOOLTIPS = ("To a quantize node, or to Save Calibration.",)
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

    @classmethod
    def VALIDATE_INPUTS(cls, input_types: dict[str, str]) -> bool | str:
        """ComfyUI calls this before it samples, with the types of the inputs that are wired."""
        has_both = {"model", "clip"} <= input_types.keys()
        return f"{_ONE_MODEL} {_CONNECT_ONE}" if has_both else True

    def run(
        self, reset: bool = False, model: Any = None, clip: Any = None, **after: Any
    ) -> dict[str, Any]:
        with graph_errors():
            if (model is None) == (clip is None):
                raise WeightpressError(_ONE_MODEL, _CONNECT_ONE)
            recording = recording_of(clip if model is None else model)
            if not isinstance(recording, _LastingRecording):
                raise WeightpressError("This model does not record.", "Take it from Calibrate.")
            if not after:
                remedy = "Connect the sampler's latent, or the encoder's conditioning."
                raise WeightpressError("Nothing puts this node after the run.", remedy)
            calibration = recording.recorder.snapshot()
        warnings = [*recording.warnings, *calibration.warnings]
        if reset:
            recording.reset()
        is_ready = (calibration.distinct_runs or 0) >= ENOUGH_RUNS
        state = "It is ready." if is_ready else "Run more prompts first."
        lines = [f"{calibration!r}. {state}", *(note.text("graph") for note in warnings)]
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
    SEARCH_ALIASES = ("save amax artefact",)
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
        return {"ui": {"text": ["\n".join(lines)], **NEW_FILES}}


class WeightpressLoadCalibration(Node):
    DESCRIPTION = "Opens the statistics that Save Calibration wrote."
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
