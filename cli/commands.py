"""What each command does. Their docstrings are the help text."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..core import artefact, inspection, plan
from ..core.checkpoint import Checkpoint, load
from ..core.compare import compare as compare_checkpoints
from ..core.files import absolute
from ..core.lora import apply_lora
from ..core.messages import PathLike, WeightpressError, explained
from ..core.page import document_bytes
from ..core.quantize import quantize as quantize_checkpoint
from ..core.recipes import recipe_text
from ..core.report import Report
from ..core.save import save
from ..core.staging import write_file
from ..core.workers import Progress
from .demo import write_demo_model

_QUANTIZE_FLAGS = (
    *("format", "effort", "keep", "preset", "like", "like_input_scales", "recipe", "base_dtype"),
    *("fp8_matmul", "target", "calibration", "size", "bits", "gpu", "backend"),
)


def quantize(options: Namespace) -> None:
    """Make a model smaller: scaled FP8, unless another format is given."""
    with _progress_bar(options.quiet or not (options.size or options.bits)) as progress:
        chosen = {name: getattr(options, name) for name in _QUANTIZE_FLAGS}
        checkpoint = quantize_checkpoint(_load(options), **chosen, progress=progress)
    _save(checkpoint, options)


def dequantize(options: Namespace) -> None:
    """Turn a quantized model back into BF16, FP16 or FP32."""
    checkpoint = _load(options)
    _save(plan.dequantize(checkpoint, options.dtype, keep_unscaled=options.keep_unscaled), options)


def apply_amax(options: Namespace) -> None:
    """Quantize to FP8 or NVFP4 with the scales of a calibration artefact."""
    checkpoint = artefact.apply_amax(
        _load(options),
        options.artefact,
        options.config,
        fp8_matmul=options.fp8_matmul,
        target=options.target,
    )
    _save(checkpoint, options)


def convert(options: Namespace) -> None:
    """Move a model to another convention or container, with the numbers unchanged."""
    _save(
        plan.convert(_load(options), fp8_matmul=options.fp8_matmul, target=options.target), options
    )


def inspect(options: Namespace) -> None:
    """Say what a checkpoint is, and what would go wrong in ComfyUI."""
    found = inspection.inspect(options.input, source_layout=options.source_layout, gpu=options.gpu)
    print(_json(found.to_dict()) if options.json else found.text("cli"))


def compare(options: Namespace) -> None:
    """Measure the error of B against A, layer by layer."""
    a, b = (load(path, source_layout=options.source_layout) for path in (options.a, options.b))
    with _progress_bar(options.quiet) as progress:
        comparison = compare_checkpoints(a, b, backend=options.backend, progress=progress)
    print(_json(comparison.to_dict()) if options.json else comparison)


def demo(options: Namespace) -> None:
    """Make a small model, quantize it and show the report. Needs no download and no GPU."""
    with ExitStack() as stack:
        folder = options.output or stack.enter_context(tempfile.TemporaryDirectory())
        model = write_demo_model(Path(folder).absolute() / "demo.safetensors")
        print("Made a small Flux-shaped model of random weights. Quantizing it:\n", flush=True)
        with _progress_bar(quiet=False) as progress:
            report = save(quantize_checkpoint(load(model)), progress=progress)
        _show(report, quiet=False)
    print("\nFor a model of your own: weightpress quantize MODEL.safetensors")


def _load(options: Namespace) -> Checkpoint:
    checkpoint = load(options.input, source_layout=options.source_layout)
    for path, strength in options.lora:
        checkpoint = apply_lora(checkpoint, path, strength)
    return checkpoint


def _save(checkpoint: Checkpoint, options: Namespace) -> None:
    run = partial(
        save,
        checkpoint,
        options.output,
        convention=options.convention,
        shard_size=options.shard_size,
        overwrite=options.overwrite,
        backend=options.backend,
    )
    extras = [path for path in (options.report, options.save_recipe) if path]
    if extras:
        _check_extras(extras, [*_inputs(checkpoint, options), *run(dry_run=True).files], options)
    # These are begun first, so that a bad path does not cost a whole conversion.
    with ExitStack() as stack:
        sinks = {path: stack.enter_context(write_file(absolute(path))) for path in extras}
        if options.save_recipe:
            sinks[options.save_recipe].write(
                0, recipe_text(checkpoint, options.save_recipe).encode()
            )
        with _progress_bar(options.quiet or options.dry_run) as progress:
            report = run(dry_run=options.dry_run, progress=progress)
        if options.report:
            page = document_bytes(report.to_dict(), options.report, report.output.name)
            sinks[options.report].write(0, page)
    _show(report, options.quiet)
    if options.dry_run or getattr(options, "debug", False):
        print(f"\n{report.listing()}")


def _inputs(checkpoint: Checkpoint, options: Namespace) -> list[PathLike]:
    source = checkpoint.container
    paths = [source.index, source.folder and source.folder / "config.json"]
    flags = "artefact", "config", "like", "recipe", "calibration"
    paths += [getattr(options, name, None) for name in flags] + [path for path, _ in options.lora]
    return [*filter(None, paths), *(file.path for file in source.files)]


def _check_extras(extras: list[Path], used: list[PathLike], options: Namespace) -> None:
    taken = {os.path.normcase(os.path.realpath(path)) for path in used}
    for path in extras:
        if (real := os.path.normcase(os.path.realpath(path))) in taken:
            raise WeightpressError("this job uses that file already.", "Choose another name.", path)
        taken.add(real)
        with explained("written", path):
            if path.exists() and not options.overwrite:
                remedy = "Choose another name, or replace it with {overwrite}."
                raise WeightpressError("it exists already.", remedy, path)


def _show(report: Report, quiet: bool) -> None:
    if not quiet:
        print(report.summary(), flush=True)
    for note in report.notes:
        if note.advice and not quiet:
            print(f"Note: {note.text('cli')}", flush=True)
        elif not note.advice:
            print(f"Warning: {note.text('cli')}", file=sys.stderr)


def _json(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2, allow_nan=False)


@contextmanager
def _progress_bar(quiet: bool) -> Iterator[Progress | None]:
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(unit="B", unit_scale=True, leave=False, dynamic_ncols=True) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show
