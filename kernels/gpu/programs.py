"""The Triton kernels. Each program takes one run of ``TILE`` elements of the output.

Rounding is bit arithmetic throughout: Triton's own FP8 cast does not compile below SM 8.9, and
its interpreter truncates float32 to BF16. BF16 therefore arrives and leaves as int16.
"""

import triton
import triton.language as tl

_SIZES = ["count", "columns", "block_rows", "block_columns"]


@triton.jit
def _places(TILE: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)


@triton.jit
def _scales(
    grid: tl.tensor,
    places: tl.tensor,
    inside: tl.tensor,
    columns: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.tensor,
) -> tl.tensor:
    # Dividing in 64 bits is slow, so only the tile's first place is.
    first_row = tl.min(places) // columns
    along = (places - first_row * columns).to(tl.int32)
    row, column = first_row.to(tl.int32) + along // columns, along % columns
    across = (columns + block_columns - 1) // block_columns
    place = (row // block_rows).to(tl.int64) * across + column // block_columns
    return tl.load(grid + place, mask=inside, other=0.0)


@triton.jit
def _widen(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.int16:
        value = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = stored.to(tl.float32)
    return value


@triton.jit
def _store_result(
    out: tl.tensor, places: tl.tensor, inside: tl.tensor, byte: tl.tensor, error: tl.tensor
) -> None:
    """A search gives a float32 array, and gets the squared errors in place of the codes."""
    if out.dtype.element_ty == tl.float32:
        tl.store(out + places, error, mask=inside)
    else:
        tl.store(out + places, byte.to(tl.uint8), mask=inside)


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
    count: tl.int64,
    columns: tl.int32,
    block_rows: tl.int32,
    block_columns: tl.int32,
    DROPPED_BITS: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
    LARGEST: tl.constexpr,
    BITS: tl.constexpr,
    INTEGER: tl.constexpr,
    PER_BYTE: tl.constexpr,
    FIRST_SHIFT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    places = _places(TILE)
    inside = places < count
    byte = tl.zeros([TILE], tl.int32)
    error = tl.zeros([TILE], tl.float32)
    signal = tl.zeros([TILE], tl.float32)
    for half in tl.static_range(PER_BYTE):
        sources = places * PER_BYTE + half
        value = _widen(tl.load(values + sources, mask=inside, other=0))
        scale = _scales(grid, sources, inside, columns, block_rows, block_columns)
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
        negative = value.to(tl.int32, bitcast=True) >> 31
        if INTEGER:
            code = ((code ^ negative) - negative) & ((1 << BITS) - 1)
        else:
            code |= negative & (1 << (BITS - 1))
        byte |= code << (FIRST_SHIFT ^ (4 * half))
        difference = (total - power.to(tl.float32, bitcast=True)) * scale - tl.abs(value)
        error += difference * difference
        signal += value * value
    _store_result(out, places, inside, byte, error)
    _store_sums(sums, error, signal)


@triton.jit(do_not_specialize=_SIZES)
def decode(
    codes: tl.tensor,
    grid: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    count: tl.int64,
    columns: tl.int32,
    block_rows: tl.int32,
    block_columns: tl.int32,
    table: tl.tensor,
    PER_BYTE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    places = _places(TILE)
    inside = places < count
    byte = tl.load(codes + places // PER_BYTE, mask=inside, other=0)
    value = tl.load(table + byte.to(tl.int32) * PER_BYTE + places % PER_BYTE, mask=inside, other=0)
    value *= _scales(grid, places, inside, columns, block_rows, block_columns)
    if out.dtype.element_ty == tl.int16:
        bits = value.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        stored = tl.where(value == value, rounded, 0x7FC0).to(tl.int16)
    else:
        stored = value.to(out.dtype.element_ty)
    tl.store(out + places, stored, mask=inside)
    difference = _widen(stored) - value
    _store_sums(sums, difference * difference, value * value)


@triton.jit(do_not_specialize=["count"])
def rotate(
    values: tl.tensor, out: tl.tensor, count: tl.int64, PASSES: tl.constexpr, TILE: tl.constexpr
) -> None:
    QUARTER: tl.constexpr = 1 << (2 * PASSES - 2)
    places = _places(TILE)
    x = _widen(tl.load(values + places, mask=places < count, other=0))
    for _ in tl.static_range(PASSES):
        even, odd = tl.split(tl.reshape(x, [TILE // (4 * QUARTER), QUARTER, 2, 2]))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        even = tl.join(a + b + (c - d), c + d + (a - b))
        odd = tl.join(a + b - (c - d), c + d - (a - b))
        # The digit that was mixed moves to the top, so that the next is lowest.
        x = tl.reshape(tl.permute(tl.join(even, odd), [0, 2, 3, 1]), [TILE]) * 0.5
    tl.store(out + places, x, mask=places < count)


@triton.jit(do_not_specialize=_SIZES)
def encode_levels(
    values: tl.tensor,
    grid: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    count: tl.int64,
    columns: tl.int32,
    block_rows: tl.int32,
    block_columns: tl.int32,
    picks: tl.tensor,
    levels: tl.tensor,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    places = _places(TILE)
    inside = places < count
    value = _widen(tl.load(values + places, mask=inside, other=0))
    scale = _scales(grid, places, inside, columns, block_rows, block_columns)
    halves = tl.div_rn(value, tl.where(inside, scale, 1.0)) * 2
    halves = tl.maximum(tl.where(halves < 255, halves, 255.0), -256.0)
    whole = halves.to(tl.int32)  # A GPU's floor may take a negative subnormal for zero.
    whole -= (whole.to(tl.float32) > halves).to(tl.int32)
    pick = tl.load(picks + places // GROUP, mask=inside, other=0).to(tl.int32)
    word = tl.load(levels + pick * 512 + whole + 256).to(tl.int32)
    difference = (word >> 8).to(tl.float32) * scale - value
    _store_result(out, places, inside, word & 0xFF, difference * difference)
    _store_sums(sums, difference * difference, value * value)
