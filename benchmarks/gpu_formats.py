"""Check the as-run error of each of ComfyUI's formats against comfy-kitchen's kernels.

``gpu.py`` runs this. It writes a file of one layer in each format, with and without a calibration.
comfy-kitchen multiplies the layer on the GPU, and ``measure`` predicts that error on the CPU.
"""

from __future__ import annotations

import argparse
import logging
import math
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from comfy_kitchen import registry
from comfy_kitchen.exceptions import NoCapableBackendError
from gpu_kitchen import KitchenLayer, backends_in, logged
from gpu_shared import Layers, Table, write_layers

import weightpress as wp
from weightpress.core.formats import FORMATS, is_gguf
from weightpress.core.hardware.gpus import nvidia_gpu

LAYER = "blocks.0.fc."
TOLERANCE = 0.03
"""The errors may differ by this share, as a value between two codes may round either way."""
ROUNDING_ERROR = 0.005
"""comfy-kitchen rounds to BF16 several times. That may add an independent error of this size."""


def errors_agree(ours: float, theirs: float) -> bool:
    return (1 - TOLERANCE) * ours <= theirs <= (1 + TOLERANCE) * math.hypot(ours, ROUNDING_ERROR)


class Check:
    """Runs one layer in any format, and keeps count of what it finds."""

    def __init__(self, folder: Path, rehearse: bool) -> None:
        if rehearse:  # Eager code multiplies in all the formats, as a GPU does only from SM 10.0.
            self.device, self.capability, shape = "cpu", (10, 0), (128, 256)
            self.gpu = nvidia_gpu("The CPU", self.capability)._replace(int4_as_int8=False)
        else:
            self.device, self.capability = "cuda", torch.cuda.get_device_capability()
            has_kernels, shape = registry.is_available("cuda"), (3072, 3072)
            self.gpu = nvidia_gpu(torch.cuda.get_device_name(), self.capability, has_kernels)
        self.dtype = torch.bfloat16 if self.capability >= (8, 0) else torch.float16
        self.source = write_layers(folder / "layer.safetensors", 1, shape)
        self.model, self.shape = Layers(self.source), shape
        self.mismatches = 0
        self.backends: set[str] = set()

    def row(self, format: str, options: dict[str, object]) -> list[str]:
        planned = wp.quantize(wp.load(self.source), format, preset="all", **options)
        path = self.source.with_name("quantized.safetensors")
        wp.save(planned, path, backend="numba", overwrite=True)
        tensors = wp.load_safetensors(path, self.device)
        layer = KitchenLayer({n.removeprefix(LAYER): t for n, t in tensors.items()}, self.shape)
        if not layer.is_known:
            return ["not run: this comfy-kitchen lacks the format"]
        x = self.model.tokens(0)
        try:
            with logged() as records:
                output = layer.multiply(x.to(self.device, self.dtype), self.capability)
        except NoCapableBackendError as error:
            return [f"not run: {error}"]
        exact = self.model(x)
        theirs = float((output.float().cpu() - exact).norm() / exact.norm())
        ours, weights_only = (
            wp.measure(self.model, x, path, gpu=self.gpu, round_inputs=rounds).candidates[0].error
            for rounds in (True, False)
        )
        agrees = errors_agree(ours, theirs)
        self.mismatches += not agrees
        self.backends |= backends_in(records)
        notes = [record.getMessage() for record in records if record.levelno >= logging.WARNING]
        if not layer.is_native(self.capability):
            notes.append("this GPU has no matmul in the format")
        return [
            "agrees" if agrees else "MISMATCH",
            *(f"{error:.3%}" for error in (theirs, ours, weights_only)),
            ", ".join(sorted(backends_in(records))),
            " ".join("; ".join(notes).split()),
        ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    registry.disable("triton")  # ComfyUI does the same by default.
    with tempfile.TemporaryDirectory(dir=".") as folder:
        check = Check(Path(folder), rehearse)
        print(f"{check.gpu.name} runs comfy-kitchen {version('comfy-kitchen')}", end=" ")
        print(f"with torch {torch.__version__}.\n")
        heads = "comfy-kitchen", "ours, as run", "ours, weights only", "its backends", "notes"
        table = Table("format", "verdict", *heads)
        calibration = check.model.calibration()
        table.add("fp8, fp8_matmul", check.row, "fp8", {"fp8_matmul": True})
        for format in (name for name in FORMATS if not is_gguf(name)):
            table.add(format, check.row, format, {})
            table.add(f"{format}, calibrated", check.row, format, {"calibration": calibration})
    if (needed := "eager" if rehearse else "cuda") not in check.backends:
        reason = registry.list_backends()[needed]["unavailable_reason"] or "it took no call"
        print(f"\nFAILED: comfy-kitchen's {needed} backend was not checked ({reason}).")
        return 1
    return int(table.failed or check.mismatches > 0)


if __name__ == "__main__":
    sys.exit(main())
