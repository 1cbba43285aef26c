"""What weightpress is timed against: ``python peers.py copy|torch IN OUT``, or kitchen."""

from __future__ import annotations

import shutil
import sys


def copy(source: str, target: str) -> None:
    """The system's own way, which on Linux never leaves the kernel."""
    shutil.copyfile(source, target)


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


def kitchen(source: str, format: str) -> None:
    """comfy-kitchen's CPU kernels, a layer at a time. It has no writer, so it is spared that."""
    from kitchen import encode
    from safetensors import safe_open

    with safe_open(source, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            if "_blocks." in name and name.endswith(".weight"):
                encode(file.get_tensor(name), format)


if __name__ == "__main__":
    {"copy": copy, "torch": load_everything, "kitchen": kitchen}[sys.argv[1]](*sys.argv[2:])
