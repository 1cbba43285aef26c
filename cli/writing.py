"""The commands that write a checkpoint."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ..core import artefact, plan
from ..core.checkpoint import Checkpoint, load
from ..core.files import absolute, identity
from ..core.lora import apply_lora
from ..core.messages import PathLike, WeightpressError, explained
from ..core.page import document_bytes
from ..core.quantize import quantize as quantize_checkpoint
from ..core.recipes import recipe_text
from ..core.save import save
from ..core.staging import write_file
from .demo import write_demo_model
from .terminal import progress_bar, show_report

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
        print("Made a small Flux-shaped model of random weights. Quantizing it:\n", flush=True)
        with progress_bar(quiet=False) as progress:
            report = save(quantize_checkpoint(load(model)), progress=progress)
        show_report(report, quiet=False)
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
        with progress_bar(options.quiet or options.dry_run) as progress:
            report = run(dry_run=options.dry_run, progress=progress)
        if options.report:
            page = document_bytes(report.to_dict(), options.report, report.output.name)
            sinks[options.report].write(0, page)
    show_report(report, options.quiet)
    if options.dry_run or getattr(options, "debug", False):
        print(f"\n{report.listing()}")


def _inputs(checkpoint: Checkpoint, options: Namespace) -> list[PathLike]:
    source = checkpoint.container
    paths = [source.index, source.folder and source.folder / "config.json"]
    flags = "artefact", "config", "like", "recipe", "calibration"
    paths += [getattr(options, name, None) for name in flags] + [path for path, _ in options.lora]
    return [*filter(None, paths), *(file.path for file in source.files)]


def _check_extras(extras: list[Path], used: list[PathLike], options: Namespace) -> None:
    taken = set(map(identity, used))
    for path in map(absolute, extras):
        if (real := identity(path)) in taken:
            raise WeightpressError("this job uses that file already.", "Choose another name.", path)
        taken.add(real)
        with explained("written", path):
            if path.exists() and not options.overwrite:
                remedy = "Choose another name, or replace it with {overwrite}."
                raise WeightpressError("it exists already.", remedy, path)
