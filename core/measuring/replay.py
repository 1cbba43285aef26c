"""Running a reference model and candidates, and comparing their predictions and results."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..base.errors import Message, WeightpressError
from ..base.sizes import format_size
from ..base.text import counted, some
from ..calibration.mark import calibrated_runs, mark_in
from ..calibration.probes import main_outputs
from ..calibration.prompts import digest_of, prompts_of
from ..weights.plan import MeasuredOutput
from .candidates import Candidate
from .result import CandidateResult, Measurement

ALL_SEEN = "Every prompt is one that a candidate was calibrated on, which would flatter it."


class Prediction(NamedTuple):
    prompts: Sequence[str]
    """The digest of the prompt of each item in the call's batch."""
    outputs: Sequence[Tensor]
    seconds: float
    negatives: Collection[str] = ()
    """Those of the prompts that the sampler marks as negative."""

    def unseen(self, seen: Collection[str]) -> Sequence[Tensor]:
        """The outputs without the batch's items that have one of these prompts."""
        items = [index for index, prompt in enumerate(self.prompts) if prompt not in seen]
        if len(items) == len(self.prompts):
            return self.outputs
        return [
            out[items] for out in self.outputs if items and out.shape[:1] == (len(self.prompts),)
        ]


class Finished(NamedTuple):
    """The result of a whole run, such as a sampled latent."""

    result: Tensor
    positives: Collection[str]
    """The digests of the run's prompts, apart from the negative ones."""
    negatives: Collection[str]


class Outcome(NamedTuple):
    """What one model gave for the single calls, and for the whole runs if there are any."""

    predictions: Sequence[Prediction]
    finished: Sequence[Finished] = ()


def finish(model: Module, run: Callable[[], Tensor]) -> Finished:
    """Make a whole run, which calls ``model``, and note the prompts that it uses."""
    prompts: set[str] = set()
    negatives: set[str] = set()

    def before(module: Module, arguments: Any, options: Any) -> None:
        digests = [digest_of(prompt) for prompt in prompts_of((arguments, options))]
        prompts.update(digests)
        negatives.update(_negatives(digests, options))

    with torch.no_grad(), model.register_forward_pre_hook(before, with_kwargs=True):
        result = run()
    if not (isinstance(result, Tensor) and result.is_floating_point() and prompts):
        cause = "The run must call the model, and return a floating-point tensor."
        raise WeightpressError(cause, "Correct the function in runs.")
    return Finished(result.to("cpu", torch.float32, copy=True), prompts - negatives, negatives)


def predict(model: Module, calls: Iterable[Callable[[], object]]) -> list[Prediction]:
    """Make each call, which must run ``model``, and return what the model gave, in main memory."""
    prompts: list[str] = []
    negatives: list[str] = []
    outputs: list[Tensor] = []

    def before(module: Module, arguments: Any, options: Any) -> None:
        digests = [digest_of(prompt) for prompt in prompts_of((arguments, options))]
        prompts.extend(digests)
        negatives.extend(_negatives(digests, options))

    def after(module: Module, arguments: Any, result: Any) -> None:
        # Copying the result also waits for the GPU, so the time is that of the whole call.
        outputs.extend(out.to("cpu", torch.float32, copy=True) for out in main_outputs(result))

    predictions = []
    with (
        torch.no_grad(),
        model.register_forward_pre_hook(before, with_kwargs=True),
        model.register_forward_hook(after),
    ):
        for call in calls:
            started = time.perf_counter()
            call()
            seconds = time.perf_counter() - started
            predictions.append(Prediction(tuple(prompts), tuple(outputs), seconds, set(negatives)))
            prompts.clear()
            negatives.clear()
            outputs.clear()
    return predictions


