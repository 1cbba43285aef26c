"""The tensors of a loaded model, as lazy weights. Importing this module imports ComfyUI.

Samplers patch, move and restore the modules that a model shares with its clones. So a tensor is
looked up again each time that it is read, first in the patcher's backups of unpatched tensors.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import comfy.lora
import numpy as np
import torch

from ...core.base.dtypes import BITS, COMPUTE, FLOATS
from ...core.base.errors import WeightpressError
from ...core.disk.reader import Reader
from ...core.disk.tensors import Tensor
from ...core.formats import FORMATS
from ...core.formats.plain import Plain
from ...core.torch_api.tensors import TORCH_DTYPES, dtype_and_shape
from ...core.weights.computed import Computed, Decoded, plain_after
from ...core.weights.weights import Inputs, Stored, Weight
from ...core.weights.workers import Worker
from ...kernels.numbers import Array

_DECLARED = {
    format.declaration["format"]: format for format in FORMATS.values() if format.declaration
}
_FROM_THE_FILE = "Open its file with Load Checkpoint (weightpress) instead."


@dataclass(frozen=True, eq=False)
class Slot:
    """The place of one tensor in a loaded model: an attribute of a module."""

    patcher: Any
    key: str
    module: Any
    attribute: str

    def unpatched(self) -> Any:
        """The tensor without LoRAs or merges, even while a sampler has patched the module."""
        patcher = self.patcher
        if self.key in patcher.backup:
            return patcher.backup[self.key].weight
        if self.key in patcher.hook_backup:
            return patcher.hook_backup[self.key][0]
        buffer = patcher.backup_buffers.get(self.key)
        return getattr(self.module, self.attribute) if buffer is None else buffer

    @property
    def quantized(self) -> bool:
        return self.attribute == "weight" and _is_quantized(self.module)


def slots(patcher: Any, network: Any, prefix: str) -> dict[str, Slot]:
    """The tensors of ``network`` by their names in a file, except the quantized layers' scales."""
    result = {}
    for name in network.state_dict():
        path, _, attribute = name.rpartition(".")
        module = network.get_submodule(path)
        is_scale = _is_quantized(module) and attribute not in ("weight", "bias")
        if not is_scale:
            result[name] = Slot(patcher, prefix + name, module, attribute)
    return result


def _is_quantized(module: Any) -> bool:
    return hasattr(getattr(module, "weight", None), "_qdata")


def weight_of(name: str, slot: Slot, stored_as: str | None, origin: Path) -> Weight:
    """The lazy weight for one tensor of a loaded model.

    ``stored_as`` is its dtype in the model's file. If the loader widened that to float32, the
    weight gets the file's dtype back.
    """
    tensor = slot.unpatched()
    patches = tuple(slot.patcher.patches.get(slot.key, ()))
    shape = tuple(tensor.shape)
    inputs = Inputs()
    if slot.quantized:
        if len(shape) == 3:
            cause = "it is a quantized bank of experts, which cannot be read from memory."
            raise WeightpressError(cause, _FROM_THE_FILE, origin, name)
        format, inputs = _decoded_format(slot.module)
    else:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            cause = f"its loader keeps it as a {type(tensor).__name__} on {tensor.device}."
            raise WeightpressError(cause, _FROM_THE_FILE, origin, name)
        dtype = dtype_and_shape(name, tensor, origin)[0]
        if dtype == "F32" and stored_as and stored_as in COMPUTE.values():
            dtype = stored_as
        if not patches or dtype not in FLOATS or not tensor.numel():
            return Stored.plain(name, _LiveTensor(dtype, shape, slot, origin))
        format = plain_after(Plain(dtype))
    # Some LoRAs widen the model's input.
    shape = tuple(comfy.lora.calculate_shape(patches, tensor, slot.key))
    return _LiveWeight(
        name=name,
        shape=shape,
        format=format,
        inputs=inputs,
        slot=slot,
        patches=patches,
        origin=origin,
    )


def _decoded_format(module: Any) -> tuple[Plain, Inputs]:
    """The format of a quantized module's weight once it is decoded, and its input settings."""
    label = getattr(module, "quant_format", None) or "float8_e4m3fn"
    known = _DECLARED.get(label)
    scale = getattr(module, "input_scale", None)
    format = Decoded("BF16", known.name if known else label, known.input_range if known else None)
    smoothed = getattr(module, "pre_quant_scale", None) is not None
    if scale is None or smoothed or scale.numel() != 1:
        return format, Inputs()
    input_scale = float(scale)
    # Tools that quantize without a calibration store an input scale of 1 as a placeholder.
    is_calibrated = input_scale > 0 and input_scale != 1
    if not is_calibrated:
        return format, Inputs()
    full_precision = getattr(module, "_full_precision_mm_config", False)
    return format, Inputs(input_scale, False if full_precision else None)


