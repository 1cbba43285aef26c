"""Keeping the recordings of Calibrate and Record Calls from one prompt to the next.

ComfyUI drops a node's output when another workflow runs or memory is short, and then runs the node
again. So the recordings are kept here, under a digest of the nodes that lead to them.
"""

from __future__ import annotations

import hashlib
import json
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from ...core.base.errors import Message
from . import folders
from .upstream import files_named, nodes_before

T = TypeVar("T")
MOST_KEPT = 4
IDLE_HOURS = 6


def recording_key(graph: Any, node_id: str | None) -> str | None:
    """A digest of a node, the nodes before it and their model files. None if there is no graph."""
    nodes = nodes_before(graph, node_id)
    if not nodes:
        return None
    # ComfyUI stores the result of a node's IS_CHANGED under "is_changed".
    settings = {
        name: [node["class_type"], node["inputs"], node.get("is_changed")]
        for name, node in nodes.items()
    }
    files = sorted(files_named(nodes.values(), (*folders.MODEL_KINDS, "loras")))
    text = json.dumps([settings, folders.stamp(files)], sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


class Recordings(Generic[T]):
    """Holds the few recordings that were used last, each until it has been idle for too long."""

    def __init__(self, most: int = MOST_KEPT, idle_seconds: float = IDLE_HOURS * 3600) -> None:
        self._most = most
        self._idle_seconds = idle_seconds
        self._lock = threading.RLock()
        self._alive: WeakValueDictionary[str, T] = WeakValueDictionary()
        """All that still exist, including those that only ComfyUI's cache holds."""
        self._held: dict[str, tuple[T, threading.Timer]] = {}
        self._started: set[str] = set()
        self._lost: set[str] = set()

    def get(self, key: str, make: Callable[[], T]) -> T:
        """The recording with this key, or else a new one."""
        with self._lock:
            if key in self._started and key not in self._alive:
                self._lost.add(key)
            return self._alive.setdefault(key, make())

    def hold(self, key: str) -> None:
        """Keep a recording that was just used, and let go of the oldest if there are too many."""
        with self._lock:
            recording = self._alive[key]
            self._release(key)
            timer = threading.Timer(self._idle_seconds, self._release, [key])
            timer.daemon = True
            self._held[key] = recording, timer
            self._started.add(key)
            timer.start()
            if len(self._held) > self._most:
                self._release(next(iter(self._held)))

    def forget(self, key: str) -> None:
        """Let go of a recording that the user has reset."""
        with self._lock:
            self._release(key)
            self._started.discard(key)
            self._lost.discard(key)

    def was_lost(self, key: str) -> bool:
        """Whether an earlier recording with this key was dropped to free its memory."""
        return key in self._lost

    def warnings(self, key: str) -> list[Message]:
        cause = (
            f"The recording started again: only the last {MOST_KEPT} recordings are kept, each for "
            f"{IDLE_HOURS} hours after its last run."
        )
        return [Message(cause)] if self.was_lost(key) else []

    def _release(self, key: str) -> None:
        with self._lock:
            if held := self._held.pop(key, None):
                held[1].cancel()
