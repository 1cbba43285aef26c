"""The list of commands, and parsing a command line."""

from __future__ import annotations

import argparse
import os
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from .. import __version__
from ..core.base.text import brief, printable, suggestion
from . import commands


class _Command(NamedTuple):
    run: Callable[[argparse.Namespace], None]
    summary: str
    arguments: str
    examples: Sequence[str]


_COMMANDS = {
    "fit": _Command(
        commands.fit,
        "Convert all models of a workflow for one PC, and switch its loaders.",
        "WORKFLOW --comfyui DIR",
        (
            "workflow.json --comfyui D:/ComfyUI",
            "picture.png --comfyui D:/ComfyUI --calibrate --report proof.html",
        ),
    ),
    "quantize": _Command(
        commands.quantize,
        "Make a model smaller: scaled FP8, unless another format is given.",
        "IN [--format F] [-o OUT]",
        (
            "model.safetensors --format recommended",
            "model.safetensors --format Q4_K_M -o small.gguf",
            "model.safetensors --size 11GB --dry-run",
        ),
    ),
    "dequantize": _Command(
        commands.dequantize,
        "Turn a quantized model back into BF16, FP16 or FP32.",
        "IN [--dtype D] [-o OUT]",
        ("model_Q8_0.gguf --dtype fp16",),
    ),
    "apply-amax": _Command(
        commands.apply_amax,
        "Quantize to FP8 or NVFP4 with the scales of an amax artefact.",
        "IN --artefact JSON [-o OUT]",
        ("model.safetensors --artefact amax.json --config layers.yaml",),
    ),
    "convert": _Command(
        commands.convert,
        "Repair a model, cast it, or move it to another convention or container.",
        "IN [--dtype D] [-o OUT]",
        (
            "model.ckpt --dtype fp16 --drop-unused",
            "download.safetensors",
            "FLUX.2-dev --part text_encoder",
        ),
    ),
    "inspect": _Command(
        commands.inspect,
        "Say what models are, and what would go wrong in ComfyUI.",
        "IN [IN ...]",
        ("ComfyUI/models", "model.safetensors --check"),
    ),
    "compare": _Command(
        commands.compare,
        "Measure the error of B against A, layer by layer.",
        "A B",
        ("model.safetensors model_Q4_K_M.gguf",),
    ),
    "demo": _Command(
        commands.demo,
        "Make a small model, quantize it and show the report. Needs no GPU.",
        "",
        ("-o demo",),
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        """Names such as int8-convrot stay whole, so that they can be copied."""
        return textwrap.wrap(text, width, break_on_hyphens=False)


def _with_examples(summary: str, examples: Sequence[str]) -> str:
    return "\n  weightpress ".join([f"{summary}\n\nexamples:", *examples])


def make_parser(wanted: str) -> argparse.ArgumentParser:
    """Build the parser, with flags only for the command that is ``wanted``.

    Adding flags imports the core, which is slow.
    """
    summary = "Convert model checkpoints between precisions, in a few hundred MB of memory."
    usual = (
        f"{name} {_COMMANDS[name].examples[0]}"
        for name in ("fit", "quantize", "convert", "inspect")
    )
    parser = _Parser(
        prog="weightpress",
        description=_with_examples(summary, ["model.safetensors", *usual]),
        formatter_class=_Formatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"weightpress {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (run, text, arguments, examples) in _COMMANDS.items():
        command = subparsers.add_parser(
            name,
            help=text,
            usage=" ".join(filter(None, ["%(prog)s", arguments, "[options]"])),
            description=_with_examples(text, [f"{name} {example}" for example in examples]),
            formatter_class=_Formatter,
            allow_abbrev=False,
            add_help=False,
        )
        if name == wanted:
            from .flags import add_flags

            add_flags(name, command)
            command.set_defaults(command=name, run=run, parser=command)
    return parser


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    words = _with_command(sys.argv[1:] if arguments is None else arguments)
    flags, extra = make_parser(words[0] if words else "").parse_known_args(words)
    from .flags import apply_aliases, spellings_of
    from .mistakes import missing_flag

    if unknown := next((word.partition("=")[0] for word in extra if word.startswith("-")), None):
        offer = suggestion(unknown, spellings_of(flags.parser)) or "See --help."
        flags.parser.error(f"there is no flag {unknown}. {offer}")
    if mistake := missing_flag(flags, extra, words):
        flags.parser.error(mistake)
    if extra and not isinstance(getattr(flags, "input", None), list):
        flags.parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if extra:  # Inputs may follow the flags too.
        flags.input += extra
    apply_aliases(flags)
    return flags


def _with_command(words: Sequence[str]) -> Sequence[str]:
    """A command line that starts with a file or a folder inspects it."""
    if not words or words[0] in _COMMANDS or words[0].startswith("-"):
        return words
    if os.path.exists(words[0]) or not set(words[0]).isdisjoint("./\\*?"):
        return ["inspect", *words]
    offer = suggestion(words[0].lower(), {name: name for name in _COMMANDS})
    offer = offer or f"The commands are {', '.join(_COMMANDS)}."
    make_parser("").error(f"there is no command {brief(words[0])}. {offer}")
