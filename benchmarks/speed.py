"""Time and peak memory of weightpress beside a plain copy and its peers.

    python benchmarks/speed.py --size 4 --repeat 3

Every run is a fresh process, start-up included. The input is in the page cache, and the clock
stops when the output is on the disk, for everyone alike.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from timing import Run, flush, measure, remove, warm

HERE = Path(__file__).resolve().parent
WEIGHTPRESS = [sys.executable, HERE.parent]
PEERS = [sys.executable, HERE / "peers.py"]
IMPORTS = "import numpy, numba, safetensors"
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


def interleave(cases: dict[str, Case], output: Path, repeat: int) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {row: [] for row in cases}
    for round in range(-1, repeat):
        for row, (command, source) in cases.items():
            if round < 0 and command[:2] != WEIGHTPRESS:
                continue  # The round before the first only compiles our kernels.
            warm(source)
            run = measure(command, output)
            remove(output)
            if round >= 0:
                runs[row].append(run)
                print(f"{row}: {run.seconds:.2f} s", file=sys.stderr, flush=True)
    return runs


def cases(folder: Path, output: Path, backends: list[str]) -> dict[str, Case]:
    """Each command, and the input that it reads."""
    model, fp8 = folder / "bf16.safetensors", folder / "fp8.safetensors"
    measure([*WEIGHTPRESS, "quantize", model, "-o", fp8])
    found = {"copy": ([*PEERS, "copy", model, output], model)}
    for backend in backends:
        flags = ["-o", output, "--backend", backend]
        tag = "" if backend == "auto" else f" ({backend})"
        found[f"quantize{tag}"] = [*WEIGHTPRESS, "quantize", model, *flags], model
        found[f"dequantize{tag}"] = [*WEIGHTPRESS, "dequantize", fp8, *flags], fp8
    found["load-everything"] = [*PEERS, "torch", model, output], model
    if ctq := shutil.which("ctq", path=os.path.dirname(sys.executable)) or shutil.which("ctq"):
        flags = ["--comfy_quant", "--save-quant-metadata", "--simple", "--low-memory"]
        flags += ["--exclude-layers", "img_in|txt_in|time_in|final_layer"]
        found["ctq"] = [ctq, "-i", model, "-o", output, *flags], model
    else:
        print("ctq is not installed, and is left out: pip install '.[benchmark]'")
    return found


def show(runs: dict[str, list[Run]], size: int) -> None:
    imports = measure([sys.executable, "-c", IMPORTS]).peak
    seconds = {name: median(run.seconds for run in found) for name, found in runs.items()}
    peaks = {name: max(run.peak for run in found) for name, found in runs.items()}
    ours = next((name for name in runs if "quantize" in name), "copy")
    print(f"\n{size / 1e9:.2f} GB of BF16, {os.cpu_count()} cores, warm cache, writes flushed.")
    print(f"`{IMPORTS}` alone peaks at {imports / 1e6:.0f} MB.")
    print(f"The copy takes {median(r.unflushed for r in runs['copy']):.2f} s without its flush.\n")
    print("| | seconds | range | time / copy | time / ours | peak MB | memory / ours |")
    print("|---|---|---|---|---|---|---|")
    for name, found in runs.items():
        print(
            f"| {name} | {seconds[name]:.2f} | {min(found).seconds:.2f}-{max(found).seconds:.2f} "
            f"| {seconds[name] / seconds['copy']:.2f} | {seconds[name] / seconds[ours]:.2f} "
            f"| {peaks[name] / 1e6:.0f} | {peaks[name] / peaks[ours]:.1f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=float, default=4, help="of the BF16 file, in GB")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    parser.add_argument("--backends", nargs="+", default=["auto"])
    parser.add_argument("--skip", nargs="+", default=[], metavar="ROW", help="rows to leave out")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        model, output = Path(name) / "bf16.safetensors", Path(name) / "out.safetensors"
        prepare_model(model, options.size)
        chosen = cases(Path(name), output, options.backends)
        chosen = {row: case for row, case in chosen.items() if row not in options.skip}
        runs = interleave(chosen, output, options.repeat)
        show(runs, model.stat().st_size)


if __name__ == "__main__":
    main()
