"""Choosing a format for a GPU, from its memory and from the matmuls that it has.

The order of preference follows the errors as run, in ``docs/benchmarks.md``. Rotated INT8 has the
least of the native 8-bit formats, and w4a8 the least of those with 4 bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..architectures.families import is_text_encoder
from ..base.errors import Message
from ..base.sizes import format_size
from ..checkpoint import StepContext
from ..formats import FORMATS
from ..hardware.gpus import Gpu, runs_natively
from ..weights.plan import Plan

RECOMMENDED = "recommended"
_BEST, _SMALL = "int8-convrot", "w4a8"
_GGUF_LADDER = ("q8_0", "q6_k", "q5_k_m", "q4_k_m")


class Recommendation(NamedTuple):
    format: str | None
    """With a size, this is the narrowest format of the mix. None leaves that to the budget."""
    size: int | None
    reason: str


def prefers_gguf(plan: Plan, gpu: Gpu | None) -> bool:
    """GGUF has the least error for its size, and costs no speed where no format is native."""
    return not (gpu and gpu.native) and not is_text_encoder(plan.weights)


def recommend(
    plan: Plan,
    context: StepContext,
    gpu: Gpu | None,
    limit: int | None,
    size_in: Callable[[str], int],
) -> Recommendation:
    """``limit`` is the size that the user asked for. ``size_in`` gives the file's in a format."""
    room = limit or (gpu.room if gpu else None)
    card = gpu.short_name if gpu else "every GPU"
    where = format_size(limit) if limit else "its memory"

    def fits(format: str) -> bool:
        return room is None or size_in(format) <= room

    def best(format: str, why: str) -> Recommendation:
        check = f" It fits {where}." if room else " That GPU's memory is unknown." if gpu else ""
        return Recommendation(format, None, f"{format}, because {why}.{check}")

    def too_large(format: str, why: str) -> Recommendation:
        if limit:
            return Recommendation(None, limit, f"a mix of formats that fits {where}.")
        offload = "It is larger than the GPU's memory even so, and ComfyUI will offload a part."
        return Recommendation(format, None, f"{format}, because {why}. {offload}")

    if context.destination.is_gguf:
        why = f"no format is native on {card}" if gpu else "GGUF runs on every GPU"
        why = why if prefers_gguf(plan, gpu) else "the output is GGUF"
        if format := next(filter(fits, _GGUF_LADDER), None):
            return best(format, why)
        return too_large(_GGUF_LADDER[-1], why)
    if is_text_encoder(plan.weights) and _loads(_BEST, context) and gpu and gpu.native:
        why = "it has the least error at 8 bits"
        return best(_BEST, why) if fits(_BEST) else too_large(_BEST, why)
    if not _is_usable(_BEST, context, gpu):
        why = f"{_BEST} is not native on {card}"
        if not _loads(_BEST, context):
            why = f"this ComfyUI or convention does not have {_BEST}"
        found = best("fp8", why) if fits("fp8") else too_large("fp8", why)
        return found._replace(reason=f"{found.reason} {gpu.caveat if gpu else ''}".strip())
    if fits(_BEST):
        return best(_BEST, f"it has the least error of the formats that are native on {card}")
    if not _is_usable(_SMALL, context, gpu):
        return too_large(_BEST, f"the smaller native formats on {card} have far more error")
    why = f"both are native on {card}, and {_BEST} alone does not fit {where}"
    if room and fits(_SMALL):
        mix = f"{_SMALL} mixed with {_BEST} to {format_size(room)}"
        return Recommendation(_SMALL, room, f"{mix}, because {why}.")
    return too_large(_SMALL, f"it has the least error of the small formats native on {card}")


def better_than_fp8(plan: Plan, context: StepContext, gpu: Gpu | None) -> list[Message]:
    """A note for a user who named no format, if the GPU has a better one than the default."""
    if gpu is None or not context.destination.convention.holds(FORMATS[_BEST]):
        return []
    if _is_usable(_BEST, context, gpu):
        cause = f"On {gpu.short_name}, {_BEST} is native and has less error than fp8."
    elif prefers_gguf(plan, gpu):
        cause = f"No format is native on {gpu.short_name}, and q8_0 has less error than fp8."
    else:
        return []
    return [Message(cause, "For the best choice, set {recommended}.", is_note=True)]


def _loads(format: str, context: StepContext) -> bool:
    is_held = context.destination.convention.holds(FORMATS[format])
    return is_held and format in context.profile.formats


def _is_usable(format: str, context: StepContext, gpu: Gpu | None) -> bool:
    return bool(gpu and runs_natively(FORMATS[format], gpu) and _loads(format, context))
