"""Finding out whether ComfyUI will load an output, before it is written."""

from __future__ import annotations

from dataclasses import replace

from ..base.errors import Message, WeightpressError
from ..containers.row_order import BY_HEAD, ORDER_KEY
from ..loaders.checks import findings_in, wrong_because
from ..loaders.gguf import gguf_verdict
from ..loaders.host import header_of
from ..loaders.profile import LoaderProfile
from ..loaders.stock import stock_verdict
from ..loaders.verdict import Verdict
from ..probe.messages import Header
from .layout import Layout


def check_loading(layout: Layout) -> Layout:
    """Add the loader's verdict and its notes. With a host, this can take seconds.

    Raises an error if the source loads and the output would not.
    """
    plan, destination, profile = layout.plan, layout.destination, layout.profile
    convention = destination.convention
    layers = {name: weight for name, weight in layout.weights.items() if weight.format.quantized}
    oldest = convention.oldest_comfyui(layers)
    if profile.loader == "any" and oldest:  # ComfyUI may open a file for another program too.
        profile = destination.comfyui_profile(plan)
    if obstacle := _obstacle(layout, profile, oldest):
        verdict = wrong_because(obstacle, profile)
    else:
        verdict = _verdict(layout, profile)
    if verdict.refuses and verdict.reason and plan.target == "comfy":
        remedy = "Choose another format, name that layer in {keep}, or set {target_any}."
        raise WeightpressError.of(replace(verdict.reason, remedy=remedy, file=plan.container.path))
    formats = plan.formats if convention.name == "comfy" else ()
    notes = [*verdict.notes, *destination.comfyui.notes_on(formats, destination.is_gguf)]
    return replace(
        layout,
        plan=plan.with_notes(dict.fromkeys(notes) if convention.for_comfyui else ()),
        verdict=verdict,
        oldest_comfyui=None if obstacle or destination.is_gguf else oldest,
    )


def _obstacle(layout: Layout, profile: LoaderProfile, oldest: str | None) -> Message | None:
    """Why ComfyUI will not load the output, if that is clear without asking it."""
    plan = layout.plan
    if profile is not layout.profile:  # ``lay_out`` has checked the layers against its own profile.
        for finding in findings_in(layout.weights, profile, plan.container.path):
            return Message(finding.message.cause, tensor=finding.message.tensor)
    if oldest is None:
        return Message(
            f"ComfyUI does not read the {layout.destination.convention.name} convention."
        )
    if plan.metadata.get(ORDER_KEY) == BY_HEAD:
        return Message("The folder keeps its maker's order of q, k and v, and not ComfyUI's.")
    return Message("ComfyUI does not read shards.") if len(layout.files) > 1 else None


def _verdict(layout: Layout, profile: LoaderProfile) -> Verdict:
    (file,), weights = layout.files, layout.weights
    if profile.loader == "gguf":
        return gguf_verdict(profile, weights, file.metadata)

    def header() -> Header:
        extras = {name: tensor for entry in file.entries for name, tensor in entry.extras.items()}
        described = (tensor for entry in file.entries for tensor in entry.tensors())
        return header_of(described, extras, file.metadata)

    layers = {name: weight for name, weight in weights.items() if weight.format.quantized}
    needed = layout.destination.convention.needed_release(layers)
    return stock_verdict(profile, weights, needed, header)
