"""What the parts of ``gpu.py`` share: a table of results, and a model to calibrate."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from models import write_model
from torch import Tensor

import weightpress as wp


class Table:
    """A Markdown table that is printed row by row, and goes on after a row fails."""

    def __init__(self, *heads: str) -> None:
        self.failed = False
        print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|", flush=True)

    def add(self, name: str, measure: Callable[..., Sequence[str]], *arguments: object) -> None:
        """Print a row of the cells that ``measure(*arguments)`` returns."""
        try:
            cells = measure(*arguments)
        except Exception as error:
            traceback.print_exc()
            self.failed, cells = True, [f"FAILED with {type(error).__name__}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def write_layers(path: Path, count: int, shape: tuple[int, int]) -> Path:
    """Write a BF16 file of ``count`` random linear layers."""
    write_model(path, {f"blocks.{number}.fc.weight": shape for number in range(count)})
    return path


class Layers(torch.nn.Module):
    """The model of a file from ``write_layers``, in float32 on the CPU."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        weights = wp.load_safetensors(path, dtype=torch.float32)
        rows, self.columns = weights["blocks.0.fc.weight"].shape
        self.blocks = torch.nn.ModuleList(
            torch.nn.ModuleDict({"fc": torch.nn.Linear(self.columns, rows, bias=False)})
            for _ in weights
        )
        self.load_state_dict(weights)
        self.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        # Each layer gets its own input, or a calibration would share one Hessian among them.
        return sum(block.fc(x.roll(number, 1)) for number, block in enumerate(self.blocks))

    def tokens(self, seed: int) -> Tensor:
        """Return inputs that BF16 holds exactly, with a few large channels, as real ones have."""
        x = torch.randn(256, self.columns, generator=torch.Generator().manual_seed(seed))
        x[:, ::100] *= 20
        return x.bfloat16().float()

    def calibration(self) -> wp.Calibration:
        """Record a few runs. Their seeds start at 1, which leaves seed 0 for a measurement."""
        recorder = wp.Recorder(self, probes=0)
        for seed in range(1, 5):
            with recorder.recording():
                self(self.tokens(seed))
        return recorder.snapshot()
