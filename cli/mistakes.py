"""Recognizing a value that was typed without its flag, which would be taken for an input."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress

from ..core.base.dtypes import COMPUTE
from ..core.base.errors import WeightpressError
from ..core.base.text import command_line
from ..core.formats.spellings import format_named
from ..core.planning.options import QuantizeOptions
from .inputs import is_wildcard


def missing_flag(flags: Namespace, extra: Sequence[str], arguments: Sequence[str]) -> str | None:
    """A sentence that names the flag that one of the words lacks, with the mended command.

    ``extra`` are the words for which the parser found no place.
    """
    if "convention" not in flags:  # Only the commands that write a model have such flags.
        return None
    later = [*flags.input[1:], *extra]
    absent = [text for text in later if not (os.path.exists(text) or is_wildcard(text))]
    flagged = {text: flag for text in absent if (flag := _flag_for(text, flags))}
    others = [text for text in later if text not in flagged]
    if flags.lora and any(re.fullmatch(r"\d*[.,]?\d+", text) for text in absent):
        return (
            "a LoRA's strength follows its file after a colon, as in --lora style.safetensors:0.8"
        )
    # A longer list is a batch, which reports a missing input and goes on with the others.
    if len(others) == 1 and others[0] in absent and not flags.output:
        flagged[others[0]] = "-o"
    if not flagged:
        return None
    mended = (one for word in arguments for one in filter(None, [flagged.get(word), word]))
    text, flag = next(iter(flagged.items()))
    return f"there is no input {text}. Is {flag} missing before it? {command_line(mended)}"


def _flag_for(text: str, flags: Namespace) -> str | None:
    if text.lower() in COMPUTE and "dtype" in flags:
        return "--dtype"
    if "format" in flags:
        if text.lower() in COMPUTE:
            return "--format"  # That flag's own error then names the right command.
        with suppress(WeightpressError):
            for name in text.split(","):
                format_named(name, QuantizeOptions.declared()["format"].choices)
            return "--format"
    return None
