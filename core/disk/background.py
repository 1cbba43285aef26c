"""A thread that lasts as long as a block."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def in_background(name: str, work: Callable[[], None], stop: Callable[[], None]) -> Iterator[None]:
    """``stop`` makes ``work`` return. It is called even after Ctrl-C while the thread starts."""
    thread = threading.Thread(target=work, name=f"weightpress-{name}")
    try:
        thread.start()
        yield
    finally:
        stop()
        if thread.is_alive():
            thread.join()
