"""The commands. Each imports the core only when it runs, so that ``--help`` starts quickly."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .terminal import answer, progress_bar, say, show_report

if TYPE_CHECKING:
    from ..core.base.options import Options
    from .writing import Steps


def fit(flags: Namespace) -> None:
    from ..core.base.text import printable
    from ..core.fitting.fit import fit
    from ..core.fitting.options import FitOptions

    options = _given(flags, FitOptions)
    if not (flags.comfyui or flags.models):
        options["comfyui"] = _surrounding_comfyui()
    with ExitStack() as bars:
        show = None

        def announce(text: str) -> None:
            nonlocal show
            bars.close()
            if not flags.quiet:
                say(printable(text), sys.stderr)
            show = bars.enter_context(progress_bar(flags.quiet))

        def progress(done: int, total: int) -> None:
            if show:
                show(done, total)

        told = {"report": flags.report, "announce": announce, "progress": progress}
        report = fit(flags.workflow, flags.output, **options, **told)
    if flags.json or not flags.quiet:
        answer(_json(report.to_dict()) if flags.json else report.text("cli"))


def quantize(flags: Namespace) -> None:
    from ..core.planning.options import QuantizeOptions
    from ..core.planning.request import quantize

    options = _given(flags, QuantizeOptions)
    options["backend"] = flags.backend or "auto"
    formats = options.pop("format", [None])
    _write(flags, {name or "": partial(quantize, format=name, **options) for name in formats})


def dequantize(flags: Namespace) -> None:
    from ..core.planning.convert import dequantize
    from ..core.planning.options import DequantizeOptions

    _write(flags, {"": partial(dequantize, **_given(flags, DequantizeOptions))})


def apply_amax(flags: Namespace) -> None:
    from ..core.planning.amax import apply_amax
    from ..core.planning.options import ConvertOptions

    options = _given(flags, ConvertOptions)
    step = partial(apply_amax, artefact=flags.artefact, config=flags.config, **options)
    _write(flags, {"": step})


def convert(flags: Namespace) -> None:
    from ..core.planning.convert import convert
    from ..core.planning.options import CastOptions

    _write(flags, {"": partial(convert, **_given(flags, CastOptions))})


def inspect(flags: Namespace) -> None:
    from ..core.analysis.inspection import Inspection, inspect_with, with_values_checked
    from ..core.analysis.listing import Listing, listing_of
    from ..core.base.errors import WeightpressError
    from ..core.base.text import counted
    from ..core.containers.trees import is_tree
    from ..core.hardware.machine import Machine
    from ..core.loaders.options import HostOptions
    from ..core.opening import LoadOptions
    from .inputs import is_wildcard, paths_in

    given, parts = _given(flags, LoadOptions), dict.fromkeys(flags.part or [None])
    options = [LoadOptions(**given | {"part": part}) for part in parts]
    sources = [(path, one) for path in paths_in(flags.input) for one in options]
    host = HostOptions(**_given(flags, HostOptions))
    result: Inspection | Listing
    with progress_bar(quiet=False) as progress:
        if len(sources) > 1 or is_wildcard(flags.input[0]) or is_tree(sources[0][0]):
            with host.opened() as comfyui:  # Asking a ComfyUI takes seconds for each model.
                result = listing_of(sources, comfyui, flags.check, progress)
            faulty = sum(bool(model.problems) for model in result.models)
        else:
            with host.opened(_surrounding_comfyui()) as comfyui:
                result = inspect_with(comfyui, *sources[0], Machine.of(flags.gpu, flags.ram))
            result = with_values_checked(result, progress) if flags.check else result
            faulty = int(bool(result.problems))
    answer(_json(result.to_dict()) if flags.json else result.text("cli"))
    if flags.check and faulty:
        raise WeightpressError(f"The check found problems in {counted(faulty, 'model')}.")


def compare(flags: Namespace) -> None:
    from ..core.analysis.compare import compare
    from ..core.opening import load

    a, b = (load(path, source_layout=flags.source_layout) for path in (flags.a, flags.b))
    with progress_bar(flags.quiet) as progress:
        comparison = compare(a, b, backend=flags.backend or "auto", progress=progress)
    answer(_json(comparison.to_dict()) if flags.json else str(comparison))


def demo(flags: Namespace) -> None:
    import tempfile

    from ..core.job import save
    from ..core.opening import load
    from ..core.planning.request import quantize
    from .demo import write_demo_model

    with ExitStack() as stack:
        folder = flags.output or stack.enter_context(tempfile.TemporaryDirectory())
        model = write_demo_model(Path(folder).absolute() / "demo.safetensors")
        say("Made a small Flux-shaped model of random weights. Quantizing it:\n", sys.stdout)
        with progress_bar(quiet=False) as progress:
            report = save(quantize(load(model)), progress=progress)
        show_report(report, quiet=False)
    say("\nFor a model of your own: weightpress quantize MODEL.safetensors", sys.stdout)


def _given(flags: Namespace, options: type[Options]) -> dict[str, Any]:
    """The values of the flags in ``options``, leaving out those that the user did not give."""
    values = {name: getattr(flags, name) for name in options.declared()}
    return {name: value for name, value in values.items() if value is not None}


def _surrounding_comfyui() -> Path | None:
    """The ComfyUI around the node pack, if this was run as ``python custom_nodes/weightpress``."""
    pack = Path(os.path.abspath(sys.argv[0]))  # The pack may be a link, so it is not resolved.
    if pack.name == "__main__.py":
        pack = pack.parent
    root = pack.parent.parent
    is_inside = pack.parent.name == "custom_nodes" and os.path.isfile(root / "comfy" / "sd.py")
    return root if is_inside else None


def _json(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2, allow_nan=False)


def _write(flags: Namespace, steps: Steps) -> None:
    from ..core.saving.options import SaveOptions
    from .writing import write

    write(flags, steps, SaveOptions(**_given(flags, SaveOptions)), _surrounding_comfyui())
