"""The flags of each command. Most come from the options that the core declares."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from ..core.base.errors import WeightpressError
from ..core.base.options import Kind, Option, Options
from ..core.base.sizes import parse_size
from ..core.base.text import brief
from ..core.disk.reader import absolute
from ..core.fitting.options import FitOptions
from ..core.formats.spellings import format_named
from ..core.loaders.options import HostOptions
from ..core.opening import LoadOptions
from ..core.planning.options import CastOptions, ConvertOptions, DequantizeOptions, QuantizeOptions
from ..core.saving.options import SaveOptions

_INPUT = "A model file, any one of its shards, an index or a folder."
_OTHER_SPELLINGS = {"base_dtype": ["--base_dtype"]}
_COMMON = {
    "input", "a", "b", "--format", "--size", "--bits", "--gpu", "--dtype", "--drop-unused",
    "--keep", "--artefact", "--config", "--lora", "--part", "-o", "--overwrite", "--dry-run",
    "--check", "--json", "workflow", "--ram", "--models", "--calibrate", "--bake-loras",
}  # fmt: skip


class Parser:
    """Adds the flags of one command, so that its help shows the common ones first."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._common = parser.add_argument_group("common options")
        self._others = parser.add_argument_group("other options")
        self._exclusive: dict[str, argparse._MutuallyExclusiveGroup] = {}

    def add_argument(self, *flags: str, exclusive_group: str | None = None, **details: Any) -> None:
        section = self._common if flags[0] in _COMMON else self._others
        if exclusive_group and exclusive_group not in self._exclusive:
            self._exclusive[exclusive_group] = section.add_mutually_exclusive_group()
        self._exclusive.get(exclusive_group or "", section).add_argument(*flags, **details)


def add_flags(command: str, parser: argparse.ArgumentParser) -> None:
    _FLAGS[command](sections := Parser(parser))
    sections.add_argument("-h", "--help", action="help", help="Show this help.")


def spellings_of(parser: argparse.ArgumentParser) -> dict[str, str]:
    return {flag: flag for action in parser._actions for flag in action.option_strings}


def apply_aliases(flags: argparse.Namespace) -> None:
    """Accept an input that is given with another tool's flag, such as ``--file``.

    Options that the user left out then get that tool's defaults, and not weightpress's.
    """
    if "convention" not in flags:  # Only the commands that write a model have such flags.
        return
    alias = getattr(flags, "input_alias", None)
    if bool(flags.input) == (alias is not None):
        flags.parser.error("name the input once")
    flags.input = flags.input or [alias]
    if alias and flags.command == "quantize":
        flags.convention = flags.convention or "legacy"
        if not (flags.preset or flags.like or flags.recipe):
            flags.preset = "text-encoder"
        flags.base_dtype = flags.base_dtype or "bf16"
    if alias and flags.command == "dequantize":
        flags.keep_unscaled = True


