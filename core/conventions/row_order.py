"""Presenting a model whose q, k and v alternate by head in ComfyUI's order of rows."""

from __future__ import annotations

from ..containers.row_order import BY_HEAD, FUSED, ORDER_KEY, STACKED, order_of
from ..renaming.heads import head_rows, stacked_by_role
from ..weights.weights import Stored
from .claims import TensorClaims


def read(claims: TensorClaims) -> None:
    """Reorder q, k and v. Call this after the layers are found, so that scales move with rows."""
    if not claims.container.members or order_of(claims.container) != BY_HEAD:
        return
    claims.metadata[ORDER_KEY] = STACKED
    with claims.attempt():
        rows = head_rows(claims.container)
        for name in filter(FUSED.fullmatch, claims.stored):
            if name in claims.layers:
                claims.layers[name] = stacked_by_role(claims.layers[name], rows)
            elif name in claims.tensors:
                plain = stacked_by_role(Stored.plain(name, claims.tensors[name]), rows)
                claims.stored[name] = claims.tensors[name] = plain.tensors["weight"]
