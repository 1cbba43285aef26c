"""Measure the time and peak memory of weightpress, its floor, a plain copy and other converters.

    python benchmarks/speed.py --size 23.8 --cold --rows 'fp8|int8-convrot|w4a8'

Every run is a fresh process, and its start-up counts. The input is in the page cache, unless
``--cold`` is given; weightpress reads past that cache either way. For every program, the clock
stops when the output is on the disk. Running all the other converters takes an hour, so choose
among them with ``--rows``.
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
from pathlib import Path
from statistics import median

from timing import Run, evict, files_of, flush, measure, remove, warm

HERE = Path(__file__).resolve().parent
WEIGHTPRESS = [sys.executable, HERE.parent]
PEERS = [sys.executable, HERE / "peers.py"]
FORMATS = ["fp8", "fp8-e5m2", "int8", "int8-convrot", "mxfp8", "nvfp4", "w4a4"]
FORMATS += ["w3a8", "w4a8", "w5a8", "w6a8"]
GGUF = ["q8_0", "q6_k", "q5_k", "q4_k", "q3_k", "q2_k", "q5_0", "q4_0"]
FAST = ["nvfp4", "w4a4", "w4a8"]
MIX = "q4_k_m"
FROM_W4A8 = "dequantize from w4a8"
BATCH = ["fp8", "int8-convrot", "nvfp4", "w4a8"]
CTQ = {"fp8": "", "int8": "--int8 --scaling_mode row", "mxfp8": "--mxfp8", "nvfp4": "--nvfp4"}
CTQ["int8-convrot"] = f"{CTQ['int8']} --convrot"
OUTER = ["img_in", "txt_in", "time_in", "vector_in", "final_layer"]
"""The layers that every tool is told to keep. All other matrices are quantized."""
Case = tuple[list[object], Path]


def make_model(path: Path, size: int) -> None:
    from models import flux_shapes, write_calibration, write_model

    write_model(path, flux_shapes(size))
    write_calibration(path, calibration_of(path))


def calibration_of(model: Path) -> Path:
    return model.with_name(f"{model.stem}_calibration.safetensors")


def prepare_model(path: Path, gigabytes: float) -> None:
    # Another process writes it, because a command that this one starts inherits its peak memory.
    maker = multiprocessing.Process(target=make_model, args=(path, int(gigabytes * 1e9)))
    maker.start()
    maker.join()
    flush(path)


def interleave(
    cases: dict[str, Case],
    usual_output: Path,
    repeat: int,
    cold: bool = False,
    errors: bool = False,
) -> dict[str, list[Run]]:
    """Run all cases in turn, ``repeat`` times, and return the runs of each.

    Other converters take minutes, so they run only in the first round. With ``errors``, that round
    also measures the error of each output that is clearly smaller than its input.
    """
    runs: dict[str, list[Run]] = {row: [] for row in cases}
    for round in range(repeat):
        for row, (command, source) in cases.items():
            if round > 0 and command[:2] != WEIGHTPRESS and row != "copy":
                continue
            output = Path(command[command.index("-o") + 1]) if "-o" in command else usual_output
            prepare = evict if cold else warm
            prepare(source)
            run = measure(command, output)
            size = sum(file.stat().st_size for file in files_of(output))
            if (
                errors
                and round == 0
                and 0 < size < 0.9 * source.stat().st_size
                and output.is_file()
            ):
                run = run._replace(error=weight_error(source, output))
            if size and command[:2] == WEIGHTPRESS:
                remove(output)
                prepare(source)
                floor = measure([*PEERS, "floor", source, output, size], output)
                run = run._replace(floor=floor)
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


def our_cases(model: Path, output: Path, rows: str = ".*") -> dict[str, Case]:
    """Return each row's command, and the input that the command reads."""
    fp8, w4a8 = (
        quantized(model, format) if any(re.fullmatch(rows, row) for row in readers) else model
        for format, readers in {"fp8": ["dequantize", "inspect"], "w4a8": [FROM_W4A8]}.items()
    )
    quantize = [*WEIGHTPRESS, "quantize", model, "--preset", "all"]
    quantize += [word for name in OUTER for word in ("--keep", name)]
    cases = {
        "convert": ([*WEIGHTPRESS, "convert", model, "-o", output], model),
        "dequantize": ([*WEIGHTPRESS, "dequantize", fp8, "-o", output], fp8),
        FROM_W4A8: ([*WEIGHTPRESS, "dequantize", w4a8, "-o", output], w4a8),
    }
    for format in FORMATS:
        cases[format] = [*quantize, "-o", output, "--format", format], model
    for format in FAST:
        cases[f"{format} fast"] = [*cases[format][0], "--effort", "fast"], model
    for format in (*GGUF, MIX):
        cases[format] = [*quantize, "-o", output.with_suffix(".gguf"), "--format", format], model
    for format in (*FORMATS, *GGUF):
        calibration = ["--calibration", calibration_of(model)]
        cases[f"{format} calibrated"] = [*cases[format][0], *calibration], model
    cases["batch"] = [*quantize, "-o", output.with_suffix(""), "--format", ",".join(BATCH)], model
    return cases | {
        "inspect": ([*WEIGHTPRESS, "inspect", fp8], fp8),
        "--help": ([*WEIGHTPRESS, "--help"], output),
    }


