"""The step that merges a LoRA."""

from __future__ import annotations

from dataclasses import replace

from ..base.errors import PathLike
from ..checkpoint import Checkpoint, Step, StepContext
from ..disk.reader import InputFile
from ..disk.tensors import FileTensor
from ..lora.apply import Lora, Matched, open_lora, refuse_lora
from ..weights.plan import MergedLora, Plan


def apply_lora(
    checkpoint: Checkpoint, path: PathLike, strength: float = 1.0, *, lora_partial: bool = False
) -> Checkpoint:
    """Merge a LoRA of any kind that ComfyUI loads into the model. No weights are read yet.

    The sum stays in float32 through further LoRAs and into ``quantize``. If it is saved with no
    further step, each tensor keeps its dtype, and one that was quantized becomes BF16. Every key of
    the LoRA must fit a layer of the model. With ``lora_partial``, the others only give a warning.
    """
    refuse_lora(checkpoint.opened)
    return checkpoint.then(_MergeLora(open_lora(path, strength, lora_partial)))


class _MergeLora(Step[Matched]):
    def __init__(self, lora: Lora) -> None:
        self._lora = lora
        self.reads = lora.paths
        files = [*lora.container.files, *([InputFile.at(lora.config.path)] if lora.config else [])]
        contents = [FileTensor("U8", (file.size,), file, 0) for file in files]
        self._merged = MergedLora(float(lora.strength), contents)

    def match(self, plan: Plan) -> Matched:
        return self._lora.matched_to(plan)

    def apply(self, plan: Plan, context: StepContext) -> Plan:
        merged = self._lora.merged_into(plan, self.matched(plan))
        return replace(merged, loras=(*plan.loras, self._merged))
