"""A trained diffusion model that is small enough to sample on a CPU.

It is a UNet, and weightpress quantizes only linear layers. So each large convolution is rewritten
as a linear layer over image patches, which computes the same result.
"""

from __future__ import annotations

import diffusers
import torch
from torch import Tensor, nn

import weightpress as wp

REPOSITORY = "google/ddpm-cifar10-32"
STEPS = 10
RUNS = 6
"""A calibration samples this many images."""
_FIRST_CALIBRATION_SEED = 1000
"""The images to judge by have the seeds below this."""


class PatchLinear(nn.Module):
    """A convolution, computed as a linear layer."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.side, self.stride = convolution.kernel_size[0], convolution.stride[0]
        self.padding = int(convolution.padding[0])
        weight = convolution.weight.detach().flatten(1)
        self.linear = nn.Linear(weight.shape[1], len(weight), device="meta")
        self.linear.weight, self.linear.bias = nn.Parameter(weight), convolution.bias

    def forward(self, x: Tensor) -> Tensor:
        padded = nn.functional.pad(x, [self.padding] * 4)
        patches = padded.unfold(2, self.side, self.stride).unfold(3, self.side, self.stride)
        return self.linear(patches.permute(0, 2, 3, 1, 4, 5).flatten(3)).permute(0, 3, 1, 2)


class Unlisted(nn.Module):
    """A linear layer that weightpress does not see as one, so that the files need not hold it."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.matrix, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.matrix, self.bias)


class Diffusion:
    """The model with 73 linear layers: the large convolutions, and those of the attention."""

    def __init__(self) -> None:
        self.model = diffusers.UNet2DModel.from_pretrained(REPOSITORY).bfloat16().float().eval()
        self.scheduler = diffusers.DDIMScheduler.from_pretrained(REPOSITORY)
        self.scheduler.set_timesteps(STEPS)
        for name, part in list(self.model.named_modules()):
            if isinstance(part, nn.Conv2d) and _is_large(part):
                self.model.set_submodule(name, PatchLinear(part))
            elif isinstance(part, nn.Linear) and "time_emb" in name:
                self.model.set_submodule(name, Unlisted(part))
        self.model.eval()
        self.weights = {
            f"{name}.weight": part.weight.detach().bfloat16()
            for name, part in self.model.named_modules()
            if isinstance(part, nn.Linear)
        }

    def sample(self, seed: int, calls: list[tuple[Tensor, Tensor]] | None = None) -> Tensor:
        """An image with values from -1 to 1. The model's arguments are added to ``calls``."""
        x = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
        for timestep in self.scheduler.timesteps:
            if calls is not None:
                calls.append((x, timestep))
            with torch.no_grad():
                x = self.scheduler.step(self.model(x, timestep).sample, timestep, x).prev_sample
        return x[0].clamp(-1, 1)

    def calibrate(self, runs: int = RUNS) -> wp.Calibration:
        recorder = wp.Recorder(self.model)
        for run in range(runs):
            with recorder.recording():
                self.sample(_FIRST_CALIBRATION_SEED + run)
        return recorder.snapshot()


def _is_large(convolution: nn.Conv2d) -> bool:
    return convolution.out_channels >= 128 and convolution.weight[0].numel() % 256 == 0
