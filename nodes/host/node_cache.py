"""Keeping ComfyUI's cache of node outputs true when a model file is replaced."""

from __future__ import annotations

from pathlib import Path

from ...core.base.errors import Message

_written: set[Path] = set()


def clear_cache_if_replacing(path: Path) -> list[Message]:
    """Call this just before writing a model. It returns a note if the cache will be cleared.

    ComfyUI caches a loader's output, and all that is made from it, by the file's name alone. It has
    no way to drop single entries, so this asks for what its button "Free model and node cache"
    does. That happens when the running prompt ends, before the next one starts.
    """
    # A loader may also still hold a file that was saved earlier and has since been deleted.
    is_replacing = path.exists() or path in _written
    _written.add(path)
    if not is_replacing:
        return []
    try:
        from server import PromptServer

        PromptServer.instance.prompt_queue.set_flag("free_memory", True)
    except (ImportError, AttributeError):
        cause = "A loader that has opened the old file of this name still gives the old weights."
        return [Message(cause, "Restart ComfyUI before you use the new file.")]
    cause = (
        "This replaces a file, so ComfyUI's cache is cleared after this run. Loaders give the new "
        "weights from the next run on."
    )
    return [Message(cause, advice=True)]
