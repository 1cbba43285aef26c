"""Making a report from a plan, and from what was measured as it was carried out."""

from __future__ import annotations

from collections.abc import Mapping

from ...kernels.numbers import Loss
from ..architectures.families import family_of, is_text_encoder
from ..base.errors import Message
from ..base.text import counted
from ..calibration.mark import calibrated_runs
from ..conventions.writer import Entry
from ..formats.typical import typical_weight_error
from ..hardware.gpus import native_gpus
from ..output.files import Output
from ..saving.stats import EncodingStats, LayerStats, LoraSurvival
from ..weights.computed import Decoded, is_patched
from ..weights.encoded import Encoded
from ..weights.not_finite import not_finite_warning
from ..weights.plan import Plan
from .report import LoraReport, Report, TensorReport

_AMAX_TOLERANCE = 1 + 2**-7
"""An amax that was measured before the model was rounded to BF16 can be one BF16 step too low."""
_LEAST_LORA_SURVIVAL = 0.8
"""The report warns if a smaller share of a LoRA than this survives rounding."""


def report_of(output: Output, stats: EncodingStats | None = None) -> Report:
    """The report for an output, without timing. A dry run has no ``stats``."""
    plan, measured = output.layout.plan, stats.layers if stats else {}
    notes = [*plan.notes]
    if stats and stats.not_finite:
        notes.append(not_finite_warning(stats.not_finite, plan.container.path))
    entries = [entry for file in output.files for entry in file.entries]
    total = sum((result.loss for result in measured.values()), Loss())
    lora = _lora_report(entries, measured)
    family = family_of(plan.weights)
    formats = {entry.weight.format for entry in entries}
    typical = {format.name: typical_weight_error(format) for format in formats}
    return Report(
        input=plan.container.path,
        output=output.path,
        files=output.paths,
        input_bytes=plan.container.size,
        output_bytes=output.size,
        tensors=[_tensor_report(plan, entry, measured) for entry in entries],
        notes=[*notes, *_clipping_notes(entries, measured), *_lora_loss_notes(lora)],
        architecture=family.name if family else None,
        error=total.relative if measured else None,
        typical_errors={name: error for name, error in sorted(typical.items()) if error},
        lora=lora,
        calibrated_runs=calibrated_runs(plan),
        output_error=plan.output_error,
        loader=output.layout.verdict,
        oldest_comfyui=output.layout.oldest_comfyui,
        native_gpus=native_gpus(formats, is_text_encoder(plan.weights)),
    )


def _lora_report(entries: list[Entry], measured: Mapping[str, LayerStats]) -> LoraReport | None:
    names = [entry.name for entry in entries if is_patched(entry.weight)]
    total = sum((measured[name].survival for name in names if name in measured), LoraSurvival())
    return LoraReport(len(names), total.share, total.noise) if names else None


def _lora_loss_notes(lora: LoraReport | None) -> list[Message]:
    if lora is None or lora.survives is None or lora.survives >= _LEAST_LORA_SURVIVAL:
        return []
    return [
        Message(
            f"Only {max(lora.survives, 0):.0%} of the LoRA survives: weights round back to "
            "the values that they had.",
            "Start from the unquantized model, choose a format with more bits, or load the LoRA "
            "beside the model.",
        )
    ]


def _tensor_report(plan: Plan, entry: Entry, measured: Mapping[str, LayerStats]) -> TensorReport:
    name, weight = entry.name, entry.weight
    source = plan.weights.get(name, weight).original.format
    figures = measured.get(name)
    return TensorReport(
        name=name,
        shape=weight.shape,
        source_format=source.was if isinstance(source, Decoded) else source.name,
        format=weight.format.name,
        bytes=entry.nbytes,
        converted=isinstance(weight, Encoded),
        error=figures.loss.relative if figures else None,
        reason=plan.reasons.get(name, ""),
        lora_survives=figures.survival.share if figures else None,
    )


def _clipping_notes(entries: list[Entry], measured: Mapping[str, LayerStats]) -> list[Message]:
    """A warning about the layers whose values exceed the amax that an artefact gave."""
    excess = {
        entry.name: measured[entry.name].amax / entry.weight.amax
        for entry in entries
        if isinstance(entry.weight, Encoded) and entry.weight.amax and entry.name in measured
    }
    clipped = [name for name, ratio in excess.items() if ratio > _AMAX_TOLERANCE]
    if not clipped:
        return []
    worst = max(clipped, key=excess.__getitem__)
    cause = (
        f"The weights of {counted(len(clipped), 'layer')} exceed the artefact's amax and were "
        f"clipped; in {worst} they reach {excess[worst]:.3g} times that."
    )
    return [Message(cause, "Check that the artefact was made from this checkpoint.")]
