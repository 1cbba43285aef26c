"""Rounding a torch tensor to a float format of any width, to try formats that have no dtype."""

from __future__ import annotations

import math

import torch

from ..base.errors import WeightpressError


def _bias(bits: int, mantissa_bits: int, signed: bool) -> int:
    sign_bits = 1 if signed else 0
    exponent_bits = bits - sign_bits - mantissa_bits
    if not (1 <= exponent_bits <= 8 and 0 <= mantissa_bits <= 23):
        cause = f"{bits} bits with {mantissa_bits} of mantissa is no float that fits in float32."
        raise WeightpressError(cause, "Leave 1 to 8 bits for the exponent.")
    return 2 ** (exponent_bits - 1) - 1


def largest_float(bits: int = 8, mantissa_bits: int = 3, signed: bool = True) -> float:
    """Return the largest finite value of a float format, by the rules of the standard formats.

    Below 8 bits, every code is a number (E2M1: 6). From 8 bits on, a format with up to 4 exponent
    bits reserves its last code for NaN (E4M3: 448), and one with more reserves its last exponent
    for infinity and NaN (E5M2: 57344).
    """
    bias, step = _bias(bits, mantissa_bits, signed), 2.0**-mantissa_bits
    if bits < 8:
        return math.ldexp(2 - step, bias + 1)
    if bias <= 7 and mantissa_bits:
        return math.ldexp(2 - 2 * step, bias + 1)
    return math.ldexp(2 - step, bias)


def round_to_float(
    tensor: torch.Tensor, bits: int = 8, mantissa_bits: int = 3, signed: bool = True
) -> torch.Tensor:
    """Round to the nearest values of a float format, with ties to even. The dtype stays the same.

    Values beyond the format's range are clamped to it.
    """
    largest = largest_float(bits, mantissa_bits, signed)
    values = tensor.double().clamp(-largest if signed else 0, largest)
    exponents = (torch.frexp(values).exponent - 1).clamp(min=1 - _bias(bits, mantissa_bits, signed))
    steps = torch.exp2((exponents - mantissa_bits).double())
    return ((values / steps).round() * steps).to(tensor.dtype)
