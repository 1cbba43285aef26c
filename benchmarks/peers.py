"""What weightpress is timed against: ``python peers.py copy|torch IN OUT``."""

from __future__ import annotations

import sys


def copy(source: str, target: str) -> None:
    buffer = bytearray(1 << 20)
    with open(source, "rb", buffering=0) as reader, open(target, "wb") as writer:
        while count := reader.readinto(buffer):
            writer.write(memoryview(buffer)[:count])


def load_everything(source: str, target: str) -> None:
    """The usual one-off script, on the layers that weightpress converts."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(source)
    for name, weight in list(tensors.items()):
        if "_blocks." in name and weight.ndim == 2:
            scale = weight.abs().max().float() / 448
            tensors[name] = (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = scale
    save_file(tensors, target)


if __name__ == "__main__":
    {"copy": copy, "torch": load_everything}[sys.argv[1]](*sys.argv[2:])
