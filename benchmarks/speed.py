"""Measure the time and peak memory of weightpress, a plain copy and other converters.

    python benchmarks/speed.py --size 4 --repeat 3

Every run is a fresh process, and its start-up counts. The input is in the page cache, unless
``--cold`` is given. For every program, the clock stops when the output is on the disk. Running all
the other converters takes an hour, so choose among them with ``--rows``.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

from timing import Run, evict, flush, measure, remove, warm

HERE = Path(__file__).resolve().parent
WEIGHTPRESS = [sys.executable, HERE.parent]
PEERS = [sys.executable, HERE / "peers.py"]
FORMATS = ["fp8", "int8", "int8-convrot", "mxfp8", "nvfp4", "w4a8", "w4a4", "w6a8", "w3a8", "w5a8"]
CTQ = {"fp8": "", "int8": "--int8 --scaling_mode row", "mxfp8": "--mxfp8", "nvfp4": "--nvfp4"}
CTQ["int8-convrot"] = f"{CTQ['int8']} --convrot"
OUTER = ["img_in", "txt_in", "time_in", "final_layer"]
"""The layers that every tool is told to keep. All other matrices are quantized."""
Case = tuple[list[object], Path]


def make_model(path: Path, size: int) -> None:
    from models import flux_shapes, write_model

    write_model(path, flux_shapes(size))


def prepare_model(path: Path, gigabytes: float) -> None:
    # Another process writes it, because a command that this one starts inherits its peak memory.
    maker = multiprocessing.Process(target=make_model, args=(path, int(gigabytes * 1e9)))
    maker.start()
    maker.join()
    flush(path)


def interleave(
    cases: dict[str, Case], output: Path, repeat: int, cold: bool = False
) -> dict[str, list[Run]]:
    """Run all cases in turn, ``repeat`` times, and return the runs of each.

    Other converters take minutes, so they run only in the first round. That round also measures the
    error of each output that is clearly smaller than its input.
    """
    runs: dict[str, list[Run]] = {row: [] for row in cases}
    for round in range(repeat):
        for row, (command, source) in cases.items():
            if round > 0 and command[:2] != WEIGHTPRESS and row != "copy":
                continue
            if cold:
                evict(source)
            else:
                warm(source)
            run = measure(command, output)
            shrunk = output.is_file() and output.stat().st_size < 0.9 * source.stat().st_size
            if shrunk and round == 0:
                run = run._replace(error=weight_error(source, output))
            remove(output)
            runs[row].append(run)
            print(f"{row}: {run}", file=sys.stderr, flush=True)
    return runs


def weight_error(source: Path, output: Path) -> float:
    """Return the relative error over all matrices that changed.

    Layers are weighted by size alone, since all weights have the same distribution. Biases are left
    out, because convert-to-quant changes those too.
    """
    compare = [*map(str, [*WEIGHTPRESS, "compare", source, output]), "--json"]
    tensors = json.loads(subprocess.check_output(compare))["tensors"]
    layers = [tensor for tensor in tensors if tensor["error"] and len(tensor["shape"]) == 2]
    sizes = [math.prod(layer["shape"]) for layer in layers]
    squares = (size * layer["error"] ** 2 for size, layer in zip(sizes, layers, strict=True))
    return math.sqrt(sum(squares) / sum(sizes))


def quantized(model: Path, format: str) -> Path:
    path = model.with_name(f"{model.stem}_{format}.safetensors")
    measure([*WEIGHTPRESS, "quantize", model, "-o", path, "--format", format, "--effort", "fast"])
    return path


def our_cases(model: Path, output: Path) -> dict[str, Case]:
    """Return each row's command, and the input that the command reads."""
    fp8, w4a8 = quantized(model, "fp8"), quantized(model, "w4a8")
    quantize = [*WEIGHTPRESS, "quantize", model, "-o", output, "--preset", "all"]
    quantize += [word for name in OUTER for word in ("--keep", name)]
    cases = {
        "convert": ([*WEIGHTPRESS, "convert", model, "-o", output], model),
        "dequantize": ([*WEIGHTPRESS, "dequantize", fp8, "-o", output], fp8),
        "dequantize from w4a8": ([*WEIGHTPRESS, "dequantize", w4a8, "-o", output], w4a8),
    }
    for format, effort in [*product(FORMATS, ["fast"]), *product(["nvfp4", "w4a8"], ["best"])]:
        row = f"{format} best" if effort == "best" else format
        cases[row] = [*quantize, "--format", format, "--effort", effort], model
    return cases | {
        "inspect": ([*WEIGHTPRESS, "inspect", fp8], fp8),
        "--help": ([*WEIGHTPRESS, "--help"], output),
    }