def peer_cases(model: Path, output: Path, llama_cpp: str | None) -> dict[str, Case]:
    commands = {"load-everything fp8": [*PEERS, "load_everything", model, output]}
    for format in ("fp8", "int8", "int8-convrot", "mxfp8", *FAST):
        commands[f"comfy-kitchen {format}"] = [*PEERS, "kitchen", model, format]
    for format in GGUF if llama_cpp else ():
        commands[f"llama.cpp {format}"] = [*PEERS, "llama_cpp", model, format, llama_cpp]
    ctq = shutil.which("ctq", path=os.path.dirname(sys.executable))
    if ctq:
        for format, flags in CTQ.items():
            flags = f"{flags} --comfy_quant --save-quant-metadata --simple --low-memory".split()
            # It also corrects biases on random inputs, which we do not. One sample is the least.
            flags += ["--calib_samples", "1", "--exclude-layers", "|".join(OUTER)]
            commands[f"ctq {format}"] = [ctq, "-i", model, "-o", output, *flags]
    return {row: (command, model) for row, command in commands.items()}


def compile_kernels(folder: Path, output: Path, rows: str, repeat: int) -> None:
    """Compile the kernels for the timed runs. For the row "first run", print what that takes."""
    small = folder / "small.safetensors"
    prepare_model(small, 0.05)
    for row, (command, _) in our_cases(small, output).items():
        if re.fullmatch(rows, "first run") and row in ("fp8", "dequantize", "nvfp4", "w4a8"):
            extra = [_compile_seconds(command, output, folder) for _ in range(repeat)]
            print(f"The first run of {row} takes {median(extra):.1f} s more.", flush=True)
        if re.fullmatch(rows, row):
            measure(command)
        for path in folder.glob(f"{output.stem}*"):
            remove(path)


def _compile_seconds(command: list[object], output: Path, folder: Path) -> float:
    """Run twice with a new numba cache, and return how much longer the first run takes."""
    cache = {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    seconds = []
    for _ in range(2):
        seconds.append(measure(command, output, cache).seconds)
        remove(output)
    return seconds[0] - seconds[1]


def _our_row(row: str) -> str:
    """Our row that does the same job as a peer's. Only llama.cpp searches for scales."""
    format = row.partition(" ")[2]
    return f"{format} fast" if format in FAST else format


def show(runs: dict[str, list[Run]], size: int, cold: bool = False) -> None:
    """Print the medians. A row's floors are the median of each run's time over its own floor's."""
    seconds = {row: median(run.seconds for run in row_runs) for row, row_runs in runs.items()}
    cache = "cold" if cold else "warm"
    print(
        f"\n{size / 1e9:.2f} GB of BF16, {os.cpu_count()} cores, {cache} cache, writes flushed.\n"
    )
    titles = ["", "seconds", "range", "floor, s", "floors", "user, s", "system, s"]
    titles += ["the floor's system, s", "/ ours", "M weights/s", "peak MB", "GB read", "error"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for row, row_runs in runs.items():
        ours, times = seconds.get(_our_row(row)), [run.seconds for run in row_runs]
        pairs = [(run, run.floor) for run in row_runs if run.floor]
        cells = [
            f"{seconds[row]:.1f}",
            f"{min(times):.1f}-{max(times):.1f}" if len(times) > 1 else "",
            f"{median(floor.seconds for _, floor in pairs):.1f}" if pairs else "",
            f"{median(run.seconds / floor.seconds for run, floor in pairs):.2f}" if pairs else "",
            f"{median(run.user for run in row_runs):.1f}",
            f"{median(run.system for run in row_runs):.1f}",
            f"{median(floor.system for _, floor in pairs):.1f}" if pairs else "",
            f"{seconds[row] / ours:.1f}" if ours else "",
            f"{size / 2e6 / seconds[row]:.0f}" if pairs else "",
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
    parser.add_argument("--rows", default=".*", metavar="REGEX", help="default: all")
    parser.add_argument("--cold", action="store_true", help="empty the page cache; Linux only")
    parser.add_argument("--errors", action="store_true", help="also measure each output's error")
    parser.add_argument("--llama-cpp", metavar="LIBRARY", help="llama.cpp's libggml-base")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        model, output = Path(name) / "bf16.safetensors", Path(name) / "out.safetensors"
        compile_kernels(Path(name), output, options.rows, options.repeat)
        prepare_model(model, options.size)
        cases = our_cases(model, output, options.rows) | peer_cases(
            model, output, options.llama_cpp
        )
        cases["copy"] = [*PEERS, "copy", model, output], model
        chosen = {row: case for row, case in cases.items() if re.fullmatch(options.rows, row)}
        size = model.stat().st_size
        if all(source != model for _, source in chosen.values()):
            model.unlink()  # At real size, the disk may need that room.
        runs = interleave(chosen, output, options.repeat, options.cold, options.errors)
        show(runs, size, options.cold)


if __name__ == "__main__":
    main()
