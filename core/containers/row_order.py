"""Finding out the order of the rows in MiniMax H3's fused q, k and v.

The maker's shards have q, k and v of the first head, then those of the second, and so on. ComfyUI
has all of q, then k, then v. The names and the shapes are the same, so only the files around the
weights can tell the two apart.

The maker's order is recognized by the class ``MiniMaxH3DiTModel``. A folder that is written in
ComfyUI's order therefore loses the ``_class_name`` in its config.
"""

from __future__ import annotations

import re
from dataclasses import replace

from ..base.errors import Finding, Message
from .base import Container
from .folders import standard_stem
from .pipelines import class_of

MAKERS_CLASS = "MiniMaxH3DiTModel"
FUSED = re.compile(r"(.*\.)?blocks\.\d+\.attn\.qkv_proj\.(weight|bias)")
HEAD_ROWS = 128
"""The rows of one head in every released model."""
ORDER_KEY = "weightpress_qkv_order"
"""The metadata key under which an output records its order, so that it is never reordered twice."""
BY_HEAD, STACKED = "by_head", "stacked"
_MARKER = "token_refiner.blocks.0.attn.qkv_proj.weight"


def order_of(container: Container) -> str | None:
    """``BY_HEAD`` or ``STACKED``, or None if nothing tells the order."""
    for member in container.members:
        if ORDER_KEY in member.metadata:
            return member.metadata[ORDER_KEY]
    # A file with a name of its own may be ComfyUI's, even if it lies in the maker's folder.
    is_makers = class_of(container) == MAKERS_CLASS and _is_named_by_a_library(container)
    return BY_HEAD if is_makers else None


def with_findings(container: Container) -> Container:
    """Add a finding if the rows are in the maker's order, or a warning if they may be."""
    first, *others = container.members
    if not any(_MARKER in member.tensors for member in container.members):
        return container
    order = order_of(container)
    if order == BY_HEAD:
        cause = "its q, k and v alternate by head, which is its maker's order and not ComfyUI's."
        remedy = "A converted file has ComfyUI's order."
        finding = Finding("row_order", Message(cause, remedy, container.path))
        first = first._replace(findings=(*first.findings, finding))
    elif not order and (class_of(container) == MAKERS_CLASS or _is_named_by_a_library(container)):
        cause = (
            "it may have the order of q, k and v that MiniMax H3's maker uses, but it is taken to "
            "have ComfyUI's."
        )
        remedy = "If it is the maker's, give their folder, with its config.json and file names."
        first = first._replace(notes=(*first.notes, Message(cause, remedy, container.path)))
    return replace(container, members=(first, *others))


def _is_named_by_a_library(container: Container) -> bool:
    return bool(standard_stem(container.index or container.members[0].file.path))