def _negatives(prompts: Sequence[str], options: Any) -> list[str]:
    """ComfyUI splits a batch into equal parts, and marks those of the negative prompt with a 1."""
    marks = (options.get("transformer_options") or {}).get("cond_or_uncond")
    if not marks:
        return []
    return [one for n, one in enumerate(prompts) if marks[n * len(marks) // len(prompts)] == 1]


def measure_candidates(
    reference: Outcome,
    candidates: Sequence[Candidate],
    run: Callable[[Candidate], Outcome],
    run_on: str,
    steps: int | None = None,
) -> Measurement:
    """Compare what ``run`` gives with each candidate in turn to the outcome of the reference.

    ``steps`` is the number of sampling steps that the calls make up. Without it, no time is given.
    """
    exact = reference.predictions
    outputs = [*(call.outputs for call in exact), *([one.result] for one in reference.finished)]
    if not all(0 < _energy(tensors) < math.inf for tensors in outputs):
        cause = "The reference model gives no floating-point output, or zeros, NaN or infinity."
        raise WeightpressError(cause, "Check that it works, in BF16 or FP32.")
    marks = filter(None, (mark_in(candidate.plan.metadata) for candidate in candidates))
    seen = {prompt for mark in marks for prompt in mark.prompts}
    unseen = [index for index, call in enumerate(exact) if _energy(call.unseen(seen))]
    new_runs = _new_runs(reference.finished, seen)
    if not unseen or (reference.finished and not new_runs):
        raise WeightpressError(ALL_SEEN, "Measure with another prompt; a new seed is not enough.")
    notes = _repeated_prompt_notes(exact, seen)
    exact_results = [reference.finished[index].result for index in new_runs]
    if steps and any(candidate.given.is_gguf for candidate in candidates):
        cause = "GGUF candidates are decoded before they run, so they have no time per step."
        notes.append(Message(cause, is_note=True))
    results = []
    for number, candidate in enumerate(candidates, 1):
        if candidate.changed:
            notes.append(_fine_tune_warning(candidate))
        predictions, finished = _run_within_memory(run, candidate)
        squares = [_squared_error(predictions[index], exact[index], seen) for index in unseen]
        error = math.sqrt(sum(squares) / len(squares))
        own_results = [finished[index].result for index in new_runs]
        finished_error = _finished_error(own_results, exact_results)
        checkpoint = candidate.given
        is_finite = math.isfinite(error + (finished_error or 0))
        if is_finite:
            figure = MeasuredOutput(error, len(unseen), run_on, finished_error)
            checkpoint = replace(checkpoint, measured=(candidate.plan, figure))
        else:
            cause = f"{candidate.name} predicts NaN or infinity."
            notes.append(Message(cause, "Do not use it."))
        is_timed = not candidate.given.is_gguf
        results.append(
            CandidateResult(
                name=candidate.name,
                bytes=candidate.bytes,
                error=error if math.isfinite(error) else None,
                seconds_per_step=_seconds_per_step(predictions, steps if is_timed else None),
                calibrated_runs=calibrated_runs(candidate.plan),
                checkpoint=checkpoint,
                number=number,
                finished_error=finished_error if is_finite else None,
                finished=own_results,
            )
        )
    seconds = _seconds_per_step(exact, steps)
    return Measurement(results, len(unseen), run_on, seconds, notes, exact_results)


def _new_runs(runs: Sequence[Finished], seen: Collection[str]) -> list[int]:
    """The indexes of the runs with a new positive prompt or, if none has one, a new negative."""
    positive = [n for n, run in enumerate(runs) if any(p not in seen for p in run.positives)]
    negative = [n for n, run in enumerate(runs) if any(p not in seen for p in run.negatives)]
    return positive or negative


def _finished_error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float | None:
    squares = [_energy([a - b]) / _energy([b]) for a, b in zip(results, exact, strict=True)]
    return math.sqrt(sum(squares) / len(squares)) if squares else None


def _repeated_prompt_notes(exact: Sequence[Prediction], seen: set[str]) -> list[Message]:
    repeated = seen.intersection(prompt for call in exact for prompt in call.prompts)
    if not repeated:
        return []
    cause = f"A calibration had seen {counted(len(repeated), 'prompt')}, which did not count."
    notes = [Message(cause, is_note=True)]
    if all(one in seen or one in call.negatives for call in exact for one in call.prompts):
        cause = (
            "Only the negative prompt is new to the calibration, so these figures say little "
            "about your images."
        )
        notes.append(Message(cause, "Measure with another positive prompt."))
    return notes


def _fine_tune_warning(candidate: Candidate) -> Message:
    cause = (
        f"{candidate.name} was made from other weights than the reference's, as a fine-tune or a "
        f"merge is: {some(candidate.changed)} differ by more than rounding. That counts as error."
    )
    return Message(cause, "Use the model that it was made from as the reference.")


def _run_within_memory(run: Callable[[Candidate], Outcome], candidate: Candidate) -> Outcome:
    try:
        return run(candidate)
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        is_full = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
        if not is_full and "DefaultCPUAllocator" not in str(error):
            raise
    # This is outside the handler, whose traceback would keep the candidate's tensors alive.
    gc.collect()
    raise too_large(candidate)


def too_large(candidate: Candidate) -> WeightpressError:
    cause = f"{candidate.name} ({format_size(candidate.bytes)}) does not fit in the free memory."
    return WeightpressError(cause, "Close other programs, or leave that candidate out.")


def _energy(tensors: Iterable[Tensor]) -> float:
    return sum(float(tensor.double().square().sum()) for tensor in tensors)


def _squared_error(prediction: Prediction, exact: Prediction, seen: Collection[str]) -> float:
    # A candidate may cast its prompts to another dtype, so the reference's digests are used.
    ours, theirs = exact._replace(outputs=prediction.outputs).unseen(seen), exact.unseen(seen)
    return _energy(a - b for a, b in zip(ours, theirs, strict=True)) / _energy(theirs)


def _seconds_per_step(predictions: Sequence[Prediction], steps: int | None) -> float | None:
    return sum(prediction.seconds for prediction in predictions) / steps if steps else None
