"""The compiled loops.

Each works a row at a time. A row's scales are first spread to one per column, so that a single
long vector loop serves every block size. Sums run in float32 along a row and in float64 down.
"""

from __future__ import annotations

from typing import Any

from numpy import float32 as f32
from numpy import floor
from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint16 as u16
from numpy import uint32 as u32

from ..numbers import Array, Block
from .bits import MAGNITUDE, add_square, bits_of, load, round_magnitude, store, use_widest_vectors
from .jit import helper, kernel
from .vectors import LANES, fill, fold_largest, mix_4, mix_16, mix_across

Sums = tuple[float, float]
Element = tuple[i32, i32, f32, u8]
"""The mantissa bits dropped, the smallest normal's bits, the largest value and the sign bit."""


@helper
def _spread(scales: Array, width: int, out: Array) -> None:
    whole = out.size // width
    if width == LANES:
        for run in range(whole):
            fill(out, run * LANES, scales[run])
    elif width % LANES == 0:
        for run in range(whole):
            for at in range(run * width, (run + 1) * width, LANES):
                fill(out, at, scales[run])
    else:
        for run in range(whole):
            scale, columns = scales[run], out[run * width :]
            for column in range(width):
                columns[column] = scale
    for column in range(whole * width, out.size):
        out[column] = scales[whole]


@helper
def _magnitude(value: Any) -> i32:
    """Magnitudes order as their bits do, with NaN above infinity."""
    return i32(bits_of(load(value)) & MAGNITUDE)


@helper
def _nearest(value: f32, scale: f32, element: Element) -> tuple[i32, f32]:
    """The code of the magnitude, and the error."""
    quotient = abs(value) / scale
    quotient = quotient if quotient < element[2] else element[2]
    code, rounded = round_magnitude(quotient if scale > 0 else f32(0), element[0], element[1])
    return code, rounded * scale - abs(value)


@kernel
def peaks(values: Array, block: Block, scratch: Array, out: Array) -> None:
    """``out`` is the zeroed grid, viewed as int32."""
    use_widest_vectors()
    width = block[1]
    short = width in (LANES, 2 * LANES) and values.shape[1] % width == 0
    for row in range(values.shape[0]):
        line, grid = values[row], out[row // block[0]]
        if short:
            for column in range(line.size):
                scratch[column] = _magnitude(line[column])
            for run in range(0, line.size // LANES, LANES):
                fold_largest(scratch, run)
            if width == LANES:
                for run in range(grid.size):
                    grid[run] = max(grid[run], scratch[run])
            else:
                for run in range(grid.size):
                    grid[run] = max(grid[run], max(scratch[2 * run], scratch[2 * run + 1]))
            continue
        for run in range(grid.size):
            peak, columns = grid[run], line[run * width : (run + 1) * width]
            for column in range(columns.size):
                peak = max(peak, _magnitude(columns[column]))
            grid[run] = peak


@kernel
def encode(
    values: Array,
    scales: tuple[Array, Block],
    element: Element,
    integer_mask: u8 | None,
    scratch: tuple[Array, Array, bool],
    out: Array,
) -> Sums:
    (grid, block), (spread, unpacked, high_first) = scales, scratch
    sign_bit, pairs = element[3], unpacked.view(u16)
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
            value = load(line[column])
            code, difference = _nearest(value, spread[column], element)
            negative = i32(bits_of(value) >> 31)
            if integer_mask is None:  # Settled when compiling.
                codes[column] = u8(code | (negative & sign_bit))
            else:
                codes[column] = u8(((code ^ negative) - negative) & integer_mask)
            row_error = add_square(row_error, difference)
            row_signal = add_square(row_signal, value)
        if packed and high_first:
            for pair in range(target.size):
                target[pair] = u8(u16(pairs[pair] << 4) | u16(pairs[pair] >> 8))
        elif packed:
            for pair in range(target.size):
                target[pair] = u8(pairs[pair] | u16(pairs[pair] >> 4))
        error += float(row_error)
        signal += float(row_signal)
    return error, signal


@kernel
def errors(values: Array, grid: Array, element: Element, out: Array) -> None:
    use_widest_vectors()
    for row in range(values.shape[0]):
        line, scale, total = values[row], grid[row, 0], f32(0)
        for column in range(line.size):
            total = add_square(total, _nearest(load(line[column]), scale, element)[1])
        out[row, 0] = total


@kernel
def levels(
    values: Array, tables: tuple[Array, Array, Array], scratch: tuple[Array, Array], codes: Array
) -> Sums:
    use_widest_vectors()
    (row_scales, picks, table), (places, words) = tables, scratch
    error = signal = 0.0
    for row in range(values.shape[0]):
        line, scale = values[row], row_scales[row, 0]
        _spread(picks[row], line.size // picks.shape[1], places)
        for column in range(line.size):
            halves = load(line[column]) / scale * f32(2)
            halves = max(halves if halves < 255 else f32(255), f32(-256))
            places[column] = i32(i32(places[column] << 9) + i32(floor(halves)) + 256)
        for column in range(line.size):
            words[column] = table[u32(places[column])]
        row_error = row_signal = f32(0)
        target = codes[row]
        for column in range(line.size):
            value, word = load(line[column]), i32(words[column])
            target[column] = u8(word)
            row_error = add_square(row_error, f32(i32(word >> 8)) * scale - value)
            row_signal = add_square(row_signal, value)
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


@kernel
def rotate(values: Array, group: int, out: Array) -> None:
    use_widest_vectors()
    for row in range(values.shape[0]):
        line, target = values[row], out[row]
        for column in range(line.size):
            target[column] = load(line[column])
        if group == 4:
            for at in range(0, line.size, 4):
                mix_4(target, at)
            continue
        for at in range(0, line.size, LANES):
            mix_16(target, at)
        stride = LANES
        while stride < group:
            for start in range(0, line.size, 4 * stride):
                for vector in range(stride // LANES):
                    mix_across(target, start + vector * LANES, stride)
            stride *= 4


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
