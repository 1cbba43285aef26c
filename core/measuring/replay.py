"""Replaying calls on a reference model and on candidates, and comparing their predictions."""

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
    exact: Sequence[Prediction],
    candidates: Sequence[Candidate],
    run: Callable[[Candidate], Sequence[Prediction]],
    run_on: str,
    steps: int | None = None,
) -> Measurement:
    """Compare what ``run`` predicts with each candidate in turn to the ``exact`` predictions.

    ``steps`` is the number of sampling steps that the calls make up. Without it, no time is given.
    """
    if not all(0 < _energy(call.outputs) < math.inf for call in exact):
        cause = "The reference model gives no floating-point output, or zeros, NaN or infinity."
        raise WeightpressError(cause, "Check that it works, in BF16 or FP32.")
    marks = filter(None, (mark_in(candidate.plan.metadata) for candidate in candidates))
    seen = {prompt for mark in marks for prompt in mark.prompts}
    unseen = [index for index, call in enumerate(exact) if _energy(call.unseen(seen))]
    if not unseen:
        cause = "Every prompt is one that a candidate was calibrated on, which would flatter it."
        raise WeightpressError(cause, "Measure with another prompt; a new seed is not enough.")
    notes = []
    if repeated := seen.intersection(prompt for call in exact for prompt in call.prompts):
        cause = f"A calibration had seen {counted(len(repeated), 'prompt')}, which did not count."
        notes.append(Message(cause, is_note=True))
        if all(one in seen or one in call.negatives for call in exact for one in call.prompts):
            cause = (
                "Only the negative prompt is new to the calibration, so these figures say little "
                "about your images."
            )
            notes.append(Message(cause, "Measure with another positive prompt."))
    if steps and any(candidate.given.is_gguf for candidate in candidates):
        cause = "GGUF candidates are decoded before they run, so they have no time per step."
        notes.append(Message(cause, is_note=True))
    results = []
    for number, candidate in enumerate(candidates, 1):
        if candidate.changed:
            notes.append(_fine_tune_warning(candidate))
        predictions = _run_within_memory(run, candidate)
        squares = [_squared_error(predictions[index], exact[index], seen) for index in unseen]
        error = math.sqrt(sum(squares) / len(squares))
        checkpoint = candidate.given
        if math.isfinite(error):
            figure = MeasuredOutput(error, len(unseen), run_on)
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
            )
        )
    return Measurement(results, len(unseen), run_on, _seconds_per_step(exact, steps), notes)


def _fine_tune_warning(candidate: Candidate) -> Message:
    cause = (
        f"{candidate.name} was made from other weights than the reference's, as a fine-tune or a "
        f"merge is: {some(candidate.changed)} differ by more than rounding. That counts as error."
    )
    return Message(cause, "Use the model that it was made from as the reference.")


def _run_within_memory(
    run: Callable[[Candidate], Sequence[Prediction]], candidate: Candidate
) -> Sequence[Prediction]:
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
