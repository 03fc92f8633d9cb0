"""The few machine operations that Numba does not offer, as portable LLVM code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable

from thinwire.compress.cache import cached

TILE = 32

jit: Callable[..., Any] = partial(numba.njit, error_model="numpy", no_cfunc_wrapper=True)


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles without fast-math, so that every processor rounds alike."""
    return cached(jit(function, nogil=True))


helper: Callable[[Callable[..., Any]], Any] = register_jitable(error_model="numpy")
"""For what only kernels call. It compiles once, not once for each constant argument."""

summing: Callable[[Callable[..., Any]], Any] = register_jitable(fastmath={"reassoc"})
"""A helper that may add in any order, and so in vectors. No shared weight depends on one."""

intrinsic: Callable[[Callable[..., Any]], Any] = numba.extending.intrinsic


@intrinsic
def tile_mask(context: Any, values: Any, at: Any, floor: Any) -> Any:
    """Bit j says whether |values[at + j]| >= floor, for TILE contiguous float32 values."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        words = ir.VectorType(word, TILE)
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        tile = builder.bitcast(builder.gep(data, [args[1]]), words.as_pointer())
        # Magnitudes of floats sort as their bit patterns do.
        magnitudes = builder.and_(builder.load(tile, align=4), words([0x7FFFFFFF] * TILE))
        first = builder.insert_element(words(None), builder.bitcast(args[2], word), word(0))
        floors = builder.shuffle_vector(first, first, words(None))
        passed = builder.icmp_signed(">=", magnitudes, floors)
        return builder.zext(builder.bitcast(passed, ir.IntType(TILE)), ir.IntType(64))

    return types.int64(values, types.int64, types.float32), build


@intrinsic
def prefetch(context: Any, values: Any, at: Any) -> Any:
    """Ask for the memory of values[at], which is about to be written."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        form = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, form, "llvm.prefetch")
        address = builder.bitcast(builder.gep(data, [args[1]]), pointer)
        builder.call(function, [address, word(1), word(3), word(1)])

    return types.void(values, types.int64), build


@intrinsic
def trailing_zeros(context: Any, value: Any) -> Any:
    """The number of zero bits below the lowest one; 64 for zero."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), build


@intrinsic
def floor_log2(context: Any, value: Any) -> Any:
    """The position of the highest set bit; -1 for zero."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(ir.IntType(64)(63), builder.ctlz(args[0], ir.IntType(1)(0)))

    return types.int64(types.int64), build
