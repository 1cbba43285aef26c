"""Saying how much of each LoRA in the workflow has reached a loaded model.

ComfyUI leaves out whatever does not fit, and its patches do not say which file they came from. So
the files are taken from the workflow, and their tensors are looked for among the patches.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from ...core.base.errors import Message, WeightpressError
from ...core.base.text import counted
from ...core.containers import open_container
from ...core.disk.reader import Reader
from ...core.lora.names import for_text_encoder
from .upstream import GraphNode, files_named

_COMPARED_BYTES = 256
_LEAST_SHARE = 0.9
"""If less of a LoRA than this has reached the model, the note is a warning."""
_Signature = tuple[tuple[int, ...], bytes]
"""A tensor's shape and its first bytes."""


def lora_notes(patcher: Any, nodes: Mapping[str, GraphNode], is_clip: bool) -> list[Message]:
    """One note for each LoRA that these nodes name."""
    strength = "strength_clip" if is_clip else "strength_model"
    in_use = [node for node in nodes.values() if node["inputs"].get(strength) != 0]
    used = files_named(in_use, ["loras"])
    strengths = {
        p: node["inputs"].get(strength) for node in in_use for p in files_named([node], ["loras"])
    }
    tensors = {id(one): one for patches in patcher.patches.values() for one in _tensors(patches)}
    applied = Counter(map(_signature, tensors.values() if used else ()))
    return [
        _note(path, strengths.get(path), applied, is_clip)
        if path in used
        else Message(f"The LoRA {path.name} has a strength of 0, and is left out.", is_note=True)
        for path in files_named(nodes.values(), ["loras"])
    ]


def _note(path: Path, strength: object, applied: Counter[_Signature], is_clip: bool) -> Message:
    try:
        signatures = _signatures_in(path)
    except WeightpressError as error:
        cause = f"The LoRA {path.name} could not be checked: {error.message.cause}"
        return Message(cause, "See whether ComfyUI's log says 'lora key not loaded'.")
    own = Counter(one for name, one in signatures.items() if for_text_encoder(name) == is_clip)
    # A tensor may have been applied even though its name suggests the other part.
    reached = (Counter(signatures.values()) & applied).total()
    total = max(own.total(), reached)
    target, other = ("CLIP", "diffusion model") if is_clip else ("model", "text encoder")
    cause = (
        f"The LoRA {path.name}: {reached} of its {counted(total, 'tensor')} reached the {target}."
    )
    if isinstance(strength, int | float):  # It may also be linked, or be another pack's.
        cause += f" Its strength is {strength:g}."
    if not reached:
        cause = f"None of the LoRA {path.name} reached the {target}, so it is not baked in."
    if others := len(signatures) - total:
        cause += f" It has {counted(others, 'tensor')} for the {other}, which this leaves out."
    if reached and reached >= _LEAST_SHARE * total:
        return Message(cause, is_note=True)
    return Message(cause, "Check that it was made for this model, and is not switched off.")


def _signatures_in(path: Path) -> dict[str, _Signature]:
    """Scalars are left out, because ComfyUI keeps them as plain numbers."""
    signatures = {}
    with closing(Reader()) as reader:
        for member in open_container(path).members:
            for name, tensor in member.tensors.items():
                if tensor.shape not in ((), (1,)) and tensor.nbytes:
                    with reader.borrowing():
                        start = tensor.read(0, min(tensor.nbytes, _COMPARED_BYTES), reader)
                        signatures[name] = tuple(tensor.shape), start.tobytes()
    return signatures


def _signature(tensor: torch.Tensor) -> _Signature:
    start = tensor.detach().reshape(-1)[: _COMPARED_BYTES // tensor.element_size()]
    return tuple(tensor.shape), start.cpu().contiguous().view(torch.uint8).numpy().tobytes()


def _tensors(patches: Any) -> Iterator[torch.Tensor]:
    """The tensors of a weight's patches, including those of the models that are merged into it."""
    for strength, patch, *_ in patches:
        if not strength:
            continue
        if isinstance(patch, list):  # This is another model's weight, followed by its own patches.
            yield from _tensors(patch[1:])
            continue
        parts = patch[-1] if isinstance(patch, tuple) else getattr(patch, "weights", ())
        for part in parts if isinstance(parts, tuple | list) else [parts]:
            if isinstance(part, torch.Tensor):
                yield part
