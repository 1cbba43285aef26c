"""What no convention claimed must be ordinary: codes never pass for weights."""

from __future__ import annotations

import re

import numpy as np

from ...kernels.numbers import Array
from ..base.dtypes import FP8_VALUES
from ..comfyui.layers import is_table
from ..disk.reader import Reader
from ..disk.tensors import Tensor
from .claims import TensorClaims, describe

_SIGNS = (
    ".weight_scale", ".weight_scale_2", ".weight_block_scale", ".weight_global_scale",
    ".weight_packed", ".weight_zero_point", ".weight_correction", ".qscale_weight",
    ".pre_quant_scale", ".weight._data", ".weight.absmax", ".weight_s_rel", ".weight._scale",
    "_scale_inv", ".scale_weight",
)  # fmt: skip
_CODES = ("U8", "I8", "F4", "F6_E2M3", "F6_E3M2")
_OF_THE_WEIGHT = re.compile(r"_?weight[._](?!quantizer).*|zero_points?|zeros|(w_)?offset")
_NOT_OF_THE_WEIGHT = re.compile(
    r"bias|(input|output|activation|[qkv]|kv)_\w*(scale|bias|zero_point).*|\w+_quantizer\._?amax"
)
_WRITTEN_BY_US = ("comfy", "legacy", "deepseek", "sidecar", "gguf")
"""In these conventions a layer keeps whatever other parameters it had before it was quantized."""
_PROBES = 5
_SAMPLE_BYTES, _SCAN_BYTES = 1 << 14, 1 << 22


def check(claims: TensorClaims) -> None:
    for name, tensor in claims.tensors.items():
        packed = name.endswith((".weight", "_blocks")) and len(tensor.shape) >= 2
        if name.endswith(_SIGNS):
            cause = "it belongs to a quantized layer whose weight is missing or of an unknown kind."
        elif packed and tensor.dtype in _CODES:
            cause = f"it holds codes ({describe(tensor)}) with no scale that weightpress knows."
        elif layer := _changed_layer(claims, name):
            cause = f"it may change the values of {layer}, in a way that weightpress does not read."
        else:
            continue
        claims.problems.append(claims.error(name, cause).message)
    _check_bare_fp8(claims)


def _changed_layer(claims: TensorClaims, name: str) -> str | None:
    """The quantized layer whose values an unclaimed tensor may be a part of."""
    module = name
    while module := module.rpartition(".")[0]:
        if (convention := claims.conventions.get(f"{module}.weight")) is None:
            continue
        rest = name[len(module) + 1 :]
        unknown = convention not in _WRITTEN_BY_US and not _NOT_OF_THE_WEIGHT.fullmatch(rest)
        return f"{module}.weight" if unknown or _OF_THE_WEIGHT.fullmatch(rest) else None
    return None


def _check_bare_fp8(claims: TensorClaims) -> None:
    """Plain FP8 is fine, unless it is as large as codes are: then it was scaled."""
    bare = {
        name: tensor
        for name, tensor in claims.tensors.items()
        if tensor.dtype in FP8_VALUES and len(tensor.shape) >= 2 and tensor.nbytes
    }
    # A real table or layer can be that large, so in a file with no scales most have to be.
    probes = sorted(bare.values(), key=lambda tensor: tensor.nbytes)[:_PROBES]
    votes = sum(_like_codes(t, claims.reader) or _reaches_limit(t, claims.reader) for t in probes)
    for name, tensor in bare.items():
        alone = claims.layers and not is_table(name) and _like_codes(tensor, claims.reader)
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
    start = max(tensor.nbytes - _SAMPLE_BYTES, 0) // 2
    return np.nan_to_num(FP8_VALUES[tensor.dtype])[
        _unsigned_codes(tensor, start, _SAMPLE_BYTES, reader)
    ]


def _like_codes(tensor: Tensor, reader: Reader) -> bool:
    """Weights are mostly below 1. Codes are mostly above 8, also when a scale left headroom."""
    return bool(
        np.count_nonzero(_sample(tensor, reader) >= 8) > min(tensor.nbytes, _SAMPLE_BYTES) / 2
    )


def _reaches_limit(tensor: Tensor, reader: Reader) -> bool:
    limit = int(np.nanargmax(FP8_VALUES[tensor.dtype]))
    if tensor.nbytes > _SCAN_BYTES and _sample(tensor, reader).max() < 3:
        return False  # The size of real weights: no need to read on.
    starts = range(0, tensor.nbytes, _SCAN_BYTES)
    return any(
        _unsigned_codes(tensor, start, _SCAN_BYTES, reader).max() == limit for start in starts
    )
