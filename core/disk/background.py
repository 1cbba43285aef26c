"""Running a background thread for the duration of a ``with`` block."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def in_background(name: str, work: Callable[[], None], stop: Callable[[], None]) -> Iterator[None]:
    """Run ``work`` on a thread during the block, then call ``stop`` and wait for the thread.

    ``stop`` must make ``work`` return. It is called even if Ctrl-C arrives while the thread starts.
    """
    thread = threading.Thread(target=work, name=f"weightpress-{name}")
    try:
        thread.start()
        yield
    finally:
        stop()
        if thread.is_alive():
            thread.join()
