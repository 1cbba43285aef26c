"""Time and peak memory of weightpress beside a plain copy and its peers.

    python benchmarks/speed.py --size 4 --repeat 3

Every run is a fresh process, start-up included. The input is in the page cache, or with ``--cold``
is not, and the clock stops when the output is on the disk, for everyone alike. All the peers take
an hour: choose among them with ``--rows``.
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
FORMATS = ["fp8", "int8", "int8-convrot", "mxfp8", "nvfp4", "w4a8", "w4a4", "w6a8"]
CTQ = {"fp8": "", "int8": "--int8 --scaling_mode row", "mxfp8": "--mxfp8", "nvfp4": "--nvfp4"}
CTQ["int8-convrot"] = f"{CTQ['int8']} --convrot"
OUTER = ["img_in", "txt_in", "time_in", "final_layer"]
"""What every tool leaves alone; all of them convert every other matrix."""
Case = tuple[list[object], Path]


def make_model(path: Path, size: int) -> None:
    from models import flux_shapes, write_model

    write_model(path, flux_shapes(size))


def prepare_model(path: Path, gigabytes: float) -> None:
    # In another process, because a child's peak memory starts from its parent's.
    maker = multiprocessing.Process(target=make_model, args=(path, int(gigabytes * 1e9)))
    maker.start()
    maker.join()
    flush(path)


def interleave(
    cases: dict[str, Case], output: Path, repeat: int, cold: bool = False
) -> dict[str, list[Run]]:
    """Peers take minutes, so they run in the first round only. Rows that quantize get an error."""
    runs: dict[str, list[Run]] = {row: [] for row in cases}
    for round in range(repeat):
        for row, (command, source) in cases.items():
            if round and command[:2] != WEIGHTPRESS and row != "copy":
                continue
            (evict if cold else warm)(source)
            run = measure(command, output)
            shrunk = output.is_file() and output.stat().st_size < 0.9 * source.stat().st_size
            if shrunk and not round:
                run = run._replace(error=weight_error(source, output))
            remove(output)
            runs[row].append(run)
            print(f"{row}: {run}", file=sys.stderr, flush=True)
    return runs


def weight_error(source: Path, output: Path) -> float:
    """Of the matrices that changed, whose weights all have one spread. ctq changes biases too."""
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
    """Each command, and the input that it reads."""
    fp8, w4a8 = quantized(model, "fp8"), quantized(model, "w4a8")
    quantize = [*WEIGHTPRESS, "quantize", model, "-o", output, "--preset", "all"]
    quantize += [word for name in OUTER for word in ("--keep", name)]
    found = {
        "convert": ([*WEIGHTPRESS, "convert", model, "-o", output], model),
        "dequantize": ([*WEIGHTPRESS, "dequantize", fp8, "-o", output], fp8),
        "dequantize from w4a8": ([*WEIGHTPRESS, "dequantize", w4a8, "-o", output], w4a8),
    }
    for format, effort in [*product(FORMATS, ["fast"]), *product(["nvfp4", "w4a8"], ["best"])]:
        row = format + " best" * (effort == "best")
        found[row] = [*quantize, "--format", format, "--effort", effort], model
    return found | {
        "inspect": ([*WEIGHTPRESS, "inspect", fp8], fp8),
        "--help": ([*WEIGHTPRESS, "--help"], output),
    }


def peer_cases(model: Path, output: Path) -> dict[str, Case]:
    found = {"load-everything fp8": [*PEERS, "torch", model, output]}
    found |= {f"comfy-kitchen {name}": [*PEERS, "kitchen", model, name] for name in FORMATS}
    ctq = shutil.which("ctq", path=os.path.dirname(sys.executable))
    for format, flags in CTQ.items() if ctq else ():
        flags = f"{flags} --comfy_quant --save-quant-metadata --simple --low-memory".split()
        flags += ["--exclude-layers", "|".join(OUTER)]
        found[f"ctq {format}"] = [ctq, "-i", model, "-o", output, *flags]
    return {row: (command, model) for row, command in found.items()}


def compile_times(folder: Path, output: Path, repeat: int) -> None:
    """On a small model. This also compiles every kernel for the runs that are timed."""
    prepare_model(small := folder / "small.safetensors", 0.15)
    print("| first run, less a later one | seconds |\n|---|---|")
    for row, (command, _) in our_cases(small, output).items():
        if row in ("fp8", "dequantize", "nvfp4 best", "w4a8 best"):
            extra = [_first_less_second(command, output, folder) for _ in range(repeat)]
            print(f"| {row} | {median(extra):.1f} |", flush=True)
        measure(command)
        remove(output)


def _first_less_second(command: list[object], output: Path, folder: Path) -> float:
    cache, seconds = {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=folder)}, []
    for _ in range(2):
        seconds.append(measure(command, output, cache).seconds)
        remove(output)
    return seconds[0] - seconds[1]


def show(runs: dict[str, list[Run]], size: int, cold: bool = False) -> None:
    seconds = {row: median(run.seconds for run in found) for row, found in runs.items()}
    cache = "cold" if cold else "warm"
    print(f"\n{size / 1e9:.2f} GB of BF16, {os.cpu_count()} cores, {cache} cache, writes flushed.")
    print(f"The copy takes {median(r.unflushed for r in runs['copy']):.2f} s without its flush.\n")
    print("| | seconds | range | / copy | / ours | peak MB | GB from the disk | error |")
    print("|---" * 8 + "|")
    for row, found in runs.items():
        ours = seconds.get(row.partition(" ")[2])
        cells = [
            f"{seconds[row]:.2f}",
            f"{min(found).seconds:.2f}-{max(found).seconds:.2f}" * (len(found) > 1),
            f"{seconds[row] / seconds['copy']:.2f}",
            f"{seconds[row] / ours:.1f}" if ours else "",
            f"{max(run.peak for run in found) / 1e6:.0f}",
            f"{max(run.read for run in found) / 1e9:.2f}",
            f"{found[0].error:.3%}" if found[0].error else "",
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
