"""Rounding a torch tensor to a float of any width, to try a format that has no dtype."""

from __future__ import annotations

import math

import torch

from ..base.errors import WeightpressError


def _bias(bits: int, mantissa_bits: int, signed: bool) -> int:
    exponent_bits = bits - signed - mantissa_bits
    if not (1 <= exponent_bits <= 8 and 0 <= mantissa_bits <= 23):
        cause = f"{bits} bits with {mantissa_bits} of mantissa is no float that fits in float32."
        raise WeightpressError(cause, "Leave 1 to 8 bits for the exponent.")
    return 2 ** (exponent_bits - 1) - 1


def largest_float(bits: int = 8, mantissa_bits: int = 3, signed: bool = True) -> float:
    """The largest finite value, by the rules of the standard formats.

    Below 8 bits every code is a number (E2M1: 6). From there, up to 4 exponent bits leave the last
    code to NaN (E4M3: 448), and more leave the last exponent to infinity (E5M2: 57344).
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
    """The nearest values of that float, ties to even and saturating, in the tensor's own dtype."""
    largest = largest_float(bits, mantissa_bits, signed)
    values = tensor.double().clamp(-largest if signed else 0, largest)
    exponents = (torch.frexp(values).exponent - 1).clamp(min=1 - _bias(bits, mantissa_bits, signed))
    steps = torch.exp2((exponents - mantissa_bits).double())
    return ((values / steps).round() * steps).to(tensor.dtype)
