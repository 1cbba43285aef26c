"""The step that leaves out the tensors that no loader reads."""

from __future__ import annotations

from dataclasses import replace

from ..architectures.unused import unused_tensors
from ..base.errors import Message
from ..base.sizes import format_size
from ..base.text import counted
from ..checkpoint import Checkpoint, Step, StepContext
from ..weights.plan import Plan


def without_unused(checkpoint: Checkpoint, is_wanted: bool) -> Checkpoint:
    """``is_wanted`` is the value of the option ``drop_unused``."""
    if not is_wanted:
        return checkpoint
    if unused_tensors(checkpoint.opened.weights):
        return checkpoint.then(_DropUnused())
    note = Message("It has no EMA copy and no state of a trainer to leave out.", is_note=True)
    return replace(checkpoint, opened=checkpoint.opened.with_notes([note]))


def dropped(plan: Plan) -> Plan:
    """The plan without its unused tensors, and with a note on them."""
    if not (unused := unused_tensors(plan.weights)):
        return plan
    size = format_size(sum(plan.weights[name].nbytes for name in unused))
    largest, gone = max(unused, key=lambda name: plan.weights[name].nbytes), set(unused)
    cause = (
        f"It leaves out {size} in {counted(len(unused), 'tensor')} that no loader reads, such as "
        f"{largest}."
    )
    return replace(
        plan,
        container=replace(plan.container, variant=plan.container.variant or "pruned"),
        weights={name: weight for name, weight in plan.weights.items() if name not in gone},
        unscaled={name: error for name, error in plan.unscaled.items() if name not in gone},
    ).with_notes([Message(cause, is_note=True)])


class _DropUnused(Step[None]):
    def match(self, plan: Plan) -> None:
        pass

    def apply(self, plan: Plan, context: StepContext) -> Plan:
        return dropped(plan)
