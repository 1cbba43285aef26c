"""Checking the tensors that no reader claimed, so that codes are never mistaken for values."""

from __future__ import annotations

import re

import numpy as np

from ...kernels.numbers import Array
from ..architectures.layers import is_table
from ..base.dtypes import FP8_VALUES
from ..disk.reader import Reader
from ..disk.tensors import Tensor
from .claims import TensorClaims, describe

_QUANTIZATION_SUFFIXES = (
    ".weight_scale", ".weight_scale_2", ".weight_block_scale", ".weight_global_scale",
    ".weight_packed", ".weight_zero_point", ".weight_correction", ".qscale_weight",
    ".pre_quant_scale", ".weight._data", ".weight.absmax", ".weight_s_rel", ".weight._scale",
    "_scale_inv", ".scale_weight",
)  # fmt: skip
_CODE_DTYPES = ("U8", "I8", "F4", "F6_E2M3", "F6_E3M2")
_PART_OF_WEIGHT = re.compile(r"_?weight[._](?!quantizer).*|zero_points?|zeros|(w_)?offset")
_NOT_PART_OF_WEIGHT = re.compile(
    r"bias|(input|output|activation|[qkv]|kv)_\w*(scale|bias|zero_point).*|\w+_quantizer\._?amax"
)
_WRITTEN_BY_US = ("comfy", "legacy", "deepseek", "sidecar", "gguf")
"""In these conventions, a quantized layer may keep other parameters that it had before."""
_PROBES = 5
_SAMPLE_BYTES = 1 << 14
_SCAN_BYTES = 1 << 22


def check(claims: TensorClaims) -> None:
    """Record a problem for each unclaimed tensor that seems to belong to a quantized layer."""
    for name, tensor in claims.tensors.items():
        packed = name.endswith((".weight", "_blocks")) and len(tensor.shape) >= 2
        if name.endswith(_QUANTIZATION_SUFFIXES):
            cause = "it belongs to a quantized layer whose weight is missing or of an unknown kind."
        elif packed and tensor.dtype in _CODE_DTYPES:
            cause = f"it holds codes ({describe(tensor)}) with no scale that weightpress knows."
        elif claims.conventions and (layer := _changed_layer(claims, name)):
            cause = f"it may change the values of {layer}, in a way that weightpress does not read."
        else:
            continue
        claims.problems.append(claims.error(name, cause).message)
    _check_bare_fp8(claims)


def _changed_layer(claims: TensorClaims, name: str) -> str | None:
    """Return the quantized weight whose values this unclaimed tensor may affect, or None."""
    module = name
    while module := module.rpartition(".")[0]:
        convention = claims.conventions.get(f"{module}.weight")
        if convention is None:
            continue
        rest = name[len(module) + 1 :]
        unknown = convention not in _WRITTEN_BY_US and not _NOT_PART_OF_WEIGHT.fullmatch(rest)
        return f"{module}.weight" if unknown or _PART_OF_WEIGHT.fullmatch(rest) else None
    return None


def _check_bare_fp8(claims: TensorClaims) -> None:
    """Find FP8 weights that have lost their scale.

    FP8 that is only cast holds small values, as weights do. Values that fill the range of the dtype
    show that the weight was divided by a scale.
    """
    bare = {
        name: tensor
        for name, tensor in claims.tensors.items()
        if tensor.dtype in FP8_VALUES and len(tensor.shape) >= 2 and tensor.nbytes
    }
    # One unscaled tensor can really have large values. So a tensor is judged alone only in a file
    # with other scaled layers. Otherwise, most of the few smallest tensors must look scaled.
    probes = sorted(bare.values(), key=lambda tensor: tensor.nbytes)[:_PROBES]
    votes = sum(
        _looks_like_codes(t, claims.reader) or _reaches_limit(t, claims.reader) for t in probes
    )
    for name, tensor in bare.items():
        alone = claims.layers and not is_table(name) and _looks_like_codes(tensor, claims.reader)
        if alone or 2 * votes > len(probes):
            cause = (
                f"it fills the range of {tensor.dtype}, so it was scaled, but its scale is not "
                "here. Look for a file such as fp8_scales.safetensors or *_map.pt, and put it "
                "with these weights in a folder of their own."
            )
            claims.lacks_scale(name, cause)


def _unsigned_codes(tensor: Tensor, start: int, count: int, reader: Reader) -> Array:
    with reader.borrowing():
        codes = tensor.read(start, min(start + count, tensor.nbytes), reader)
        return codes & 0x7F


def _sample(tensor: Tensor, reader: Reader) -> Array:
    """Return the magnitudes of some values from the middle of an FP8 tensor."""
    start = max(tensor.nbytes - _SAMPLE_BYTES, 0) // 2
    return np.nan_to_num(FP8_VALUES[tensor.dtype])[
        _unsigned_codes(tensor, start, _SAMPLE_BYTES, reader)
    ]


def _looks_like_codes(tensor: Tensor, reader: Reader) -> bool:
    """Whether most sampled magnitudes are 8 or more. Those of real weights are mostly below 1.

    That holds for scaled values even if the scale does not use the whole range.
    """
    return bool(
        np.count_nonzero(_sample(tensor, reader) >= 8) > min(tensor.nbytes, _SAMPLE_BYTES) / 2
    )


def _reaches_limit(tensor: Tensor, reader: Reader) -> bool:
    """Whether the tensor holds the largest value of its dtype, as amax scaling would produce."""
    limit = int(np.nanargmax(FP8_VALUES[tensor.dtype]))
    if tensor.nbytes > _SCAN_BYTES and _sample(tensor, reader).max() < 3:
        return False  # These are ordinary weights, so the rest need not be read.
    starts = range(0, tensor.nbytes, _SCAN_BYTES)
    return any(
        _unsigned_codes(tensor, start, _SCAN_BYTES, reader).max() == limit for start in starts
    )
