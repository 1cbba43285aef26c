"""Reading a layer that has a ComfyUI declaration, with one reader for each ``format`` in it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..base.dtypes import BITS
from ..base.errors import WeightpressError
from ..base.text import brief
from ..disk.tensors import MappedTensor, Tensor
from ..formats import FORMATS
from ..formats.base import Format, is_bank
from ..formats.rotation import ROTATIONS, USUAL_ROTATION
from ..formats.scaled import WHOLE, Scaled
from ..formats.w4a4 import W4a4
from ..formats.w4a8 import GROUPED_LABELS, Grouped
from ..weights.weights import Inputs
from .claims import TensorClaims, describe
from .fp4 import claim_nvfp4
from .scales import claim_scaled
from .undeclared import nvfp4_layout

FULL_PRECISION = "full_precision_matrix_mult"


class _Layer(NamedTuple):
    """A declared layer while it is being read. ``options`` is its declaration."""

    claims: TensorClaims
    name: str
    options: Mapping[str, Any]
    inputs: Inputs

    @property
    def weight(self) -> Tensor:
        return self.claims.stored[self.name]

    def take(self, role: str) -> Tensor:
        return self.claims.take(self.name.removesuffix("weight") + role, self.name)

    def mismatch(self, what: str) -> WeightpressError:
        """Return the error for a layer that contradicts its declaration, and drop its weight."""
        self.claims.tensors.pop(self.name, None)
        return self.claims.error(
            self.name, f"it is declared as {self.options['format']}, but {what}."
        )

    def option(self, key: str, default: Any, allowed: Collection[Any]) -> Any:
        """Return an option of the declaration, or raise if its value is not in ``allowed``."""
        value = self.options.get(key, default)
        if not any(value == choice and type(value) is type(choice) for choice in allowed):
            raise self.mismatch(f"its {key} is {brief(value)}")
        return value

    def rotation(self, bits: int) -> int:
        """Return the declared rotation size, after checking that it divides the weight's width."""
        size: int = self.option("convrot_groupsize", USUAL_ROTATION, ROTATIONS)
        if not _is_matrix_or_bank(self.weight.shape) or self.weight.shape[-1] * 8 // bits % size:
            raise self.mismatch(f"{describe(self.weight)} is not rows of whole runs of {size}")
        return size

    def claim(self, format: Format, group: int) -> None:
        """Claim the tensors of the format's layout, each of which is stored as ``L.<role>``."""
        stored = self.weight.shape
        has_banks = isinstance(format, Grouped) and is_bank(stored)
        if not (len(stored) == 2 or has_banks) or stored[-1] * 8 % (format.bits * group):
            raise self.mismatch(f"is {describe(self.weight)}")
        shape = (*stored[:-1], stored[-1] * 8 // format.bits)
        tensors = {}
        for role, part in format.layout(shape).items():
            tensor = self.take(role)
            tensors[role] = self.claims.floats(self.name, tensor) if part.dtype == "F32" else tensor
            dtype_fits = part.dtype in ("F32", tensor.dtype) or "U8" in (part.dtype, tensor.dtype)
            shape_fits = _squeezed(tensor.shape) == _squeezed(part.shape) or len(tensor.shape) == 1
            if not dtype_fits or not shape_fits:
                raise self.mismatch(f"its {role} is {describe(tensor)}, not {list(part.shape)}")
        self.claims.claim(self.name, shape, format, tensors, self.inputs)


def _is_matrix_or_bank(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 or is_bank(shape)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]


def _scaled(dtypes: tuple[str, ...], layer: _Layer) -> None:
    claims, name, weight = layer.claims, layer.name, layer.weight
    if weight.dtype == "U8" and len(dtypes) == 1:
        claims.tensors[name] = MappedTensor(dtypes[0], weight.shape, weight, (1, 1), lambda b: b)
    elif weight.dtype not in dtypes:
        raise layer.mismatch(f"is {weight.dtype}")
    blockwise = layer.options["format"].endswith("_blockwise")
    side = layer.option("group_size", 128, [2**n for n in range(1, 13)]) if blockwise else 0
    if layer.options.get("convrot") and layer.options.get("weight_rotated") is False:
        raise layer.mismatch("its convrot and weight_rotated contradict each other")
    rotation = layer.rotation(8) if weight.dtype == "I8" and layer.options.get("convrot") else 0
    if f"{name}_scale" in claims.tensors or weight.dtype == "I8":
        block = (side, side) if blockwise else None
        claim_scaled(claims, name, f"{name}_scale", layer.inputs, block, rotation)
        _mark_scale_per_expert(claims, name)
    else:
        cause = f"it is declared as {layer.options['format']}, but {name}_scale is missing."
        claims.lacks_scale(name, cause)


def _mark_scale_per_expert(claims: TensorClaims, name: str) -> None:
    """Mark a bank that has one FP8 scale per expert, the only block scaling that ComfyUI loads."""
    layer = claims.layers.get(name)
    if not (layer and is_bank(layer.shape) and isinstance(format := layer.format, Scaled)):
        return
    if format.block == (layer.shape[1], WHOLE) and format.dtype != "I8":
        claims.layers[name] = replace(layer, format=replace(format, per_expert=True))


def _nvfp4(block_scale: str, layer_scale: str, layer: _Layer) -> None:
    if BITS[layer.weight.dtype] > 8 or layer.weight.dtype.startswith("F8"):
        raise layer.mismatch(f"is {describe(layer.weight)}")
    tensors = layer.take("weight"), layer.take(block_scale), layer.take(layer_scale)
    layout = nvfp4_layout(layer.claims, layer.name, declared=True)
    if layout != "comfy":
        layer.claims.quirks["foreign_declaration"].append(layer.name)
    claim_nvfp4(layer.claims, layer.name, tensors, layout, layer.inputs)


def _w4a4(layer: _Layer) -> None:
    layer.claim(W4a4(layer.rotation(4), layer.option("linear_dtype", "int4", ["int4", "int8"])), 2)


def _grouped(bits: int, layer: _Layer) -> None:
    stored = layer.claims.stored
    if f"{layer.name}_correction" in stored:
        raise layer.mismatch("has a weight_correction, which neither ComfyUI nor weightpress reads")
    relative = stored.get(f"{layer.name}_s_rel")
    dtype = "F32" if relative and BITS[relative.dtype] > 8 else "F8_E4M3"
    group = layer.option("group_size", 16, [4, 8, *range(16, 1025, 16)])
    codebook = bits == 3 or (bits == 4 and f"{layer.name}_codebook" in stored)
    layer.claim(Grouped(bits, codebook, layer.rotation(bits), group, dtype), group)


STOCK: dict[str, Callable[[_Layer], None]] = {
    "float8_e4m3fn": partial(_scaled, ("F8_E4M3",)),
    "float8_e5m2": partial(_scaled, ("F8_E5M2",)),
    "int8_tensorwise": partial(_scaled, ("I8",)),
    "nvfp4": partial(_nvfp4, "weight_scale", "weight_scale_2"),
    "convrot_w4a4": _w4a4,
    **{label: partial(_grouped, bits) for label, bits in GROUPED_LABELS.items()},
}
"""The reader for each format that ComfyUI loads."""
FOREIGN: dict[str, Callable[[_Layer], None]] = {
    "fp8": partial(_scaled, ("F8_E4M3", "F8_E5M2")),  # ModelOpt
    "float4_e2m1fn_x2": partial(_nvfp4, "weight_block_scale", "weight_scale"),  # The amax script
    "float8_e4m3fn_rowwise": partial(_scaled, ("F8_E4M3",)),  # convert-to-quant
    "float8_e4m3fn_blockwise": partial(_scaled, ("F8_E4M3",)),
    "int8_blockwise": partial(_scaled, ("I8",)),
}
"""The reader for each format that other tools declare and that no release of ComfyUI loads."""

_COMMON_OPTIONS = {
    "format", "params", FULL_PRECISION, "symmetric",
    # These repeat what the tensors show.
    "orig_dtype", "orig_shape", "num_experts", "per_row", "group_size",
}  # fmt: skip
_ROTATION_OPTIONS = {"convrot", "convrot_groupsize", "weight_rotated"}
_OPTIONS = {
    "int8_tensorwise": _ROTATION_OPTIONS,
    "int8_blockwise": _ROTATION_OPTIONS,
    "convrot_w4a4": _ROTATION_OPTIONS | {"linear_dtype", "quant_group_size"},
    **dict.fromkeys(GROUPED_LABELS, _ROTATION_OPTIONS | {"codebook"}),
}
"""The options that each format's reader handles, besides the common ones."""


def _reader(label: str) -> Callable[[_Layer], None] | None:
    """Find the reader for a declared format, or None.

    A format in ``FORMATS`` whose declaration has no options needs no reader of its own.
    """
    if read := STOCK.get(label) or FOREIGN.get(label):
        return read
    format = next((f for f in FORMATS.values() if f.declaration == {"format": label}), None)
    return partial(_Layer.claim, format=format, group=format.column_multiple) if format else None


def _implied_format(claims: TensorClaims, name: str, options: Mapping[str, Any]) -> str | None:
    """Infer the format from the weight's dtype, for a declaration that has only options."""
    if name not in claims.tensors or f"{name}_scale" not in claims.tensors:
        return None
    if options.get("convrot_groupsize") and "convrot" not in options:
        return None  # This may be W4A4, whose packed weight is also I8.
    labels = {"I8": "int8_tensorwise", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
    return labels.get(claims.tensors[name].dtype)


def _unknown_option(options: Mapping[str, Any]) -> str | None:
    """Describe the first unknown option, if any. False, null and empty values count as absent."""
    known = _COMMON_OPTIONS | _OPTIONS.get(options["format"], set())
    for key, value in options.items():
        if value and key not in known:
            return f"with {brief(key)}, an option of {options['format']}"
    if options.get("quant_group_size", 64) != 64 or options.get("symmetric", True) is not True:
        return f"as {brief(options, 160)}, a variant"
    rotated = bool(options.get("convrot")) or "convrot_groupsize" in options
    if options.get("weight_rotated") and not rotated:
        return "as rotated, but without 'convrot', in a way"
    return None


def read_layer(claims: TensorClaims, layer: str, declaration: Any) -> None:
    """Claim one declared layer. Raise if its format or one of its options is unknown."""
    name = f"{layer}.weight"
    options = declaration if isinstance(declaration, dict) else {"format": declaration}
    if isinstance(options.get("params"), dict):
        options = options["params"] | options
    if "format" not in options and (implied := _implied_format(claims, name, options)):
        options = options | {"format": implied}
        claims.quirks["foreign_declaration"].append(name)
    label = options.get("format")
    read = _reader(label) if isinstance(label, str) else None
    unknown = f"as {brief(label)}, a format" if read is None else _unknown_option(options)
    if read is None or unknown:
        # Drop the layer's tensors, so that no later reader guesses at their format.
        for role in ("weight", "weight_scale", "weight_scale_2"):
            claims.tensors.pop(f"{layer}.{role}", None)
        raise claims.error(name, f"it is declared {unknown} that weightpress does not read.")
    if name not in claims.tensors:
        raise claims.error(name, f"it is declared as {label}, but the checkpoint lacks it.")
    if label in FOREIGN:
        claims.quirks["foreign_declaration"].append(name)
    native = False if options.get(FULL_PRECISION) else None
    inputs = Inputs(claims.take_input_scale(f"{layer}.input_scale"), native)
    read(_Layer(claims, name, options, inputs))
