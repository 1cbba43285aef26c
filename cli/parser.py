"""The list of commands, and parsing a command line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from . import commands

_COMMANDS = {
    commands.quantize: "Make a model smaller: scaled FP8, unless another format is given.",
    commands.dequantize: "Turn a quantized model back into BF16, FP16 or FP32.",
    commands.apply_amax: "Quantize to FP8 or NVFP4 with the scales of an amax artefact.",
    commands.convert: "Move a model to another convention or container, numbers unchanged.",
    commands.inspect: "Say what a checkpoint is, and what would go wrong in ComfyUI.",
    commands.compare: "Measure the error of B against A, layer by layer.",
    commands.demo: "Make a small model, quantize it and show the report. Needs no GPU.",
}


def make_parser(wanted: Sequence[str]) -> argparse.ArgumentParser:
    """Build the parser, with flags only for the commands that are named in ``wanted``.

    Adding flags imports the core, which is slow.
    """
    parser = argparse.ArgumentParser(
        prog="weightpress",
        description="Convert model checkpoints between precisions, in a few hundred MB of memory.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"weightpress {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for run, text in _COMMANDS.items():
        name = run.__name__.replace("_", "-")
        command = subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        if name in wanted:
            from .flags import FLAGS

            FLAGS[name](command)
            command.set_defaults(command=name, run=run, parser=command)
    return parser


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    arguments = sys.argv[1:] if arguments is None else arguments
    flags = make_parser(arguments).parse_args(arguments)
    from .flags import apply_aliases

    apply_aliases(flags)
    return flags
