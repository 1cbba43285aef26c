"""Reordering the rows of a fused q, k and v between ComfyUI's order and one that goes by head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..base.errors import FROM_ORIGINAL, WeightpressError
from ..base.text import brief
from ..containers.base import Container
from ..containers.pipelines import class_of
from ..containers.row_order import BY_HEAD, FUSED, HEAD_ROWS, MAKERS_CLASS, ORDER_KEY, STACKED
from ..disk.tensors import JoinedTensor
from ..weights.encoded import Encoded
from ..weights.joined import stacked
from ..weights.plan import Plan
from ..weights.weights import Stored, Weight


@dataclass(frozen=True, eq=False, kw_only=True)
class _Reordered(Stored):
    """A stored weight whose runs of rows are read in another order."""

    order: object
    """The fingerprint of the source, and the runs."""

    @property
    def fingerprint(self) -> object:
        return self.order


def head_rows(container: Container) -> int:
    rows = container.config.get("attention_head_dim", HEAD_ROWS)
    if type(rows) is not int or rows < 1:
        cause = f"its config has attention_head_dim = {brief(rows)}, which is no size."
        raise WeightpressError(cause, "Download the config again.", container.path)
    return rows


def stacked_by_role(weight: Stored, rows: int) -> Stored:
    """Reorder a weight from q, k and v per head to all of q, then all of k, then all of v.

    ``rows`` is the number of rows in one head.
    """
    heads = _heads(weight, rows)
    order = [3 * head + role for role in range(3) for head in range(heads)]
    return _stored_in_order(weight, _runs(order, rows))


def for_makers_folder(plan: Plan) -> Plan:
    """Restore the maker's order of rows, for an output folder that gets the maker's config.

    A plan that was made for ComfyUI keeps ComfyUI's order.
    """
    if plan.is_for_comfyui or plan.metadata.get(ORDER_KEY) != STACKED:
        return plan
    if class_of(plan.container) != MAKERS_CLASS:
        return plan
    weights, rows = dict(plan.weights), head_rows(plan.container)
    for name in filter(FUSED.fullmatch, plan.weights):
        heads = _heads(weights[name], rows)
        order = [role * heads + head for head in range(heads) for role in range(3)]
        weights[name] = _in_order(weights[name], _runs(order, rows))
    reordered = [
        finding.message for finding in plan.container.findings if finding.kind == "row_order"
    ]
    notes = tuple(note for note in plan.notes if note not in reordered)
    metadata = {**plan.metadata, ORDER_KEY: BY_HEAD}
    return replace(plan, weights=weights, metadata=metadata, notes=notes)


def _heads(weight: Weight, rows: int) -> int:
    height = weight.matrix[0]
    if len(weight.shape) not in (1, 2) or not height or height % (3 * rows):
        cause = f"it is {list(weight.shape)}, which is not q, k and v in heads of {rows} rows."
        remedy = "Check that it is MiniMax H3, with its own config."
        raise WeightpressError(cause, remedy, weight.path, weight.name)
    return height // (3 * rows)


def _runs(order: Sequence[int], rows: int) -> list[range]:
    return [range(index * rows, (index + 1) * rows) for index in order]


def _in_order(weight: Weight, runs: Sequence[range]) -> Weight:
    if isinstance(weight, Stored):
        return _stored_in_order(weight, runs)
    if isinstance(weight, Encoded):
        return replace(weight, source=_in_order(weight.source, runs))
    return stacked([(weight, run) for run in runs])


def _stored_in_order(weight: Stored, runs: Sequence[range]) -> Stored:
    """Reorder the rows of the codes and the scales as bytes, so that no value changes."""
    if len(runs[0]) % weight.row_multiple:
        cause = f"its rows must be reordered, but in {weight.format.name} its heads share scales."
        raise WeightpressError(cause, FROM_ORIGINAL, weight.path, weight.name)
    tensors = dict(weight.tensors)
    for role, part in weight.layout.items():
        if part.stripe:
            tensor = tensors[role]
            spans = tuple((tensor, range(*part.span(run, weight.matrix[0])[:2])) for run in runs)
            tensors[role] = JoinedTensor(tensor.dtype, tensor.shape, spans)
    return _Reordered(
        name=weight.name,
        shape=weight.shape,
        format=weight.format,
        inputs=weight.inputs,
        tensors=tensors,
        order=(weight.fingerprint, runs),
    )
