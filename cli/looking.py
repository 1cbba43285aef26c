"""The commands that only read."""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

from .terminal import answer, progress_bar


def inspect(options: Namespace) -> None:
    from ..core.inspection import inspect

    found = inspect(
        options.input,
        source_layout=options.source_layout,
        gpu=options.gpu,
        weights_key=options.weights_key,
    )
    answer(_json(found.to_dict()) if options.json else found.text("cli"))


def compare(options: Namespace) -> None:
    from ..core.checkpoint import load
    from ..core.compare import compare

    a, b = (load(path, source_layout=options.source_layout) for path in (options.a, options.b))
    with progress_bar(options.quiet) as progress:
        comparison = compare(a, b, backend=options.backend, progress=progress)
    answer(_json(comparison.to_dict()) if options.json else str(comparison))


def _json(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2, allow_nan=False)
