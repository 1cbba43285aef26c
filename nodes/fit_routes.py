"""The routes behind the dialog Fit this workflow to my PC.

The server plans, and says which prompt comes next. The browser queues each one as it queues any
other, and sends back its outputs.
"""

from __future__ import annotations

import base64
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.base.errors import WeightpressError
from ..core.base.sizes import parse_size
from ..core.base.text import counted
from ..core.fitting.calibrating import PROMPTS, duration, prompts_in
from ..core.fitting.fitting import PROOF_RUNS, Fitting, calibration_cost, why_not_sampled
from ..core.fitting.planning import Choice, FitPlan, Setting, label_of, plan_fit
from ..core.fitting.report import FitReport
from ..core.fitting.steps import STEP_NODE, STORE, PromptFailed, Request, answers_in, step_node
from ..core.hardware.machine import Machine
from ..core.workflows.documents import Workflow, graph_of
from ..core.workflows.folders import KINDS, ModelFolders
from ..core.workflows.graph import Document, is_api_form
from ..core.workflows.sampling import result_of, samplers_of
from ..core.workflows.uses import uses_in
from .comfy import folders, this_comfyui
from .comfy.routes import json_route

_MOST_RUNS = 4


class _Run:
    def __init__(self, fitting: Fitting) -> None:
        self.fitting, self.phases = fitting, fitting.run()
        self.request: Request | None = None


_RUNS: dict[str, _Run] = {}
"""The latest fits. They hold no open file, so one that the browser abandons costs nothing."""


def waiting_conversion(fit: str) -> Callable[..., None] | None:
    request = _RUNS[fit].request if fit in _RUNS else None
    return request and request.conversion


def plan(request: dict[str, Any]) -> dict[str, Any]:
    """``request`` has the open workflow in both forms, and the dialog's settings."""
    fitting, prompt = _fitting(request), request["prompt"]
    answer = FitReport(fitting).to_dict("graph")
    for row, model in zip(answer["models"], fitting.plan.models, strict=True):
        row |= {"label": label_of(model.use), "formats": model.formats, "bakeable": model.bakeable}
    answer["why_not_sampled"] = obstacle = _why_not_sampled(prompt)
    if not obstacle:
        seconds = _usual_seconds(prompt)
        runs = fitting.calibration_runs if request.get("calibrates") else len(PROMPTS)
        answer["calibrating_takes"] = _time(calibration_cost(prompt, runs), seconds)
        answer["proving_takes"] = _time(PROOF_RUNS, seconds)
    return answer


def start(request: dict[str, Any]) -> dict[str, Any]:
    _RUNS[fit := uuid.uuid4().hex] = _Run(_fitting(request))
    for old in list(_RUNS)[:-_MOST_RUNS]:
        del _RUNS[old]
    return advance({"fit": fit})


def advance(request: dict[str, Any]) -> dict[str, Any]:
    """Take the ``outputs`` or the ``failure`` of the last prompt. Give the next, or the result."""
    run = _run_of(request)
    try:
        if run.request is None:
            run.request = next(run.phases)
        elif "failure" in request:
            run.request = run.phases.throw(PromptFailed(request["failure"]))
        else:
            run.request = run.phases.send(answers_in(request["outputs"]))
    except StopIteration:
        run.request = None
        report = FitReport(run.fitting).to_dict("graph")
        return {"fit": request["fit"], "report": report, "workflow": run.fitting.new_workflow}
    prompt = run.request.prompt or {"weightpress_convert": step_node("convert", fit=request["fit"])}
    next_step = {"label": run.request.label, "prompt": prompt, "may_fail": run.request.may_fail}
    return {"fit": request["fit"], **next_step}


def report_files(request: dict[str, Any]) -> dict[str, Any]:
    name = Path("fit.md" if request["markdown"] else "fit.html")
    files = FitReport(_run_of(request).fitting).files(name, "graph")
    return {"files": {path.name: base64.b64encode(data).decode() for path, data in files.items()}}


