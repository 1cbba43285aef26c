"""The flags of each command."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from ..core.conventions import WRITERS
from ..core.conventions.fp4 import LAYOUTS
from ..core.dtypes import COMPUTE
from ..core.families import PRESETS
from ..core.formats import FORMATS
from ..core.messages import WeightpressError
from ..core.plan import EFFORTS, TARGETS
from ..core.sizes import parse_size
from ..kernels import BACKENDS

Parser = argparse.ArgumentParser
_INPUT = "a model file, any one of its shards, an index or a folder"


def settle(options: argparse.Namespace) -> None:
    """Fill in what other tools' flags, and the convention, imply."""
    if "convention" not in options:
        return
    alias = getattr(options, "input_alias", None)
    if (options.input is None) == (alias is None):
        options.parser.error("name the input once")
    options.input = options.input or alias
    if alias and options.command == "quantize":
        options.convention = options.convention or "legacy"
        if not (options.preset or options.like or options.recipe):
            options.preset = "text-encoder"
        options.base_dtype = options.base_dtype or "bf16"
    if alias and options.command == "dequantize":
        options.keep_unscaled = True
    options.convention = options.convention or "comfy"
    if not WRITERS[options.convention].for_comfyui:
        options.target = "any"


def quantize(parser: Parser) -> None:
    parser.add_argument("--format", choices=FORMATS, help="default: fp8 (E4M3)")
    parser.add_argument(
        "--effort",
        choices=EFFORTS,
        help="best seeks the least error; auto, the default, is best below 8 bits or calibrated",
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave layers whose names contain this (* is any text); may be repeated",
    )
    layers = parser.add_mutually_exclusive_group()
    layers.add_argument("--preset", choices=PRESETS, help="choose the layers by a published list")
    layers.add_argument("--like", metavar="FILE", help="take the layer plan of a quantized model")
    layers.add_argument("--recipe", metavar="FILE", help="patterns and formats, in YAML or JSON")
    parser.add_argument(
        "--like-input-scales", action="store_true", help="take its input scales too"
    )
    parser.add_argument(
        "--calibration", metavar="FILE", help="the statistics that Save Amax Artefact wrote"
    )
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--size", type=_size, help="pick each layer's format to fit, as in 11GB")
    budget.add_argument("--bits", type=float, help="likewise, to a mean such as 6.25 bits a weight")
    parser.add_argument(
        "--gpu", metavar="NAME", help="fit with formats that this GPU runs, and warn of others"
    )
    parser.add_argument(
        "--base-dtype",
        "--base_dtype",
        choices=COMPUTE,
        help="cast the other floating-point tensors",
    )
    _loader(parser)
    _writing(parser)
    _input_alias(parser, "--file", "with --convention legacy --preset text-encoder, in BF16")


def dequantize(parser: Parser) -> None:
    parser.add_argument("--dtype", choices=COMPUTE, default="bf16", help="default: bf16")
    parser.add_argument(
        "--keep-unscaled", action="store_true", help="leave weights whose scale is missing in FP8"
    )
    _writing(parser, "--output-bf16-hf-path")
    _input_alias(parser, "--input-fp8-hf-path", "with --keep-unscaled")


def apply_amax(parser: Parser) -> None:
    parser.add_argument("--artefact", required=True, metavar="JSON", help="the measured ranges")
    parser.add_argument("--config", metavar="YAML", help="formats and disabled layers")
    parser.add_argument("--debug", action="store_true", help="list every tensor after the summary")
    _loader(parser)
    _writing(parser)
    _input_alias(parser, "--checkpoint", "as a flag")


def convert(parser: Parser) -> None:
    _loader(parser)
    _writing(parser)


def _input_alias(parser: Parser, flag: str, meaning: str) -> None:
    parser.add_argument(flag, dest="input_alias", metavar="IN", help=f"the input, {meaning}")


def _source_layout(parser: Parser) -> None:
    parser.add_argument(
        "--source-layout", choices=LAYOUTS, help="how NVFP4 is laid out, if the file does not say"
    )


def _weights_key(parser: Parser) -> None:
    parser.add_argument(
        "--weights-key", metavar="KEY", help="which dict holds the weights, if a pickle has several"
    )


def inspect(parser: Parser) -> None:
    parser.add_argument("input", metavar="IN", help=_INPUT)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--gpu", metavar="NAME", help="such as 'RTX 3060'; default: this machine's")
    _weights_key(parser)
    _source_layout(parser)


def compare(parser: Parser) -> None:
    parser.add_argument("a", metavar="A", help="the reference")
    parser.add_argument("b", metavar="B", help="the checkpoint to measure")
    parser.add_argument("--json", action="store_true", help="print JSON, with every tensor")
    _running(parser)


def demo(parser: Parser) -> None:
    parser.add_argument("-o", "--output", metavar="FOLDER", help="keep the two files here")


def _loader(parser: Parser) -> None:
    parser.add_argument(
        "--fp8-matmul",
        action="store_true",
        help="use FP8 matmul even without input scales: faster, but large inputs clip",
    )
    parser.add_argument(
        "--target",
        choices=TARGETS,
        default="comfy",
        help="'any' also writes models that ComfyUI would misread",
    )


def _writing(parser: Parser, *output_aliases: str) -> None:
    parser.add_argument("input", metavar="IN", nargs="?", help=_INPUT)
    parser.add_argument(
        "--lora",
        action="append",
        default=[],
        type=_lora,
        metavar="FILE[:STRENGTH]",
        help="merge a LoRA first; may be repeated",
    )
    _weights_key(parser)
    group = parser.add_argument_group("output")
    group.add_argument(
        "-o",
        "--output",
        *output_aliases,
        metavar="OUT",
        help="a .safetensors file, or else a folder; default: a file beside the input",
    )
    group.add_argument("--convention", choices=WRITERS, help="default: comfy")
    group.add_argument("--shard-size", type=_size, metavar="SIZE", help="such as 5GB or 2GiB")
    group.add_argument("--overwrite", action="store_true", help="replace an existing output")
    group.add_argument("--dry-run", action="store_true", help="show the plan and write nothing")
    group.add_argument(
        "--report", type=_report, metavar="FILE", help="every figure, as .html or .json"
    )
    group.add_argument(
        "--save-recipe", type=Path, metavar="FILE", help="the plan, as .yaml or .json"
    )
    _running(parser)


def _running(parser: Parser) -> None:
    _source_layout(parser)
    parser.add_argument("--backend", choices=["auto", *BACKENDS], default="auto")
    parser.add_argument("--quiet", action="store_true", help="no progress bar and no summary")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except WeightpressError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _lora(text: str) -> tuple[str, float]:
    """A Windows path has a colon too, but no number after its last one."""
    path, _, strength = text.rpartition(":")
    try:
        return (path, float(strength)) if path and not os.path.exists(text) else (text, 1.0)
    except ValueError:
        return text, 1.0


def _report(text: str) -> Path:
    if not text.lower().endswith((".json", ".html")):
        raise argparse.ArgumentTypeError("the name must end in .html or .json")
    return Path(text).absolute()
