"""The ``weightpress`` command: the only code that prints."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Sequence

from ..core.messages import WeightpressError


def main(arguments: Sequence[str] | None = None) -> int:
    # Our own threads use the cores, and starting OpenBLAS's takes time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from .arguments import parse

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A Windows console may not be UTF-8.
            stream.reconfigure(errors="backslashreplace")
    if arguments is None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    if arguments is None:  # Imports make many objects and no garbage.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    options = parse(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except WeightpressError as error:
        print(f"weightpress: error: {error.message.text('cli')}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("weightpress: interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As in "weightpress inspect X | head".
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