@dataclass(frozen=True, eq=False)
class _LiveTensor(Tensor):
    """A tensor that needs no patching or decoding. Only the bytes that are read are copied."""

    slot: Slot
    origin: Path

    @property
    def path(self) -> Path:
        return self.origin

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        if start == stop:
            return np.empty(0, np.uint8)
        size = BITS[self.dtype] // 8
        with torch.inference_mode():
            piece = self.slot.unpatched().detach().reshape(-1)[start // size : -(-stop // size)]
            copied = piece.to("cpu", TORCH_DTYPES[self.dtype], copy=True)
            data: Array = copied.view(torch.uint8).numpy()
        return data[start % size :][: stop - start]


@dataclass(frozen=True, eq=False)
class _Values:
    """A whole layer in float32, before and after its patches."""

    before: Array
    after: Array


_LOCK = threading.Lock()
_READY: WeakValueDictionary[Weight, _Values] = WeakValueDictionary()
_IN_USE: WeakKeyDictionary[Reader, _Values] = WeakKeyDictionary()
"""The layer that each worker read last.

ComfyUI can only patch whole layers. This keeps a layer in ``_READY`` until every worker that read
it has moved on to another.
"""


@dataclass(frozen=True, eq=False, kw_only=True)
class _LiveWeight(Computed):
    """A weight of a loaded model that has to be decoded or patched."""

    slot: Slot
    patches: Sequence[Any]
    origin: Path

    @property
    def path(self) -> Path:
        return self.origin

    @property
    def patched(self) -> bool:
        return bool(self.patches)

    @cached_property
    def source_tensors(self) -> Sequence[Tensor]:
        """ComfyUI's patches can be of any kind, so the patched values stand for them."""
        return [_PatchedValues("F32", self.shape, self)]

    @property
    def fingerprint(self) -> object:
        return self.shape

    def float32(self, rows: range, worker: Worker) -> Array:
        out = worker.empty((len(rows), self.matrix[1]), "f4")
        start = rows.start * out[0].nbytes
        values = worker.read_source(self.source_tensors[0], start, start + out.nbytes)
        out.ravel()[:] = values.view(np.float32)
        return out

    def unpatched(self, rows: range, worker: Worker) -> Array:
        out = worker.empty((len(rows), self.matrix[1]), "f4")
        out[:] = self.whole(worker).before[rows.start : rows.stop]
        return out

    def whole(self, worker: Reader) -> _Values:
        if (values := _READY.get(self)) is None:
            _IN_USE.pop(worker, None)
            with _LOCK, torch.inference_mode():
                values = _READY[self] = _READY.get(self) or self._compute()
        _IN_USE[worker] = values
        return values

    def _compute(self) -> _Values:
        slot = self.slot
        convert = getattr(slot.module, f"convert_{slot.attribute}", None)
        before = after = _decode(convert, slot.unpatched().to("cpu", torch.float32, copy=True))
        if self.patches:
            with _complaints() as complaints:
                after = comfy.lora.calculate_weight(_exact(self.patches), before.clone(), slot.key)
            if complaints or tuple(after.shape) != self.shape:
                reason = complaints[0] if complaints else "wrong shape"
                cause = f"ComfyUI cannot apply a patch to it ({reason})."
                remedy = "Check that every LoRA and merged model is for this architecture."
                raise WeightpressError(cause, remedy, self.origin, self.name)
            if before.shape != after.shape:
                before = comfy.lora.pad_tensor_to_shape(before, after.shape)
        return _Values(
            *(t.detach().reshape(self.matrix).contiguous().numpy() for t in (before, after))
        )


@dataclass(frozen=True, eq=False)
class _PatchedValues(Tensor):
    """The bytes of a live weight in float32."""

    weight: _LiveWeight

    def read(self, start: int, stop: int, reader: Reader) -> Array:
        return self.weight.whole(reader).after.reshape(-1).view(np.uint8)[start:stop]


def _decode(convert: Any, tensor: Any, inplace: bool = True) -> Any:
    """Dequantize a float32 copy of a weight, and multiply in its ``pre_quant_scale``, if any."""
    values = convert(tensor, inplace=inplace) if convert else tensor
    values = (values.dequantize() if hasattr(values, "_qdata") else values).float()
    columns = getattr(getattr(convert, "__self__", None), "pre_quant_scale", None)
    return values if columns is None else values * columns.to(values)


def _exact(patches: Sequence[Any]) -> list[Any]:
    """The patches, changed so that ``_decode`` also decodes the other model of each merge."""
    result = []
    for strength, patch, *rest in patches:
        if isinstance(patch, list):
            (tensor, convert), *its_patches = patch
            patch = [(tensor, partial(_decode, convert)), *_exact(its_patches)]
        result.append((strength, patch, *rest))
    return result


@contextmanager
def _complaints() -> Iterator[list[str]]:
    """Collect the warnings that this thread logs.

    If a patch does not fit, ComfyUI only logs a warning and continues without it.
    """
    messages: list[str] = []
    thread = threading.get_ident()

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread:
                messages.append(record.getMessage())

    listener = Listener(logging.WARNING)
    logging.getLogger().addHandler(listener)
    try:
        yield messages
    finally:
        logging.getLogger().removeHandler(listener)
