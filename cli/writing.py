"""The commands that write a checkpoint."""

from __future__ import annotations

import sys
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ..core import artefact, plan
from ..core.checkpoint import Checkpoint, load
from ..core.files import absolute
from ..core.job_files import JobFiles
from ..core.lora import apply_lora
from ..core.page import document_bytes
from ..core.quantize import quantize as quantize_checkpoint
from ..core.recipes import recipe_text
from ..core.replacing import check_destination
from ..core.save import prepare, save
from ..core.staging import write_file
from .demo import write_demo_model
from .terminal import answer, progress_bar, say, show_report

_QUANTIZE_FLAGS = (
    *("format", "effort", "keep", "preset", "like", "like_input_scales", "recipe", "base_dtype"),
    *("fp8_matmul", "target", "calibration", "size", "bits", "gpu", "backend"),
)


def quantize(options: Namespace) -> None:
    with progress_bar(options.quiet or not (options.size or options.bits)) as progress:
        chosen = {name: getattr(options, name) for name in _QUANTIZE_FLAGS}
        checkpoint = quantize_checkpoint(_load(options), **chosen, progress=progress)
    _save(checkpoint, options)


def dequantize(options: Namespace) -> None:
    checkpoint = _load(options)
    _save(plan.dequantize(checkpoint, options.dtype, keep_unscaled=options.keep_unscaled), options)


def apply_amax(options: Namespace) -> None:
    checkpoint = artefact.apply_amax(
        _load(options),
        options.artefact,
        options.config,
        fp8_matmul=options.fp8_matmul,
        target=options.target,
    )
    _save(checkpoint, options)


def convert(options: Namespace) -> None:
    _save(
        plan.convert(_load(options), fp8_matmul=options.fp8_matmul, target=options.target), options
    )


def demo(options: Namespace) -> None:
    with ExitStack() as stack:
        folder = options.output or stack.enter_context(tempfile.TemporaryDirectory())
        model = write_demo_model(Path(folder).absolute() / "demo.safetensors")
        say("Made a small Flux-shaped model of random weights. Quantizing it:\n", sys.stdout)
        with progress_bar(quiet=False) as progress:
            report = save(quantize_checkpoint(load(model)), progress=progress)
        show_report(report, quiet=False)
    say("\nFor a model of your own: weightpress quantize MODEL.safetensors", sys.stdout)


def _load(options: Namespace) -> Checkpoint:
    checkpoint = load(
        options.input, source_layout=options.source_layout, weights_key=options.weights_key
    )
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
        _, output = prepare(checkpoint, options.output, options.convention, options.shard_size)
        paths = [absolute(path) for path in extras]
        check_destination(output, checkpoint, options.overwrite, paths, allow_existing=True)
        JobFiles(checkpoint.reads, paths).check(options.overwrite)
    # These are begun first, so that a bad path does not cost a whole conversion.
    with ExitStack() as stack:
        sinks = {path: stack.enter_context(write_file(absolute(path))) for path in extras}
        if options.save_recipe:
            sinks[options.save_recipe].write(
                0, recipe_text(checkpoint, options.save_recipe).encode()
            )
        with progress_bar(options.quiet or options.dry_run) as progress:
            report = run(dry_run=options.dry_run, progress=progress)
        if options.report:
            page = document_bytes(report.to_dict(), options.report, report.output.name)
            sinks[options.report].write(0, page)
    show_report(report, options.quiet)
    if options.dry_run:
        answer(f"\n{report.listing()}")
    elif getattr(options, "debug", False):
        say(f"\n{report.listing()}", sys.stdout)