def peer_cases(model: Path, output: Path) -> dict[str, Case]:
    commands = {"load-everything fp8": [*PEERS, "torch", model, output]}
    commands |= {f"comfy-kitchen {name}": [*PEERS, "kitchen", model, name] for name in FORMATS}
    ctq = shutil.which("ctq", path=os.path.dirname(sys.executable))
    if ctq:
        for format, flags in CTQ.items():
            flags = f"{flags} --comfy_quant --save-quant-metadata --simple --low-memory".split()
            flags += ["--exclude-layers", "|".join(OUTER)]
            commands[f"ctq {format}"] = [ctq, "-i", model, "-o", output, *flags]
    return {row: (command, model) for row, command in commands.items()}


def compile_times(folder: Path, output: Path, repeat: int) -> None:
    """Print how much longer a first run takes, and compile all kernels for the timed runs."""
    small = folder / "small.safetensors"
    prepare_model(small, 0.15)
    print("| first run, less a later one | seconds |\n|---|---|")
    for row, (command, _) in our_cases(small, output).items():
        if row in ("fp8", "dequantize", "nvfp4 best", "w4a8 best"):
            extra = [_compile_seconds(command, output, folder) for _ in range(repeat)]
            print(f"| {row} | {median(extra):.1f} |", flush=True)
        measure(command)
        remove(output)


def _compile_seconds(command: list[object], output: Path, folder: Path) -> float:
    """Run twice with a new numba cache, and return how much longer the first run takes."""
    cache = {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    seconds = []
    for _ in range(2):
        seconds.append(measure(command, output, cache).seconds)
        remove(output)
    return seconds[0] - seconds[1]


def show(runs: dict[str, list[Run]], size: int, cold: bool = False) -> None:
    seconds = {row: median(run.seconds for run in row_runs) for row, row_runs in runs.items()}
    cache = "cold" if cold else "warm"
    print(f"\n{size / 1e9:.2f} GB of BF16, {os.cpu_count()} cores, {cache} cache, writes flushed.")
    print(f"The copy takes {median(r.unflushed for r in runs['copy']):.2f} s without its flush.\n")
    print("| | seconds | range | / copy | / ours | peak MB | GB from the disk | error |")
    print("|---" * 8 + "|")
    for row, row_runs in runs.items():
        ours = seconds.get(row.partition(" ")[2])
        fastest, slowest = min(row_runs).seconds, max(row_runs).seconds
        cells = [
            f"{seconds[row]:.2f}",
            f"{fastest:.2f}-{slowest:.2f}" if len(row_runs) > 1 else "",
            f"{seconds[row] / seconds['copy']:.2f}",
            f"{seconds[row] / ours:.1f}" if ours else "",
            f"{max(run.peak for run in row_runs) / 1e6:.0f}",
            f"{max(run.read for run in row_runs) / 1e9:.2f}",
            f"{row_runs[0].error:.3%}" if row_runs[0].error else "",
        ]
        print(f"| {row} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=float, default=4, help="of the BF16 file, in GB")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    parser.add_argument(
        "--rows", default=".*", metavar="REGEX", help="beside the copy; default: all"
    )
    parser.add_argument("--cold", action="store_true", help="empty the page cache; Linux only")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        model, output = Path(name) / "bf16.safetensors", Path(name) / "out.safetensors"
        if re.fullmatch(options.rows, "first run"):
            compile_times(Path(name), output, options.repeat)
        prepare_model(model, options.size)
        cases = our_cases(model, output) | peer_cases(model, output)
        chosen = {"copy": ([*PEERS, "copy", model, output], model)}
        chosen |= {row: case for row, case in cases.items() if re.fullmatch(options.rows, row)}
        runs = interleave(chosen, output, options.repeat, options.cold)
        show(runs, model.stat().st_size, options.cold)


if __name__ == "__main__":
    main()
