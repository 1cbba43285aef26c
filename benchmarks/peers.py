"""The programs that weightpress is timed against.

Run ``python peers.py NAME ARGUMENTS``, with the name of a function below.
"""

from __future__ import annotations

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from timing import files_of

_PIECE = 1 << 20
_FLUSH_BYTES = 64 << 20


def copy(source: str, target: str) -> None:
    """Copy the file as the system does. On Linux, the data never leaves the kernel."""
    shutil.copyfile(source, target)


def floor(source: str, target: str, size: str) -> None:
    """Read a file or a folder while writing and flushing ``size`` bytes, with no arithmetic.

    It goes through the page cache, as most programs do. It frees that cache behind it, because
    that can halve its time.
    """

    def forget(descriptor: int, end: int = 0) -> None:
        if sys.platform == "linux":
            os.posix_fadvise(descriptor, 0, end, os.POSIX_FADV_DONTNEED)

    def read() -> None:
        buffer = bytearray(_PIECE)
        for path in files_of(Path(source)):
            with open(path, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    if file.tell() % _FLUSH_BYTES == 0:
                        forget(file.fileno(), file.tell())

    def flush() -> None:
        os.fsync(file.fileno())
        forget(file.fileno())

    piece = os.urandom(_PIECE)
    with open(target, "wb", buffering=0) as file, ThreadPoolExecutor(2) as threads:
        reading, flushing = threads.submit(read), None
        for start in range(0, int(size), _PIECE):
            file.write(memoryview(piece)[: int(size) - start])
            if start % _FLUSH_BYTES == 0 and (flushing is None or flushing.done()):
                flushing = threads.submit(flush)
        reading.result()


def llama_cpp(source: str, format: str, library: str) -> None:
    """Encode each layer with llama.cpp's encoder on every core. Nothing is saved."""
    from llama_cpp import LlamaCpp
    from safetensors import safe_open

    peer, cores = LlamaCpp(library), os.cpu_count() or 1
    with safe_open(source, "pt") as file, ThreadPoolExecutor(cores) as threads:
        for name in file.keys():  # noqa: SIM118
            if "_blocks." in name and name.endswith(".weight"):
                parts = file.get_tensor(name).chunk(8 * cores)
                list(threads.map(lambda rows: peer.encode(rows.float().numpy(), format), parts))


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
    globals()[sys.argv[1]](*sys.argv[2:])
