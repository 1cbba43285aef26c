"""Reading and writing dicts of torch tensors, one tensor at a time and with no memory map."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import closing

import torch

from ..base.errors import PathLike, WeightpressError
from ..base.text import brief
from ..containers import open_container
from ..containers.safetensors import write_tensors
from ..disk.reader import Reader, absolute
from .tensors import TorchTensor, dtype_and_shape, to_torch

Device = torch.device | str | None


class TensorFile:
    """The tensors of a file or a set of shards, as they are stored. It keeps no file open."""

    def __init__(self, path: PathLike) -> None:
        self._members = open_container(path).members
        self._tensors = {n: t for member in self._members for n, t in member.tensors.items()}

    def __enter__(self) -> TensorFile:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def keys(self) -> list[str]:
        return list(self._tensors)

    def metadata(self) -> dict[str, str]:
        return {k: v for member in reversed(self._members) for k, v in member.metadata.items()}

    def get_tensor(
        self, key: str, device: Device = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Read one tensor. ``dtype`` casts only floats. An unknown key raises ``KeyError``."""
        with closing(Reader()) as reader:
            tensor = to_torch(key, self._tensors[key], reader)
        return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)


def open_safetensors(path: PathLike) -> TensorFile:
    """Open a file to read its tensors one by one. Any shard of a set opens the whole set."""
    return TensorFile(path)


def load_safetensors(
    path: PathLike, device: Device = "cpu", dtype: torch.dtype | None = None
) -> dict[str, torch.Tensor]:
    """Load all tensors. Each is cast and moved to ``device`` before the next one is read."""
    file = TensorFile(path)
    names = file.keys()
    return {name: file.get_tensor(name, device, dtype) for name in names}


def save_safetensors(
    tensors: Mapping[str, torch.Tensor],
    path: PathLike,
    metadata: Mapping[str, object] | None = None,
) -> None:
    """Write tensors of any device and strides. An old file stays until the new one is complete."""
    final = absolute(path)
    for key in [*tensors, *(metadata or ())]:
        if not isinstance(key, str):
            cause = f"the key {brief(key)} is not a string."
            raise WeightpressError(cause, "Name tensors and metadata with strings.", final)
    for key, value in (metadata or {}).items():
        if not isinstance(value, str):
            warnings.warn(f"The metadata {key!r} is no string, and is converted.", stacklevel=2)
    stored = {name: TorchTensor(*dtype_and_shape(name, t, final), t) for name, t in tensors.items()}
    on_meta = next((name for name, tensor in tensors.items() if tensor.is_meta), None)
    if on_meta:
        raise WeightpressError("it is on the meta device.", "Load its data first.", final, on_meta)
    text = {key: str(value) for key, value in (metadata or {}).items()}
    write_tensors(stored, final, text)
