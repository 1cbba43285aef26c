"""What no convention claimed must be ordinary: codes never pass for weights."""

from __future__ import annotations

import numpy as np

from ..dtypes import FP8_VALUES
from ..files import Reader
from ..tensors import Tensor
from .evidence import Evidence, describe

_SIGNS = (
    ".weight_scale", ".weight_scale_2", ".weight_block_scale", ".weight_global_scale",
    ".weight_packed", ".weight_zero_point", ".weight_correction", ".qscale_weight", ".qweight",
    ".pre_quant_scale", ".weight._data", ".weight.absmax", ".weight_s_rel", ".wscales", ".SCB",
    ".weight._scale", ".weight._data._data", ".weight_g_idx", "_scale_inv", ".scale_weight",
)  # fmt: skip
_CODES = ("U8", "I8", "F4", "F6_E2M3", "F6_E3M2")
_PROBES = 5
_SAMPLE_BYTES, _SCAN_BYTES = 1 << 14, 1 << 22


def check(found: Evidence) -> None:
    remedy = "Convert from the original model."
    for name, tensor in found.tensors.items():
        packed = name.endswith((".weight", "_blocks")) and len(tensor.shape) >= 2
        if name.endswith(_SIGNS):
            cause = "it belongs to a quantized layer whose weight is missing or of an unknown kind."
        elif packed and tensor.dtype in _CODES:
            cause = f"it holds codes ({describe(tensor)}) with no scale that weightpress knows."
        else:
            continue
        found.problems.append(found.error(name, cause, remedy).message)
    _check_bare_fp8(found)


def _check_bare_fp8(found: Evidence) -> None:
    """Plain FP8 is fine, unless it fills the whole range: then it was scaled."""
    bare = {
        name: tensor
        for name, tensor in found.tensors.items()
        if tensor.dtype in FP8_VALUES and len(tensor.shape) >= 2 and tensor.nbytes
    }
    probes = sorted(bare.values(), key=lambda tensor: tensor.nbytes)[:_PROBES]
    lost = 2 * sum(_fills_range(tensor, found.reader) for tensor in probes) > len(probes)
    for name, tensor in bare.items():
        if lost:
            cause = (
                f"it fills the range of {tensor.dtype}, so it was scaled, but its scale is not "
                "here. Look for a file such as fp8_scales.safetensors or *_map.pt."
            )
            found.lacks_scale(name, cause)


def _fills_range(tensor: Tensor, reader: Reader) -> bool:
    magnitudes = np.nan_to_num(FP8_VALUES[tensor.dtype][:128])

    def peak(start: int, count: int) -> float:
        with reader.borrowing():
            codes = tensor.read(start, min(start + count, tensor.nbytes), reader)
            return float(magnitudes[(codes & 0x7F).max()] / magnitudes.max())

    if peak(tensor.nbytes // 2, _SAMPLE_BYTES) < 1 / 128 and tensor.nbytes > _SCAN_BYTES:
        return False  # The size of real weights: no need to read on.
    return any(peak(start, _SCAN_BYTES) == 1 for start in range(0, tensor.nbytes, _SCAN_BYTES))
