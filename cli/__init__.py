"""The ``weightpress`` command: the only code that prints."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Sequence

from ..core.base.errors import WeightpressError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code.

    If ``arguments`` is None, this runs as the program: it reads ``sys.argv``, handles SIGTERM like
    Ctrl-C, and tunes the garbage collector.
    """
    # weightpress uses every core with its own threads, and OpenBLAS's threads are slow to start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from .parser import parse
    from .terminal import prepare_streams, say

    prepare_streams()
    if arguments is None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    if arguments is None:  # Imports create many objects but no garbage, so collect less often.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    flags = parse(arguments)
    try:
        flags.run(flags)
    except WeightpressError as error:
        say(f"weightpress: error: {error.message.text('cli')}", sys.stderr)
        return 1
    except KeyboardInterrupt:
        say("weightpress: interrupted.", sys.stderr)
        return 130
    return 0
