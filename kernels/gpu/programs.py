"""The Triton kernels. Each program handles ``TILE`` consecutive elements.

Rounding to FP8, FP4 and BF16 uses bit arithmetic, because Triton's own FP8 cast does not compile
below SM 8.9, and its interpreter truncates float32 to BF16. BF16 is therefore passed as int16.
"""

import triton
import triton.language as tl

_SIZES = ["row_runs", "block_rows", "block_runs", "across"]


@triton.jit
def _offsets(TILE: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)


@triton.jit
def _scales(
    grid: tl.tensor,
    count: tl.tensor,
    row_runs: tl.tensor,
    block_rows: tl.tensor,
    block_runs: tl.tensor,
    across: tl.tensor,
    RUN: tl.constexpr,
    RUN_IS_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Load the scale of each of this program's ``TILE`` values, out of ``count`` in all.

    ``RUN`` is 0 if the tensor has one scale. Otherwise the values divide into runs of that length,
    none of which crosses the edge of a block, so a scale is looked up only once for each run.
    A row is ``row_runs`` runs or ``across`` blocks wide, and a block is ``block_runs`` runs wide.
    """
    if RUN == 0:
        scale = tl.load(grid) + tl.zeros([TILE], tl.float32)
    else:
        RUNS: tl.constexpr = TILE // RUN
        runs = _offsets(RUNS)
        if RUN_IS_BLOCK:
            index = runs
        else:  # A GPU has no integer divider, and unsigned 32-bit division is the cheapest kind.
            number, width = runs.to(tl.uint32), row_runs.to(tl.uint32)
            row = number // width
            column = (number - row * width) // block_runs.to(tl.uint32)
            index = row // block_rows.to(tl.uint32) * across.to(tl.uint32) + column
        of_runs = tl.load(grid + index, mask=runs * RUN < count, other=0.0)
        scale = tl.reshape(tl.broadcast_to(of_runs[:, None], [RUNS, RUN]), [TILE])
    return scale


@triton.jit
def _widen(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.int16:
        value = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = stored.to(tl.float32)
    return value


@triton.jit
def _nearest(
    magnitude: tl.tensor, DROPPED_BITS: tl.constexpr, SMALLEST_NORMAL: tl.constexpr
) -> tl.tensor:
    """Round a non-negative float32 to a narrow type, and return the code and the rounded value.

    It adds a power of two that is so large that the sum's last bit is one step of the narrow type.
    The GPU then does the rounding, with ties to even, and the sum's low bits count the steps.
    """
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) & 0x7F800000, SMALLEST_NORMAL)
    power = exponent + (DROPPED_BITS << 23)
    total = magnitude + power.to(tl.float32, bitcast=True)
    steps = total.to(tl.int32, bitcast=True) - power
    code = steps + ((exponent - SMALLEST_NORMAL) >> DROPPED_BITS)
    return code, total - power.to(tl.float32, bitcast=True)


@triton.jit
def _level_word(value: tl.tensor, pick: tl.tensor, levels: tl.tensor) -> tl.tensor:
    """Load level * 256 + code for the level nearest to ``value``: see ``Levels``."""
    halves = tl.maximum(tl.where(value * 2 < 255, value * 2, 255.0), -256.0)
    whole = halves.to(tl.int32)  # Not tl.floor: a GPU may flush a negative subnormal to zero.
    whole -= (whole.to(tl.float32) > halves).to(tl.int32)
    return tl.load(levels + pick.to(tl.int32) * 512 + whole + 256).to(tl.int32)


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
    row_runs: tl.int32,
    block_rows: tl.int32,
    block_runs: tl.int32,
    across: tl.int32,
    RUN: tl.constexpr,
    RUN_IS_BLOCK: tl.constexpr,
    DROPPED_BITS: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
    LARGEST: tl.constexpr,
    BITS: tl.constexpr,
    INTEGER: tl.constexpr,
    PER_BYTE: tl.constexpr,
    FIRST_SHIFT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write ``TILE`` of the ``count`` elements of ``out``, each from ``PER_BYTE`` values."""
    SPAN: tl.constexpr = TILE * PER_BYTE
    sources, total = _offsets(SPAN), count * PER_BYTE
    value = _widen(tl.load(values + sources, mask=sources < total, other=0))
    scale = _scales(grid, total, row_runs, block_rows, block_runs, across, RUN, RUN_IS_BLOCK, SPAN)
    # The ordinary "/" is approximate on a GPU.
    quotient = tl.div_rn(tl.abs(value), tl.where(scale > 0, scale, 1.0))
    quotient = tl.where(scale > 0, tl.where(quotient < LARGEST, quotient, LARGEST), 0.0)
    code, rounded = _nearest(quotient, DROPPED_BITS, SMALLEST_NORMAL)
    negative = value.to(tl.int32, bitcast=True) >> 31
    if INTEGER:
        code = ((code ^ negative) - negative) & ((1 << BITS) - 1)
    else:
        code |= negative & (1 << (BITS - 1))
    if PER_BYTE == 2:
        first, second = tl.split(tl.reshape(code, [TILE, 2]))
        code = (first << FIRST_SHIFT) | (second << (4 - FIRST_SHIFT))
    difference = rounded * scale - tl.abs(value)
    offsets = _offsets(TILE)
    tl.store(out + offsets, code.to(tl.uint8), mask=offsets < count)
    _store_sums(sums, difference * difference, value * value)


@triton.jit
def _store_decoded(value: tl.tensor, out: tl.tensor, inside: tl.tensor, sums: tl.tensor) -> None:
    """Round float32 values to the type of the pointers ``out``, and store them and their loss."""
    if out.dtype.element_ty == tl.int16:
        bits = value.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        stored = tl.where(value == value, rounded, 0x7FC0).to(tl.int16)
    else:
        stored = value.to(out.dtype.element_ty)
    tl.store(out, stored, mask=inside)
    difference = _widen(stored) - value
    _store_sums(sums, difference * difference, value * value)


@triton.jit(do_not_specialize=_SIZES)
def decode(
    codes: tl.tensor,
    grid: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    count: tl.int64,
    row_runs: tl.int32,
    block_rows: tl.int32,
    block_runs: tl.int32,
    across: tl.int32,
    RUN: tl.constexpr,
    RUN_IS_BLOCK: tl.constexpr,
    table: tl.tensor,
    PER_BYTE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    offsets = _offsets(TILE)
    inside = offsets < count
    byte = tl.load(codes + offsets // PER_BYTE, mask=inside, other=0)
    value = tl.load(table + byte.to(tl.int32) * PER_BYTE + offsets % PER_BYTE, mask=inside, other=0)
    value *= _scales(grid, count, row_runs, block_rows, block_runs, across, RUN, RUN_IS_BLOCK, TILE)
    _store_decoded(value, out + offsets, inside, sums)


@triton.jit(do_not_specialize=_SIZES)
def decode_elements(
    codes: tl.tensor,
    grid: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    count: tl.int64,
    row_runs: tl.int32,
    block_rows: tl.int32,
    block_runs: tl.int32,
    across: tl.int32,
    RUN: tl.constexpr,
    RUN_IS_BLOCK: tl.constexpr,
    INTEGER: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    LARGEST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Decode codes of 8 bits by computing their values, which saves a load for each."""
    offsets = _offsets(TILE)
    inside = offsets < count
    code = tl.load(codes + offsets, mask=inside, other=0).to(tl.int8, bitcast=True)
    if INTEGER:
        value = code.to(tl.float32)
    else:
        # With its fields moved to where float16 has them, a code is its value times a power of two.
        # That holds for subnormals too. The mask clears the copies of the sign bit.
        SHIFT: tl.constexpr = 10 - MANTISSA_BITS
        half = (code.to(tl.int16) << SHIFT) & (-0x8000 | (0x7F << SHIFT))
        value = half.to(tl.float16, bitcast=True).to(tl.float32) * 2.0 ** (15 - BIAS)
        value = tl.where(tl.abs(value) <= LARGEST, value, float("nan"))
    value *= _scales(grid, count, row_runs, block_rows, block_runs, across, RUN, RUN_IS_BLOCK, TILE)
    _store_decoded(value, out + offsets, inside, sums)


@triton.jit(do_not_specialize=["count"])
def rotate(
    values: tl.tensor, out: tl.tensor, count: tl.int64, PASSES: tl.constexpr, TILE: tl.constexpr
) -> None:
    QUARTER: tl.constexpr = 1 << (2 * PASSES - 2)
    offsets = _offsets(TILE)
    x = _widen(tl.load(values + offsets, mask=offsets < count, other=0)) * 0.5**PASSES
    for _ in tl.static_range(PASSES):
        even, odd = tl.split(tl.reshape(x, [TILE // (4 * QUARTER), QUARTER, 2, 2]))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        even = tl.join(a + b + (c - d), c + d + (a - b))
        odd = tl.join(a + b - (c - d), c + d - (a - b))
        # Make the base-4 digit of this pass the highest one, so that the next pass's is the lowest.
        x = tl.reshape(tl.permute(tl.join(even, odd), [0, 2, 3, 1]), [TILE])
    tl.store(out + offsets, x, mask=offsets < count)


@triton.jit(do_not_specialize=_SIZES)
def encode_levels(
    values: tl.tensor,
    grid: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    count: tl.int64,
    row_runs: tl.int32,
    block_rows: tl.int32,
    block_runs: tl.int32,
    across: tl.int32,
    RUN: tl.constexpr,
    RUN_IS_BLOCK: tl.constexpr,
    picks: tl.tensor,
    levels: tl.tensor,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    offsets = _offsets(TILE)
    inside = offsets < count
    value = _widen(tl.load(values + offsets, mask=inside, other=0))
    scale = _scales(grid, count, row_runs, block_rows, block_runs, across, RUN, RUN_IS_BLOCK, TILE)
    pick = tl.load(picks + offsets // GROUP, mask=inside, other=0)
    word = _level_word(tl.div_rn(value, tl.where(inside, scale, 1.0)), pick, levels)
    difference = (word >> 8).to(tl.float32) * scale - value
    tl.store(out + offsets, (word & 0xFF).to(tl.uint8), mask=inside)
    _store_sums(sums, difference * difference, value * value)


@triton.jit(do_not_specialize=["count", "across"])
def search(
    values: tl.tensor,
    row_scales: tl.tensor,
    candidates: tl.tensor,
    lookup: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    across: tl.int32,
    TRIES: tl.constexpr,
    DROPPED_BITS: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
    LARGEST: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Choose each group's pick. ``lookup`` is each pick's scale, or an int16 table of levels."""
    groups = _offsets(TILE // GROUP)
    inside = groups < count
    offsets = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    x = _widen(tl.load(values + offsets, mask=inside[:, None], other=0))
    x = x / tl.load(row_scales + groups // across, mask=inside, other=1.0)[:, None]
    chosen = tl.load(candidates + groups, mask=inside, other=0)
    least = tl.full([TILE // GROUP], float("inf"), tl.float32)
    for number in range(TRIES):
        pick = tl.load(candidates + number * count + groups, mask=inside, other=0)
        if lookup.dtype.element_ty == tl.int16:
            error = (_level_word(x, pick[:, None], lookup) >> 8).to(tl.float32) - x
        else:
            scale = tl.load(lookup + pick.to(tl.int32))[:, None]
            quotient = tl.minimum(tl.abs(x) / tl.where(scale > 0, scale, 1.0), LARGEST)
            _, rounded = _nearest(quotient, DROPPED_BITS, SMALLEST_NORMAL)
            error = rounded * scale - tl.abs(x)
        cost = tl.sum(error * error, 1)
        chosen, least = tl.where(cost < least, pick, chosen), tl.minimum(cost, least)
    tl.store(out + groups, chosen, mask=inside)


IS_INTERPRETED = not isinstance(_offsets, triton.JITFunction)
"""Whether Triton runs these in its interpreter, on the CPU, as the tests have it do."""
