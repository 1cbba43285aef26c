"""The compiled loops.

Each works a row at a time. A row's scales are first spread to one per column, so that a single
long vector loop serves every block size. Sums run in float32 along a row and in float64 down.
"""

from __future__ import annotations

from numpy import float32 as f32
from numpy import int32 as i32
from numpy import uint8 as u8

from ..numbers import Array, Block
from .bits import MAGNITUDE, add_square, bits_of, load, round_magnitude, store, use_widest_vectors
from .jit import helper, kernel

Sums = tuple[float, float]


@helper
def _fill_runs(scales: Array, width: int, out: Array) -> None:
    for run in range(out.size // width):
        scale, columns = scales[run], out[run * width :]
        for column in range(width):
            columns[column] = scale


@helper
def _spread(scales: Array, width: int, out: Array) -> None:
    # A literal width lets the compiler turn a short run into a few vector stores.
    if width == 16:
        _fill_runs(scales, 16, out)
    elif width == 32:
        _fill_runs(scales, 32, out)
    else:
        _fill_runs(scales, width, out)
    for column in range(out.size - out.size % width, out.size):
        out[column] = scales[scales.size - 1]


@helper
def _peak(values: Array, count: int, peak: i32) -> i32:
    # Magnitudes order as their bits do, with NaN above infinity.
    for column in range(count):
        peak = max(peak, i32(bits_of(load(values[column])) & MAGNITUDE))
    return peak


@kernel
def peaks(values: Array, block: Block, out: Array) -> None:
    """``out`` is the zeroed grid, viewed as int32."""
    use_widest_vectors()
    width = block[1]
    for row in range(values.shape[0]):
        line, grid = values[row], out[row // block[0]]
        for run in range(grid.size):
            rest = line[run * width :]
            grid[run] = _peak(rest, min(width, rest.size), grid[run])


@kernel
def encode(
    values: Array,
    scales: tuple[Array, Block],
    element: tuple[i32, i32, f32, u8, tuple[int, int]],
    integer_mask: u8 | None,
    scratch: tuple[Array, Array],
    out: Array,
) -> Sums:
    (grid, block), (spread, unpacked) = scales, scratch
    dropped_bits, smallest_normal, largest, sign_bit, shifts = element
    packed = out.shape[1] < values.shape[1]
    use_widest_vectors()
    error = signal = 0.0
    for row in range(values.shape[0]):
        if row % block[0] == 0:
            _spread(grid[row // block[0]], block[1], spread)
        line, target = values[row], out[row]
        codes = unpacked if packed else target
        row_error = row_signal = f32(0)
        for column in range(line.size):
            value, scale = load(line[column]), spread[column]
            quotient = abs(value) / scale
            quotient = quotient if quotient < largest else largest
            quotient = quotient if scale > 0 else f32(0)
            code, rounded = round_magnitude(quotient, dropped_bits, smallest_normal)
            negative = i32(bits_of(value) >> 31)
            if integer_mask is None:  # Settled when compiling.
                codes[column] = u8(code | (negative & sign_bit))
            else:
                codes[column] = u8(((code ^ negative) - negative) & integer_mask)
            row_error = add_square(row_error, rounded * scale - abs(value))
            row_signal = add_square(row_signal, value)
        if packed:
            even, odd = u8(1 << shifts[0]), u8(1 << shifts[1])
            for pair in range(target.size):
                target[pair] = codes[2 * pair] * even | codes[2 * pair + 1] * odd
        error += float(row_error)
        signal += float(row_signal)
    return error, signal


@kernel
def decode(
    codes: Array, scales: tuple[Array, Block], table: Array, scratch: Array, out: Array
) -> Sums:
    """``table`` has one integer per byte, as wide as the float32 values that the byte holds."""
    grid, block = scales
    spread, plain = scratch[0], scratch[1]
    looked_up = plain.view(table.dtype)
    use_widest_vectors()
    error = signal = 0.0
    for row in range(codes.shape[0]):
        if row % block[0] == 0:
            _spread(grid[row // block[0]], block[1], spread)
        line, target = codes[row], out[row]
        for column in range(line.size):
            looked_up[column] = table[line[column]]
        row_error = row_signal = f32(0)
        for column in range(target.size):
            value = plain[column] * spread[column]
            stored = store(value, out)
            target[column] = stored
            row_error = add_square(row_error, load(stored) - value)
            row_signal = add_square(row_signal, value)
        error += float(row_error)
        signal += float(row_signal)
    return error, signal


@helper
def _butterflies(source: Array, target: Array, quarter: int) -> None:
    """One pass. It moves the digit that it mixed to the top, so every pass is this same loop."""
    for run in range(source.size // (4 * quarter)):
        x, y = source[4 * quarter * run :], target[4 * quarter * run :]
        y1, y2, y3 = y[quarter:], y[2 * quarter :], y[3 * quarter :]
        for at in range(quarter):
            a, b, c, d = x[4 * at], x[4 * at + 1], x[4 * at + 2], x[4 * at + 3]
            y[at], y1[at] = (a + b + (c - d)) * f32(0.5), (a + b - (c - d)) * f32(0.5)
            y2[at], y3[at] = (c + d + (a - b)) * f32(0.5), (c + d - (a - b)) * f32(0.5)


@kernel
def rotate(values: Array, passes: int, scratch: Array, out: Array) -> None:
    use_widest_vectors()
    quarter = 1 << (2 * passes - 2)
    for row in range(values.shape[0]):
        source, target = (out[row], scratch) if passes % 2 else (scratch, out[row])
        line = values[row]
        for column in range(line.size):
            target[column] = load(line[column])
        for _ in range(passes):
            source, target = target, source
            if quarter == 64:  # As a literal, the usual length is unrolled.
                _butterflies(source, target, 64)
            else:
                _butterflies(source, target, quarter)


_RUN = 4096
"""How many values of a flat array are summed in float32."""


@kernel
def cast(values: Array, out: Array) -> Sums:
    use_widest_vectors()
    error = signal = 0.0
    for start in range(0, values.size, _RUN):
        run, target = values[start : start + _RUN], out[start:]
        run_error = run_signal = f32(0)
        for index in range(run.size):
            value = load(run[index])
            stored = store(value, out)
            target[index] = stored
            run_error = add_square(run_error, load(stored) - value)
            run_signal = add_square(run_signal, value)
        error += float(run_error)
        signal += float(run_signal)
    return error, signal


@kernel
def distance(reference: Array, other: Array) -> Sums:
    use_widest_vectors()
    error = signal = 0.0
    for start in range(0, reference.size, _RUN):
        exact, rounded = reference[start : start + _RUN], other[start:]
        run_error = run_signal = f32(0)
        for index in range(exact.size):
            run_error = add_square(run_error, rounded[index] - exact[index])
            run_signal = add_square(run_signal, exact[index])
        error += float(run_error)
        signal += float(run_signal)
    return error, signal