ROUTES = {
    f"/weightpress/fit/{answer.__name__}": json_route(answer)
    for answer in (plan, start, advance, report_files)
}


def _run_of(request: dict[str, Any]) -> _Run:
    if request["fit"] not in _RUNS:
        raise WeightpressError("ComfyUI has restarted.", "Start again: finished work is kept.")
    return _RUNS[request["fit"]]


def _fitting(request: dict[str, Any]) -> Fitting:
    import folder_paths

    known = (kind for kind in KINDS if kind in folder_paths.folder_names_and_paths)
    gpu, ram, size, text = (
        request.get(key, "").strip() for key in ("gpu", "ram", "size", "prompts")
    )
    calibrates, proves = bool(request.get("calibrates")), bool(request.get("proves"))
    if (calibrates or proves) and (obstacle := _why_not_sampled(request["prompt"])):
        raise WeightpressError(obstacle)
    setting = Setting(
        ModelFolders(
            {kind: folders.paths_of(kind) for kind in known},
            Path(folder_paths.get_input_directory()),
        ),
        Machine.of(gpu or this_comfyui.gpu(), ram or None),
        this_comfyui.asked_quickly,
        parse_size(size) if size else None,
        calibrates=calibrates,
        choices={label: Choice(**given) for label, given in request.get("choices", {}).items()},
    )
    planned = _with_proposals(plan_fit(Workflow(request["workflow"], request["prompt"]), setting))
    prompts = (prompts_in(text) if text else PROMPTS) if calibrates else ()
    store = Path(folder_paths.get_output_directory()).absolute() / STORE
    return Fitting(planned, store, prompts, proves)


def _with_proposals(plan: FitPlan) -> FitPlan:
    """The plan with the LoRAs baked that it proposes to bake, unless the user has declined."""
    choices = dict(plan.setting.choices)
    for label in (label_of(model.use) for model in plan.models if model.proposes_baking):
        if (choice := choices.get(label, Choice())).bakes is None:
            choices[label] = choice._replace(bakes=True)
    if choices == plan.setting.choices:
        return plan
    return plan_fit(plan.workflow, replace(plan.setting, choices=choices))


def _why_not_sampled(prompt: Document) -> str | None:
    import nodes

    if not is_api_form(prompt):  # The frontend gives no type for a node whose pack is missing.
        return "The workflow cannot run, because it is empty or some of its nodes are missing."
    if error := why_not_sampled(prompt):
        return error.message.cause
    graph = graph_of(prompt)
    result = result_of(graph)
    assert result
    # Calibrating runs every sampler, which may be more than the last result needs.
    for node in graph.upstream([graph.nodes[result.node], *samplers_of(graph)]):
        if getattr(nodes.NODE_CLASS_MAPPINGS.get(node.type), "API_NODE", False):
            return f"Running it would call {node.type}, which is a paid API node."
    return None


def _usual_seconds(prompt: Document) -> float | None:
    """How long the last prompt with the same files took, if this ComfyUI has run one."""
    from server import PromptServer

    wanted = {use.key for use in uses_in(graph_of(prompt))}
    for entry in reversed(PromptServer.instance.prompt_queue.get_history(max_items=20).values()):
        graph, messages = graph_of(entry["prompt"][2]), dict(entry["status"]["messages"])
        is_ours = any(node.type == STEP_NODE for node in graph.nodes.values())
        cached = messages.get("execution_cached", {}).get("nodes", ())
        has_sampled = all(sampler.id not in cached for sampler in samplers_of(graph))
        is_like = {use.key for use in uses_in(graph)} == wanted and has_sampled and not is_ours
        if is_like and "execution_success" in messages:
            ends = messages["execution_success"], messages["execution_start"]
            return float(ends[0]["timestamp"] - ends[1]["timestamp"]) / 1000
    return None


def _time(runs: float, seconds: float | None) -> str:
    if not runs:
        return "no time, as it is done already"
    if seconds:
        return f"about {duration(runs * seconds)}"
    return f"about as long as {counted(max(1, round(runs)), 'run')} of this workflow"
