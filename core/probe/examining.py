"""Reading, off the models that a loader built, what became of each tensor of the file."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .messages import Header, Outcome, Role
from .weightless import Weightless, is_quantized

_SIZE_MISMATCH = re.compile(r"size mismatch for (\S+): .*?(\[[\d, ]*\]).*?(\[[\d, ]*\])")


class _Slot(NamedTuple):
    """One parameter of a model."""

    name: str
    role: Role
    shape: list[int]
    """The shape that the model expects."""
    tensor: torch.Tensor | None


def examine(
    outcome: Outcome, header: Header, models: Sequence[torch.nn.Module], mode: Weightless
) -> None:
    """Fill in ``outcome``."""
    used: set[str] = set()
    filled: list[tuple[_Slot, frozenset[str]]] = []
    for model in models:
        slots = [(slot, _sources(slot.tensor, mode)) for slot in _slots(model)]
        filled += [(slot, sources) for slot, sources in slots if sources]
        outcome["missing"] |= _missing(model, slots)
        used.update(*(sources for _, sources in slots), *map(mode.sources, model.buffers()))
    homes = Counter(name for _, sources in filled for name in sources)
    for slot, sources in filled:
        assert slot.tensor is not None
        weights = [name for name in sources if name.endswith(".weight")]
        if len(weights) != 1 or homes[weights[0]] > 1:
            continue  # The loader fused this tensor with others, or split it.
        name, shape = weights[0], list(slot.tensor.shape)
        if is_quantized(slot.tensor):
            outcome["scaled"][name] = slot.shape
        elif shape != slot.shape:
            outcome["misshapen"][name] = shape, slot.shape
        if slot.role != "other":
            outcome["roles"][name] = slot.role
    for name, actual, expected in _SIZE_MISMATCH.findall(outcome["error"] or ""):
        outcome["misshapen"][name] = json.loads(actual), json.loads(expected)
    outcome["unused"] = [
        name
        for name in header["tensors"]
        if name not in used and name not in header["declarations"]
    ]
    outcome["widths_read"] = sorted(mode.widths_read)


def _sources(tensor: torch.Tensor | None, mode: Weightless) -> frozenset[str]:
    return frozenset() if tensor is None else mode.sources(tensor)


def _missing(
    model: torch.nn.Module, slots: Sequence[tuple[_Slot, frozenset[str]]]
) -> dict[str, list[int]]:
    """The empty parameters of the network that holds all the filled ones.

    That is one text encoder, the diffusion model, or else the whole of ``model``. The rest belongs
    to other files, as with the two text encoders of Flux.
    """
    filled = [slot.name for slot, sources in slots if sources]
    if not filled:
        return {}
    shared = _shared_path(filled)
    networks = (
        f"{path}."
        for path, module in model.named_modules()
        if path == "diffusion_model" or hasattr(module, "load_sd")
    )
    network = max(filter(shared.startswith, networks), key=len, default="")
    return {
        slot.name.removeprefix(_shared_path([shared, slot.name])): slot.shape
        for slot, sources in slots
        if not sources and slot.name.startswith(network)
    }


def _shared_path(names: Sequence[str]) -> str:
    """The modules that all these names start with, including the last dot."""
    return "".join(os.path.commonprefix(names).rpartition(".")[:2])  # noqa: RUF071


def _slots(model: torch.nn.Module) -> Iterator[_Slot]:
    modules = dict(model.named_modules())
    for path, module in modules.items():
        role, shape = _weight_of(module, modules[path.rpartition(".")[0]])
        parameters: dict[str, Any] = {k: v for k, v in module._parameters.items() if v is not None}
        if shape and not hasattr(module, "parametrizations"):
            parameters.pop("weight", None)
            yield _Slot(f"{path}.weight", role, shape, getattr(module, "weight", None))
        for name, parameter in parameters.items():
            yield _Slot(f"{path}.{name}".lstrip("."), "other", list(parameter.shape), parameter)


def _weight_of(module: Any, parent: torch.nn.Module) -> tuple[Role, list[int] | None]:
    """The role of a module's weight, and the shape that it should have.

    ComfyUI's quantized layers do not derive from torch's, but they have the same attributes.
    """
    settings, is_leaf = vars(module), not any(module.children())
    if is_leaf and "num_embeddings" in settings and "embedding_dim" in settings:
        return "table", [module.num_embeddings, module.embedding_dim]
    if not (is_leaf and "in_features" in settings and "out_features" in settings):
        return "other", None
    shape = [module.out_features, module.in_features]
    if "num_experts" in settings:
        return "experts", [module.num_experts, *shape]
    return "router" if module.out_features == _experts_in(parent) else "linear", shape


def _experts_in(module: torch.nn.Module) -> int | None:
    """The number of experts, if the module is a mixture of them."""
    experts = getattr(module, "experts", None)
    if isinstance(experts, torch.nn.ModuleList):
        return len(experts)
    return getattr(experts, "num_experts", None)
