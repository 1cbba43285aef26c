"""Steps on 16 values at once, for short runs that LLVM does not vectorize by itself.

They are written with LLVM's own vector type, which it fits to any processor. Each takes a flat
array of 32-bit values and a position, and checks no bounds.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 16
PADDING = LANES * LANES
"""How far past its values a fold may read: scratch arrays have this much to spare."""


def _address(context: Any, builder: Any, signature: Any, arguments: Any, lanes: int = LANES) -> Any:
    """Of the vector at ``arguments[1]`` in the array ``arguments[0]``."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    vector = ir.VectorType(context.get_value_type(signature.args[0].dtype), lanes)
    return builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer())


def _shuffled(builder: Any, vector: Any, order: Iterable[int], second: Any = None) -> Any:
    lanes = list(order)
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes)
    return builder.shuffle_vector(vector, vector if second is None else second, mask)


@intrinsic
def fill(typing_context: Any, array: Any, at: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        one = ir.VectorType(arguments[2].type, 1)(None)
        one = builder.insert_element(one, arguments[2], ir.IntType(32)(0))
        address = _address(context, builder, signature, arguments)
        builder.store(_shuffled(builder, one, [0] * LANES), address, align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, array.dtype), emit


@intrinsic
def fold_largest(typing_context: Any, array: Any, at: Any) -> Any:
    """Reduces each of 16 runs of 16 values, from ``at * 16``, to its largest, put from ``at``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def larger_neighbours(a: Any, b: Any) -> Any:
            even, odd = (_shuffled(builder, a, range(first, 2 * LANES, 2), b) for first in (0, 1))
            return builder.select(builder.icmp_signed(">", even, odd), even, odd)

        data, at = arguments
        first = builder.mul(at, at.type(LANES))
        places = (builder.add(first, at.type(LANES * run)) for run in range(LANES))
        addresses = (_address(context, builder, signature, (data, place)) for place in places)
        vectors = [builder.load(address, align=4) for address in addresses]
        while len(vectors) > 1:
            vectors = list(map(larger_neighbours, vectors[::2], vectors[1::2]))
        builder.store(vectors[0], _address(context, builder, signature, arguments), align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp), emit


def _mixer(lanes: int, strides: tuple[int, ...]) -> Any:
    """The rotation's passes for the digits that lie within one vector."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, lanes)
        x = builder.load(address, align=4)
        for stride in strides:
            digits = [lane // stride % 4 for lane in range(lanes)]
            signs = x.type([-1.0 if digit % 2 else 1.0 for digit in digits])
            # (a, b, c, d) to (a+b, a-b, c+d, c-d), and from those the four results.
            for picks in (((0, 0, 2, 2), (1, 1, 3, 3)), ((0, 0, 2, 2), (3, 3, 1, 1))):
                first, second = (
                    _shuffled(
                        builder, x, (at + (pick[d] - d) * stride for at, d in enumerate(digits))
                    )
                    for pick in picks
                )
                x = builder.fadd(first, builder.fmul(second, signs))
            x = builder.fmul(x, x.type([0.5] * lanes))
        builder.store(x, address, align=4)
        return context.get_dummy_value()

    return intrinsic(lambda typing_context, array, at: (types.none(array, types.intp), emit))


mix_4, mix_16 = _mixer(4, (1,)), _mixer(LANES, (1, 4))


@intrinsic
def mix_across(typing_context: Any, array: Any, at: Any, stride: Any) -> Any:
    """The rotation's pass over four vectors that lie ``stride`` apart."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data, at, stride = arguments
        places = (builder.add(at, builder.mul(stride, stride.type(n))) for n in range(4))
        addresses = [_address(context, builder, signature, (data, place)) for place in places]
        a, b, c, d = (builder.load(address, align=4) for address in addresses)
        add, subtract = builder.fadd, builder.fsub
        p, m, q, n = add(a, b), subtract(a, b), add(c, d), subtract(c, d)
        results = add(p, n), subtract(p, n), add(q, m), subtract(q, m)
        for result, address in zip(results, addresses, strict=True):
            builder.store(builder.fmul(result, a.type([0.5] * LANES)), address, align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, types.intp), emit
