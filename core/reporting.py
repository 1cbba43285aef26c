"""Making a report from a plan, and from what was measured as it was carried out."""

from __future__ import annotations

from collections.abc import Mapping

from ..kernels.numbers import Loss
from .checkpoint import Checkpoint
from .computed import Decoded, Survival, is_patched
from .conventions.writer import Entry
from .families import family_of, is_text_encoder
from .messages import Message, counted
from .output import Output
from .report import LoraReport, Report, TensorReport
from .stream import Measured
from .support import native_gpus
from .weights import Encoded

_AMAX_TOLERANCE = 1 + 2**-7
"""An amax measured before the model was rounded to BF16 may be one step too low."""
_MOSTLY = 0.8
"""With less of a LoRA left than this, the report warns."""


def report_of(checkpoint: Checkpoint, output: Output, measured: Mapping[str, Measured]) -> Report:
    entries = [entry for file in output.files for entry in file.entries]
    total = sum((result.loss for result in measured.values()), Loss())
    lora = _lora_report(entries, measured)
    return Report(
        input=checkpoint.container.path,
        output=output.path,
        files=output.paths,
        input_bytes=checkpoint.container.size,
        output_bytes=output.size,
        tensors=[_tensor_report(checkpoint, entry, measured) for entry in entries],
        notes=[*checkpoint.notes, *_clipped(entries, measured), *_faded(lora)],
        architecture=family.name if (family := family_of(checkpoint.weights)) else None,
        error=total.relative if measured else None,
        lora=lora,
        oldest_comfyui=output.oldest_comfyui,
        native_gpus=native_gpus(
            {entry.weight.format for entry in entries}, is_text_encoder(checkpoint.weights)
        ),
    )


def _lora_report(entries: list[Entry], measured: Mapping[str, Measured]) -> LoraReport | None:
    names = [entry.name for entry in entries if is_patched(entry.weight)]
    total = sum((measured[name].survival for name in names if name in measured), Survival())
    return LoraReport(len(names), total.share, total.noise) if names else None


def _faded(lora: LoraReport | None) -> list[Message]:
    if lora is None or lora.survives is None or lora.survives >= _MOSTLY:
        return []
    return [
        Message(
            f"Only {max(lora.survives, 0):.0%} of the LoRA survives: weights round back to "
            "the values that they had.",
            "Start from the unquantized model, choose a format with more bits, or load the LoRA "
            "beside the model.",
        )
    ]


def _tensor_report(
    checkpoint: Checkpoint, entry: Entry, measured: Mapping[str, Measured]
) -> TensorReport:
    name, weight = entry.name, entry.weight
    source = checkpoint.weights.get(name, weight).original.format
    return TensorReport(
        name=name,
        shape=weight.shape,
        source_format=source.was if isinstance(source, Decoded) else source.name,
        format=weight.format.name,
        bytes=entry.nbytes,
        converted=isinstance(weight, Encoded),
        error=measured[name].loss.relative if name in measured else None,
        reason=checkpoint.reasons.get(name, ""),
        lora_survives=measured[name].survival.share if name in measured else None,
    )


def _clipped(entries: list[Entry], measured: Mapping[str, Measured]) -> list[Message]:
    excess = {
        name: measured[name].amax / entry.weight.amax
        for entry in entries
        if isinstance(entry.weight, Encoded) and entry.weight.amax
        if (name := entry.name) in measured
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
