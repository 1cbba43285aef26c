"""One file of a workflow, with what is to become of it, and the writing of its new form."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from ..base.errors import Message, explained
from ..calibration.statistics import load_calibration
from ..job import Job, first_finished, prepare, run
from ..loaders.comfyui import ComfyUI
from ..output.files import default_path, numbered_names
from ..planning.quantize import Quantize
from ..reports.report import Report
from ..saving.existing import has_same_options
from ..saving.options import SaveOptions
from ..workflows.folders import ModelFolders
from ..workflows.switching import Replacement
from ..workflows.uses import Use


@dataclass(eq=False)
class Model:
    use: Use
    path: Path | None
    """None if it is missing, or if we do not know its loader."""
    reason: str
    bytes_before: int | None = None
    format: str | None = None
    job: Job | None = None
    """With its output's path, if the file is to be converted."""
    formats: Sequence[str] = ()
    """The formats that the user may choose instead."""
    baked: Sequence[str] = ()
    """The LoRAs that its new form holds."""
    bakeable: Sequence[str] = ()
    proposes_baking: bool = False
    is_dropped: bool = False
    """Whether it is a LoRA that the new workflow no longer loads."""
    calibration: Path | None = None
    """Where its statistics are or will be, if it is to be calibrated."""
    notes: list[Message] = field(default_factory=list)
    report: Report | None = None

    @property
    def action(self) -> Literal["keep", "convert", "missing"]:
        return "convert" if self.job else "missing" if self.use.kind and not self.path else "keep"

    @property
    def bytes_after(self) -> int | None:
        return self.job.output.size if self.job else 0 if self.is_dropped else self.bytes_before

    @property
    def seems_finished(self) -> bool:
        """Whether its output's header is there. Only the run finds out if the values are right."""
        return bool(self.job and has_same_options(self.job.output))

    @property
    def output_name(self) -> str | None:
        """The new file as its loader lists it, which is with this system's kind of slash."""
        return self._listed(self.job.output.path) if self.job else None

    @property
    def replacement(self) -> Replacement:
        assert self.job and self.output_name
        return Replacement(self.output_name, self.job.layout.destination.is_gguf, len(self.baked))

    @property
    def can_be_calibrated(self) -> bool:
        return bool(self.job and isinstance(self.job.checkpoint.steps[-1], Quantize))

    def prepared(self, options: SaveOptions, comfyui: ComfyUI) -> Job:
        """Its job, with its calibration once that has been recorded."""
        assert self.job
        checkpoint = self.job.checkpoint
        *earlier, last = checkpoint.steps
        if self.calibration and self.calibration.is_file() and isinstance(last, Quantize):
            last = last.calibrated(load_calibration(self.calibration))
        return prepare(replace(checkpoint, steps=(*earlier, last)), options, comfyui)

    def place(self, job: Job, folders: ModelFolders, taken: Collection[Path]) -> None:
        """Take the job, with the name of an output that seems finished, or else with a free one."""
        finished = (one for one in self._earlier(job, folders) if has_same_options(one.output))
        self.job = next(finished, None) or self._at_free_name(job, folders, taken)

    def write(self, options: SaveOptions, comfyui: ComfyUI, folders: ModelFolders) -> None:
        """Convert it, unless an earlier run has. No existing file is replaced."""
        job = self.prepared(options, comfyui)
        job = first_finished(self._earlier(job, folders)) or self._at_free_name(job, folders, ())
        (self.report,) = run([job])
        self.job = job

    def _usual_path(self, job: Job) -> Path:
        path = default_path(job.layout)
        return path.with_stem(f"{path.stem}_calibrated") if self.calibration else path

    def _earlier(self, job: Job, folders: ModelFolders) -> Iterator[Job]:
        """The job under each name that an earlier run may have given it."""
        usual = self._usual_path(job)
        pattern = re.compile(rf"{re.escape(usual.stem)}(_\d{{5}})?{re.escape(usual.suffix)}")
        with explained("read", usual.parent):
            names = sorted(filter(pattern.fullmatch, os.listdir(usual.parent)))
        paths = map(usual.with_name, names)
        return (job.at(path) for path in paths if self._opened_for(path, folders) == path)

    def _at_free_name(self, job: Job, folders: ModelFolders, taken: Collection[Path]) -> Job:
        usual = self._usual_path(job)
        for path in map(usual.with_stem, numbered_names(usual.stem)):
            if not (path in taken or os.path.lexists(path) or self._opened_for(path, folders)):
                break
        return job.at(path)

    def _opened_for(self, path: Path, folders: ModelFolders) -> Path | None:
        """What the loader would open under this path's name. Another folder may hide the path."""
        assert self.use.kind
        return folders.find(self.use.kind, self._listed(path))

    def _listed(self, path: Path) -> str:
        return str(Path(self.use.key[1]).with_name(path.name))
