"""The commands. Only the one that runs is imported, so that ``--help`` answers at once."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from .. import __version__

_COMMANDS = {
    "quantize": ("writing", "Make a model smaller: scaled FP8, unless another format is given."),
    "dequantize": ("writing", "Turn a quantized model back into BF16, FP16 or FP32."),
    "apply-amax": ("writing", "Quantize to FP8 or NVFP4 with the scales of an amax artefact."),
    "convert": ("writing", "Move a model to another convention or container, numbers unchanged."),
    "inspect": ("looking", "Say what a checkpoint is, and what would go wrong in ComfyUI."),
    "compare": ("looking", "Measure the error of B against A, layer by layer."),
    "demo": ("writing", "Make a small model, quantize it and show the report. Needs no GPU."),
}
"""Each is a function of that module, and one of the same name in ``flags`` adds its flags."""


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="weightpress",
        description="Convert model checkpoints between precisions, in a few hundred MB of memory.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"weightpress {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module, text) in _COMMANDS.items():
        command = subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        if name in arguments:
            add_flags, run = (
                getattr(import_module(f".{where}", __package__), name.replace("-", "_"))
                for where in ("flags", module)
            )
            add_flags(command)
            command.set_defaults(command=name, run=run, parser=command)
    options = parser.parse_args(arguments)
    import_module(".flags", __package__).settle(options)
    return options
