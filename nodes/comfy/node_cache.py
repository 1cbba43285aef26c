"""Keeping ComfyUI's cache of node outputs true when a model file is replaced."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...core.base.errors import Message

_NOTICING_NODES = ("LoadCheckpointFP8", "SaveSafetensors")
"""These nodes notice by themselves when their file changes."""


def clear_cache_if_replacing(path: Path) -> list[Message]:
    """Call this just before writing a model. It returns a note if the cache will be cleared.

    ComfyUI caches a loader's output, and all that is made from it, by the file's name alone. It has
    no way to drop single entries, so this asks for what its button "Free model and node cache"
    does. That happens when the running prompt ends, before the next one starts.
    """
    try:
        from server import PromptServer

        queue = PromptServer.instance.prompt_queue
        if not path.exists() and not _was_loaded(path, queue):
            return []
        queue.set_flag("free_memory", True)
    except (ImportError, AttributeError, LookupError):
        if not path.exists():
            return []
        cause = "A loader that has opened the old file of this name still gives the old weights."
        return [Message(cause, "Restart ComfyUI before you use the new file.")]
    cause = (
        "This replaces a file, so ComfyUI's cache is cleared after this run. Loaders give the new "
        "weights from the next run on."
    )
    return [Message(cause, is_note=True)]


def _was_loaded(path: Path, queue: Any) -> bool:
    """Whether an earlier prompt opened a file of this name, which has since been deleted."""
    prompts = (entry["prompt"][2] for entry in queue.get_history().values())
    nodes = (node for prompt in prompts for node in prompt.values())
    return any(
        isinstance(value, str) and f"/{value}".replace("\\", "/").endswith(f"/{path.name}")
        for node in nodes
        if node.get("class_type") not in _NOTICING_NODES
        for value in node.get("inputs", {}).values()
    )
