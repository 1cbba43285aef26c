"""The public ``fit``: from a workflow's file to the new models, workflow and report."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..base.errors import PathLike, WeightpressError, explained
from ..base.options import keywords_from
from ..base.sizes import parse_size
from ..disk.documents import read_text
from ..disk.job_files import JobFiles
from ..disk.reader import absolute
from ..disk.staging import write_file
from ..hardware.machine import Machine
from ..loaders.comfyui import ComfyUI
from ..loaders.host_process import host_in, is_comfyui
from ..loaders.releases import parse_release
from ..output.replacing import has_content
from ..reports.html import is_report
from ..saving.options import SaveOptions
from ..workflows.documents import Workflow, graph_of, read_workflow
from ..workflows.folders import model_folders
from ..workflows.graph import Document
from ..workflows.loaders import LOADERS
from ..workflows.switching import switched
from .calibrating import PROMPTS, prompts_in
from .fitting import PROOF_RUNS, Fitting, calibration_cost, why_not_sampled
from .options import FitOptions
from .planning import Setting, plan_fit
from .report import FitReport, picture_path
from .server import own_server
from .steps import STORE, PromptFailed

REPORT_SUFFIXES = ".html", ".json", ".md"


@keywords_from(FitOptions)
def fit(workflow: PathLike, output: PathLike | None = None, **keywords: Any) -> FitReport:
    """Convert a workflow's models for one PC, and write a workflow that loads the new files.

    ``workflow`` is JSON in either of ComfyUI's formats, or a PNG that it saved. ``comfyui`` or
    ``models`` says where the models are. Each new model lies beside its source, and the new
    workflow by default beside the old one. ``report`` is an HTML, JSON or Markdown file.
    """
    options = FitOptions(**keywords)
    source = read_workflow(absolute(workflow))
    root, models = _path(options.comfyui), _path(options.models)
    prompts = _prompts(options, source)
    if not (root or models):
        raise WeightpressError("Where the models are is not known.", "Give {comfyui} or {models}.")
    folders = model_folders(root, models)
    size = None if options.size is None else parse_size(options.size)
    with _comfyui(options, source, root, models) as comfyui:
        machine = Machine.of(options.gpu, options.ram)
        setting = Setting(
            folders, machine, lambda _: comfyui, size, options.bake_loras, bool(prompts)
        )
        plan = plan_fit(source, setting)
        fitting = Fitting(plan, root and root / "output" / STORE, prompts, proves=bool(prompts))
        assert source.path
        usual = source.path.with_name(f"{source.path.stem}_fit.json") if plan.converted else None
        result = FitReport(fitting, _path(output) or usual)
        _check_files(result, options)
        if not options.dry_run:
            _run(fitting, options, root)
    if fitting.new_workflow is not None and result.output:
        content = _json(fitting.new_workflow)
        _check_free(result.output, options, lambda path: has_content(path, content))
        _write({result.output: content})
    if options.report:
        _write(result.files(absolute(options.report)))
    if fitting.proof and fitting.proof["failure"]:
        remedy = "No workflow was written. Choose other formats, or try without {calibrate}."
        raise WeightpressError(fitting.proof["failure"], remedy)
    return result


def _path(given: PathLike | None) -> Path | None:
    return absolute(given) if given else None


def _prompts(options: FitOptions, workflow: Workflow) -> list[str]:
    if not options.calibrate:
        if options.prompts:
            raise WeightpressError("The prompts are for calibrating.", "Add {calibrate}.")
        return []
    graph_of(workflow.document, workflow.path)
    if error := why_not_sampled(workflow.prompt):
        raise error
    if not options.comfyui:
        raise WeightpressError("Calibrating needs a ComfyUI to run in.", "Give it in {comfyui}.")
    file = _path(options.prompts)
    return list(prompts_in(read_text(file), file) if file else PROMPTS)


@contextmanager
def _comfyui(
    options: FitOptions, workflow: Workflow, root: Path | None, models: Path | None
) -> Iterator[ComfyUI]:
    """What the folders tell of their ComfyUI. It is started only for a model that is unknown."""
    release = options.comfyui_release
    if root and not release and (file := root / "comfyui_version.py").is_file():
        found = re.search(r'__version__ = "(\d+\.\d+)', read_text(file))
        release = found and found[1]
    nodes = graph_of(workflow.document, workflow.path).nodes.values()
    has_gguf = any(node.type in LOADERS and LOADERS[node.type].is_gguf for node in nodes)
    for packs in (base / "custom_nodes" for base in (root, models and models.parent) if base):
        with explained("read", packs):
            names = os.listdir(packs) if packs.is_dir() else []
        has_gguf |= any(re.fullmatch(r"comfyui-gguf(-main)?", name, re.I) for name in names)
    with ExitStack() as stack:
        host = None
        if root and is_comfyui(root):
            python = options.comfyui_python and os.fspath(options.comfyui_python)
            host = stack.enter_context(host_in(root, python or None, optional=True))
        known = parse_release(release) if release else None
        yield ComfyUI(host=host, release=known, lacks_gguf_pack=not has_gguf)


def _check_files(result: FitReport, options: FitOptions) -> None:
    """Refuse before the work what could not be written after it."""
    plan = result.fitting.plan
    report = _path(options.report)
    if report and report.suffix.lower() not in REPORT_SUFFIXES:
        raise WeightpressError(
            "it is no name for a report.", "End it in .html, .json or .md.", report
        )
    if result.output and result.output.suffix.lower() != ".json":
        raise WeightpressError("it is no name for a workflow.", "End it in .json.", result.output)
    reads = [plan.workflow.path, _path(options.prompts)]
    writes = [path for path in (result.output, report) if path]
    JobFiles([path for path in reads if path], writes).check(overwrite=True)
    if report:
        _check_free(report, options, is_report)
        if report.suffix.lower() == ".md" and result.fitting.proves:
            for side in ("before", "after"):  # Those of an earlier report lie beside it.
                _check_free(picture_path(report, side), options, lambda _: is_report(report))
    if result.output and not options.dry_run:
        replacements = {model.use.key: model.replacement for model in plan.converted}
        planned = _json(switched(plan.workflow.document, replacements))
        _check_free(result.output, options, lambda path: has_content(path, planned))


def _check_free(path: Path, options: FitOptions, is_earlier_copy: Callable[[Path], bool]) -> None:
    JobFiles((), [path]).check(options.overwrite or is_earlier_copy(path))


def _run(fitting: Fitting, options: FitOptions, root: Path | None) -> None:
    plan, announce = fitting.plan, options.announce or (lambda text: None)
    fitting.check_room()
    if fitting.calibration_runs and plan.workflow.prompt:
        runs = calibration_cost(plan.workflow.prompt, fitting.calibration_runs) + PROOF_RUNS
        announce(f"Calibrating and proving take about as long as {runs:.0f} runs of the workflow.")
    saving = SaveOptions(backend=options.backend, progress=options.progress)
    python = os.fspath(options.comfyui_python or sys.executable)
    with (
        own_server(root or Path(), python, plan.setting.folders) as server,
        closing(fitting.run()) as phases,
        suppress(StopIteration),
    ):
        request, label = next(phases), None
        while True:
            if request.label != label:
                announce(label := request.label)
            if request.conversion:
                request.conversion(saving, plan.setting.comfyui_for)
            try:
                answers = server.run(request.prompt) if request.prompt else {}
            except PromptFailed as failure:
                request = phases.throw(failure)
            else:
                request = phases.send(answers)


def _json(document: Document) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _write(files: dict[Path, bytes]) -> None:
    for path, content in files.items():
        if not has_content(path, content):
            with write_file(path) as sink:
                sink.write(0, content)
