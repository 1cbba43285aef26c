"""A small torch model with correlated inputs, to calibrate and to measure."""

import torch

import weightpress as wp

WIDTH = 320  # Not whole blocks, and rotated in runs of 64.


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x, gain):
        normed = torch.nn.functional.layer_norm(x, [WIDTH])
        x += gain * self.out(self.q(normed) + self.k(normed).tanh())  # In place, as ComfyUI's are.
        return x


class Model(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = torch.nn.ModuleList([Block(), Block(), Block()])
        self.bfloat16().float()

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x.clone(), 3.0), gain=0.1)  # The last never runs.


def inputs(seed, rows=1500):
    """Channels of unequal size that move together."""
    mixing = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(99))
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 12, generator=random) @ mixing + torch.randn(
        rows, WIDTH, generator=random
    )
    return x * torch.linspace(0.3, 2, WIDTH)


def record(model, *batches, **options):
    recorder = wp.Recorder(model, **options)
    for batch in batches:
        with torch.inference_mode(), recorder.recording():
            model(batch)
    return recorder


def has_hooks(model):
    parts = list(model.modules())
    return any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in parts)
