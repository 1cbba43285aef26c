"""The errors that each format usually has, as measured on T5-base in ``docs/benchmarks.md``."""

from __future__ import annotations

from .base import Format

OUTPUT_ERRORS = {
    "fp8": 0.0476, "int8": 0.0333, "int8-convrot": 0.0207, "mxfp8": 0.0695, "nvfp4": 0.2077,
    "w4a8": 0.1352, "w4a4": 0.3205, "w6a8": 0.0403, "w3a8": 0.26, "w5a8": 0.0723,
    "q8_0": 0.0105, "q6_k": 0.034, "q5_k_m": 0.0494, "q4_k_m": 0.0969, "q3_k_m": 0.211,
}  # fmt: skip
"""The error of the model's output as it is run, with the default settings. Users choose by it."""
_WEIGHT_ERRORS = {
    "fp8": 0.0265, "fp8-e5m2": 0.0527, "int8": 0.0093, "int8-convrot": 0.0078, "mxfp8": 0.0266,
    "nvfp4": 0.0814, "w4a8": 0.0708, "w4a4": 0.1132, "w6a8": 0.0197,
    "w3a8": 0.1451, "w5a8": 0.0386, "q8_0": 0.0054, "q6_k": 0.0172, "q5_k": 0.0359, "q4_k": 0.0716,
    "q3_k": 0.147, "q2_k": 0.263, "q5_0": 0.042, "q4_0": 0.0844,
}  # fmt: skip
_HALF_PRECISION = {"bf16": 0.0017, "fp16": 0.0002}
"""These follow from the number of bits in the mantissa."""


def typical_weight_error(format: Format) -> float | None:
    return (_WEIGHT_ERRORS | _HALF_PRECISION).get(format.id)
