"""Saving and loading torch modules whose FP8 scales are in a sidecar file, as in AngelSlim."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from ..architectures.prefixes import align
from ..base.dtypes import FP8_VALUES
from ..base.errors import PathLike, WeightpressError, explained
from ..base.text import some
from ..containers.side_files import SIDECAR, SIDECARS
from ..opening import load
from ..weights.weights import Stored
from ..weights.workers import Pool, Worker
from .io import Device, load_safetensors, save_safetensors
from .tensors import to_torch

Scales = Mapping[str, Any]


def load_fp8_scales(scales: Scales | PathLike | None) -> Scales:
    """Get the scales from a dict, a file, or a folder's ``fp8_scales.safetensors`` or ``.pth``."""
    file = None
    if scales is not None and not isinstance(scales, Mapping):
        file = Path(scales)
        if file.is_dir():
            file = next(
                (file / name for name in SIDECARS if (file / name).is_file()), file / SIDECAR
            )
        scales = load_safetensors(file)
    if not scales:
        remedy = "Give a dict of scales, their file or its folder."
        raise WeightpressError("there are no FP8 scales.", remedy, file)
    return scales


def save_quantized_model(model: Any, folder: PathLike, scales: Scales | PathLike) -> None:
    """Save a module, through ``save_pretrained`` if it has one, and its scales beside it."""
    folder = Path(folder)
    tensors = {name: torch.as_tensor(scale) for name, scale in load_fp8_scales(scales).items()}
    with explained("written", folder):
        folder.mkdir(parents=True, exist_ok=True)
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(str(folder))
    else:
        save_safetensors(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    save_safetensors(tensors, folder / SIDECAR)


def load_quantized_model(model_class: Any, folder: PathLike, device: Device = "cpu") -> Any:
    """Load a folder with FP8 scales, through ``from_pretrained`` or into ``model_class()``.

    Each scale is applied exactly once. An ordinary layer gets the dequantized weight. A layer that
    holds FP8 or has a ``weight_scale`` applies the scale itself, so it gets the stored codes.
    """
    stored = load(folder).opened
    pretrained = hasattr(model_class, "from_pretrained")
    stored.check_scales()
    model = model_class.from_pretrained(str(folder)) if pretrained else model_class()
    state = model.state_dict()
    names = align(stored.weights, state)
    wanted = {n: w for n, w in stored.weights.items() if w.format.quantized or not pretrained}
    if extra := [name for name in wanted if name not in names]:
        raise _misfit(f"the model has no place for {some(extra)}.", folder)
    filled = set()
    with closing(Worker(Pool("torch"))) as worker:
        for name, weight in wanted.items():
            assert isinstance(weight, Stored)
            for key, value in _tensors(weight, names[name], state, worker).items():
                if value.numel() != state[key].numel() or (
                    key == names[name] and value.shape != state[key].shape
                ):
                    cause = (
                        f"{key} is {list(value.shape)}, but {list(state[key].shape)} in the model."
                    )
                    raise _misfit(cause, folder)
                state[key].copy_(value.reshape(state[key].shape))
                filled.add(state[key].data_ptr())
    if not pretrained:
        # Tied weights share their memory, so filling one of them is enough.
        missing = [name for name, tensor in state.items() if tensor.data_ptr() not in filled]
        if missing:
            raise _misfit(f"it lacks the model's {some(missing)}.", folder)
    return model.to(device)


def _tensors(
    weight: Stored, name: str, state: Mapping[str, torch.Tensor], worker: Worker
) -> dict[str, torch.Tensor]:
    """Return the tensors to copy into the model for one weight, by their keys in ``state``."""
    if not weight.format.quantized:
        return {name: to_torch(name, weight.tensors["weight"], worker)}
    if f"{name}_scale" in state:
        roles = {name: "weight", f"{name}_scale": "weight_scale"}
        return {key: to_torch(key, weight.tensors[role], worker) for key, role in roles.items()}
    if state[name].element_size() == 1 and weight.tensors["weight"].dtype in FP8_VALUES:
        return {name: to_torch(name, weight.tensors["weight"], worker)}
    values = torch.empty(weight.matrix, dtype=torch.float32)
    for rows in weight.chunks(worker.backend.chunk_elements):
        weight.decode_into(values.numpy()[rows.start : rows.stop], rows, worker)
    return {name: values.reshape(weight.shape)}


def _misfit(cause: str, folder: PathLike) -> WeightpressError:
    return WeightpressError(cause, "Give the class of the model that was saved.", folder)
