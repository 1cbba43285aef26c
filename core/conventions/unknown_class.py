"""Warning about a diffusers model that we cannot rename, and that ComfyUI may not recognize."""

from __future__ import annotations

from ..base.errors import Message
from ..base.text import brief
from ..containers.pipelines import class_of
from ..containers.row_order import MAKERS_CLASS
from ..loaders.known_models import survey_from_table
from ..renaming.rename import library_of
from .claims import TensorClaims

_LOADED_UNCHANGED = ("AutoencoderKL", "ControlNetModel", MAKERS_CLASS)
"""ComfyUI reads these classes under their own names."""


def check(claims: TensorClaims) -> None:
    name = class_of(claims.container)
    if name is None or name in _LOADED_UNCHANGED or library_of(claims.stored):
        return
    if survey_from_table({key: weight.shape for key, weight in claims.plan().weights.items()}):
        return
    cause = (
        f"its class is {brief(name)}, for which weightpress has no table of ComfyUI's names. "
        "Its names and its order of rows stay as they are, so ComfyUI may refuse or misread it."
    )
    remedy = "For ComfyUI, start from a file that was made for it."
    claims.notes.append(Message(cause, remedy, claims.container.path))
