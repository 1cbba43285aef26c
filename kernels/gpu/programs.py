"""The Triton kernels. Each program takes one tile of one row.

Rounding is bit arithmetic throughout: Triton's own FP8 cast does not compile below SM 8.9, and
its interpreter truncates float32 to BF16. BF16 therefore arrives and leaves as int16.
"""

import triton
import triton.language as tl

_SIZES = ["columns", "block_rows", "block_columns"]


@triton.jit
def _tile(length: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row (64 bits, for offsets) and its positions along a row of ``length``."""
    tiles = (length + TILE - 1) // TILE
    program = tl.program_id(0)
    return (program // tiles).to(tl.int64), program % tiles * TILE + tl.arange(0, TILE)


@triton.jit
def _scales(
    grid: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.tensor,
) -> tl.tensor:
    across = (columns + block_columns - 1) // block_columns
    place = row // block_rows * across + column // block_columns
    return tl.load(grid + place, mask=column < columns, other=0.0)


@triton.jit
def _widen(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.int16:
        value = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = stored.to(tl.float32)
    return value


@triton.jit
def _store_sums(sums: tl.tensor, error: tl.tensor, signal: tl.tensor) -> None:
    tl.store(sums + 2 * tl.program_id(0), tl.sum(error))
    tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(signal))


@triton.jit(do_not_specialize=_SIZES)
def encode(
    values: tl.tensor,
    grid: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    columns: tl.int32,
    block_rows: tl.int32,
    block_columns: tl.int32,
    DROPPED_BITS: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
    LARGEST: tl.constexpr,
    SIGN_BIT: tl.constexpr,
    PER_BYTE: tl.constexpr,
    FIRST_SHIFT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    length = columns // PER_BYTE
    row, place = _tile(length, TILE)
    byte = tl.zeros([TILE], tl.int32)
    error = tl.zeros([TILE], tl.float32)
    signal = tl.zeros([TILE], tl.float32)
    for half in tl.static_range(PER_BYTE):
        column = place * PER_BYTE + half
        value = _widen(tl.load(values + row * columns + column, mask=place < length, other=0))
        scale = _scales(grid, row, column, columns, block_rows, block_columns)
        # The ordinary "/" is approximate on a GPU.
        quotient = tl.div_rn(tl.abs(value), tl.where(scale > 0, scale, 1.0))
        quotient = tl.where(scale > 0, tl.where(quotient < LARGEST, quotient, LARGEST), 0.0)
        # Adding a power of two whose last bit is one step of the small float rounds, ties to
        # even, and leaves the number of steps in the sum's low bits.
        exponent = tl.maximum(quotient.to(tl.int32, bitcast=True) & 0x7F800000, SMALLEST_NORMAL)
        power = exponent + (DROPPED_BITS << 23)
        total = quotient + power.to(tl.float32, bitcast=True)
        steps = total.to(tl.int32, bitcast=True) - power
        code = steps + ((exponent - SMALLEST_NORMAL) >> DROPPED_BITS)
        code |= (value.to(tl.int32, bitcast=True) >> 31) & SIGN_BIT
        byte |= code << (FIRST_SHIFT ^ (4 * half))
        difference = (total - power.to(tl.float32, bitcast=True)) * scale - tl.abs(value)
        error += difference * difference
        signal += value * value
    tl.store(out + row * length + place, byte.to(tl.uint8), mask=place < length)
    _store_sums(sums, error, signal)


@triton.jit(do_not_specialize=_SIZES)
def decode(
    codes: tl.tensor,
    grid: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    columns: tl.int32,
    block_rows: tl.int32,
    block_columns: tl.int32,
    table: tl.tensor,
    PER_BYTE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = _tile(columns, TILE)
    inside = column < columns
    byte = tl.load(codes + row * (columns // PER_BYTE) + column // PER_BYTE, mask=inside, other=0)
    value = tl.load(table + byte.to(tl.int32) * PER_BYTE + column % PER_BYTE, mask=inside, other=0)
    value *= _scales(grid, row, column, columns, block_rows, block_columns)
    if out.dtype.element_ty == tl.int16:
        bits = value.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        stored = tl.where(value == value, rounded, 0x7FC0).to(tl.int16)
    else:
        stored = value.to(out.dtype.element_ty)
    tl.store(out + row * columns + column, stored, mask=inside)
    difference = _widen(stored) - value
    _store_sums(sums, difference * difference, value * value)