def _fit(parser: Parser) -> None:
    parser.add_argument("workflow", metavar="WORKFLOW", help="Its JSON, or a PNG that it made.")
    parser.add_argument(
        "-o", "--output", metavar="NEW.json", help="The new workflow. Default: beside the old one."
    )
    _add_options(parser, FitOptions)
    parser.add_argument(
        "--report",
        metavar="FILE",
        help="Write the result as .html, .json, or .md for a model card.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument("--quiet", action="store_true", help="Show no progress and no summary.")


def _quantize(parser: Parser) -> None:
    _add_inputs(parser)
    _add_options(parser, QuantizeOptions)
    _add_writing(parser)
    _add_input_alias(parser, "--file", "with --convention legacy --preset text-encoder, in BF16")


def _dequantize(parser: Parser) -> None:
    _add_inputs(parser)
    _add_options(parser, DequantizeOptions)
    _add_writing(parser, "--output-bf16-hf-path")
    _add_input_alias(parser, "--input-fp8-hf-path", "with --keep-unscaled")


def _apply_amax(parser: Parser) -> None:
    _add_inputs(parser)
    parser.add_argument("--artefact", required=True, metavar="JSON", help="The measured ranges.")
    parser.add_argument("--config", metavar="YAML", help="Formats and disabled layers.")
    parser.add_argument("--debug", action="store_true", help="List every tensor after the summary.")
    _add_options(parser, ConvertOptions)
    _add_writing(parser)
    _add_input_alias(parser, "--checkpoint", "as a flag")


def _convert(parser: Parser) -> None:
    _add_inputs(parser)
    _add_options(parser, CastOptions)
    _add_writing(parser)


def _inspect(parser: Parser) -> None:
    several = f"{_INPUT} Several, or a folder of many models, give one table."
    parser.add_argument("input", metavar="IN", nargs="+", help=several)
    parser.add_argument(
        "--check",
        action="store_true",
        help="Also read every value, and exit with 1 if a file has a problem.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument(
        "--gpu", metavar="NAME", help="Such as 'RTX 3060'. Default: this machine's."
    )
    _add_option(parser, "ram", QuantizeOptions.declared()["ram"])
    _add_options(parser, LoadOptions)
    _add_options(parser, HostOptions)


def _compare(parser: Parser) -> None:
    parser.add_argument("a", metavar="A", help="The reference.")
    parser.add_argument("b", metavar="B", help="The checkpoint to measure.")
    parser.add_argument("--json", action="store_true", help="Print JSON, with every tensor.")
    _add_option(parser, "source_layout", LoadOptions.declared()["source_layout"])
    _add_option(parser, "backend", SaveOptions.declared()["backend"])
    parser.add_argument("--quiet", action="store_true", help="Show no progress bar.")


def _demo(parser: Parser) -> None:
    parser.add_argument("-o", "--output", metavar="FOLDER", help="Keep the two files here.")


_FLAGS = {
    "fit": _fit,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "apply-amax": _apply_amax,
    "convert": _convert,
    "inspect": _inspect,
    "compare": _compare,
    "demo": _demo,
}


def _add_inputs(parser: Parser) -> None:
    several = f"{_INPUT} Several, or a wildcard, make a batch."
    parser.add_argument("input", metavar="IN", nargs="*", help=several)


def _add_writing(parser: Parser, *output_aliases: str) -> None:
    """Add the flags that all commands that write a model share."""
    parser.add_argument(
        "--lora",
        action="append",
        default=[],
        type=_lora,
        metavar="[PART=]FILE[:STRENGTH]",
        help="Merge a LoRA first, into every input or one part of a pipeline. May be repeated.",
    )
    parser.add_argument(
        "--lora-partial",
        action="store_true",
        help="Merge the layers of each LoRA that fit the model, and list the others.",
    )
    _add_options(parser, LoadOptions)
    parser.add_argument(
        "-o",
        "--output",
        *output_aliases,
        metavar="OUT",
        help="A .safetensors or .gguf file, or else a folder. A batch puts its outputs there. "
        "Default: a file beside the input.",
    )
    _add_options(parser, SaveOptions)
    parser.add_argument(
        "--report",
        type=_report,
        metavar="FILE",
        help="Write every figure, as .html or .json. In a batch, it compares the outputs.",
    )
    parser.add_argument(
        "--report-each", action="store_true", help="Write an HTML report beside each output."
    )
    parser.add_argument(
        "--save-recipe", type=absolute, metavar="FILE", help="Write the plan, as .yaml or .json."
    )
    parser.add_argument("--quiet", action="store_true", help="Show no progress bar and no summary.")


def _add_input_alias(parser: Parser, flag: str, meaning: str) -> None:
    parser.add_argument(flag, dest="input_alias", metavar="IN", help=f"The input, {meaning}.")


def _add_options(parser: Parser, options: type[Options]) -> None:
    for name, declared in options.declared().items():
        _add_option(parser, name, declared)


def _add_option(parser: Parser, name: str, declared: Option) -> None:
    """Add the flag for an option. Its default is None, so that the option's default applies."""
    by_kind: dict[Kind, dict[str, Any]] = {
        Kind.CHOICE: {"choices": declared.choices, "type": str.lower},
        Kind.SWITCH: {"action": "store_true", "default": None},
        Kind.TEXT: {"metavar": "NAME"},
        Kind.PATTERNS: {"action": "append", "metavar": "PATTERN"},
        Kind.SIZE: {"type": _size, "metavar": "SIZE"},
        Kind.NUMBER: {"type": float},
        Kind.SHARE: {"type": float, "metavar": "SHARE"},
        Kind.FILE: {"metavar": "FILE"},
        Kind.FOLDER: {"metavar": "DIR"},
    }
    text = declared.help.replace("%", "%%")  # argparse takes a help text as a template.
    if declared.kind is Kind.PATTERNS:
        text += " May be repeated."
    elif declared.default:
        text += f" Default: {declared.default}."
    arguments = by_kind[declared.kind]
    if name == "format":
        formats = partial(_formats, choices=declared.choices)
        arguments = {"type": formats, "choices": _SeveralOf(declared.choices), "metavar": "F[,F]"}
        arguments["action"] = "extend"
        text += " One or several of: %(choices)s."
    elif name == "part":
        arguments["action"] = "append"
        text += " May be repeated."
    flags = "--" + name.replace("_", "-"), *_OTHER_SPELLINGS.get(name, ())
    parser.add_argument(*flags, exclusive_group=declared.exclusive_group, help=text, **arguments)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except WeightpressError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _lora(text: str) -> tuple[str | None, str, float]:
    """Parse ``[PART=]FILE[:STRENGTH]``. A colon with no number after it is part of the path."""
    path, _, number = text.rpartition(":")
    try:
        # The number may have a decimal comma, which PowerShell turns into a space.
        strength = float(re.sub(r"(?<=\d)[, ](?=\d)", ".", number))
    except ValueError:
        if os.path.isfile(path) and not os.path.exists(text):
            cause = f"{brief(number)} is not a strength. Write it like {path}:0.8"
            raise argparse.ArgumentTypeError(cause) from None
        path = ""
    if not path or os.path.exists(text):
        path, strength = text, 1.0
    for_part = None if os.path.exists(path) else re.fullmatch(r"(\w+)=(.+)", path)
    return (for_part[1], for_part[2], strength) if for_part else (None, path, strength)


def _formats(text: str, choices: Collection[str]) -> list[str]:
    """PowerShell turns ``a,b`` into ``a b``, so spaces separate the names too."""
    try:
        return [format_named(name, choices) for name in text.replace(",", " ").split() or [text]]
    except WeightpressError as error:
        raise argparse.ArgumentTypeError(error.message.text("cli")) from None


class _SeveralOf(list[str]):
    """The choices for a flag whose value is a list of them."""

    def __contains__(self, names: Any) -> bool:
        return set(names) <= set(self)


def _report(text: str) -> Path:
    if not text.lower().endswith((".json", ".html")):
        raise argparse.ArgumentTypeError("the name must end in .html or .json")
    return absolute(text)
