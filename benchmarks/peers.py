"""The programs that weightpress is timed against.

Run ``python peers.py copy IN OUT``, ``python peers.py torch IN OUT`` or
``python peers.py kitchen IN FORMAT``.
"""

from __future__ import annotations

import shutil
import sys


def copy(source: str, target: str) -> None:
    """Copy the file as the system does. On Linux, the data never leaves the kernel."""
    shutil.copyfile(source, target)


def load_everything(source: str, target: str) -> None:
    """Convert to FP8 as a typical script does: load all tensors, convert them, and save."""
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
    """Encode each layer with comfy-kitchen's CPU kernels. Nothing is saved: it has no writer."""
    from kitchen import encode
    from safetensors import safe_open

    with safe_open(source, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            if "_blocks." in name and name.endswith(".weight"):
                encode(file.get_tensor(name), format)


if __name__ == "__main__":
    {"copy": copy, "torch": load_everything, "kitchen": kitchen}[sys.argv[1]](*sys.argv[2:])
