"""What the CPU's passes need beyond Numba: 16-bit floats, the stack, and PyTorch's threads.

Numba has no 16-bit floats, so an array of uint16 holds bf16, and one of int16 holds fp16.
"""

import ctypes
import platform
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from thinwire.compress.native import intrinsic, jit
from thinwire.compress.residual import CHUNK

_STORED_AS = {torch.float32: np.float32, torch.bfloat16: np.uint16, torch.float16: np.int16}
_HALF, _WORD, _LONG = ir.IntType(16), ir.IntType(32), ir.IntType(64)

task: Callable[[Callable[..., Any]], Any] = jit(no_cpython_wrapper=True)
"""For the functions that `in_parallel` calls. They must not raise."""


@cache
def stored_as(dtype: torch.dtype) -> type | None:
    """The NumPy type that stands for `dtype` in kernels; None if this CPU's cannot take it."""
    if dtype == torch.float16 and platform.machine().lower() not in ("arm64", "aarch64"):
        features = cpu_target.target_context.codegen().magic_tuple()[2]
        return np.int16 if "+f16c" in features else None
    return _STORED_AS.get(dtype)


@cache
def thread_pool() -> int:
    """The address of `torch_parallel_for`, which is part of PyTorch's stable C interface.

    Threads of our own would compete with PyTorch's, which spin after each operation.
    """
    names = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
    path = Path(torch.__file__).with_name("lib") / names.get(sys.platform, "libtorch_cpu.so")
    return ctypes.cast(ctypes.CDLL(path).torch_parallel_for, ctypes.c_void_p).value or 0


def _borrowed(builder: Any, kind: Any, value: Any) -> Any:
    """The value with arrays that have no owner, so that threads contend for no reference count."""
    if isinstance(kind, types.Array):
        return builder.insert_value(value, value.type.elements[0](None), 0)
    for i, part in enumerate(getattr(kind, "types", ())):
        inside = _borrowed(builder, part, builder.extract_value(value, i))
        value = builder.insert_value(value, inside, i)
    return value


@intrinsic
def in_parallel(context: Any, pool: Any, body: Any, count: Any, grain: Any, job: Any) -> Any:
    """Call the task `body(first, end, job)` on ranges that cover `count`, of `grain` or more."""
    inside = context.resolve_function_type(body, (types.int64, types.int64, job), {})

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        compiled = body.dispatcher.overloads[inside.args]
        context.add_linking_libs([compiled.library])
        slot = cgutils.alloca_once_value(builder, _borrowed(builder, job, args[4]))
        form = ir.FunctionType(ir.VoidType(), [_LONG, _LONG, slot.type])
        callback = ir.Function(builder.module, form, builder.module.get_unique_name("task"))
        callback.linkage = "internal"
        inner = ir.IRBuilder(callback.append_basic_block())
        values = [*callback.args[:2], inner.load(callback.args[2])]
        context.call_internal_no_propagate(inner, compiled.fndesc, inside, values)
        inner.ret_void()
        form = ir.FunctionType(_WORD, [_LONG, _LONG, _LONG, callback.type, slot.type])
        parallel_for = builder.inttoptr(args[0], form.as_pointer())
        builder.call(parallel_for, [_LONG(0), args[2], args[3], callback, slot])

    return types.void(types.int64, body, types.int64, types.int64, job), build


@intrinsic
def pointer_like(context: Any, address: Any, like: Any) -> Any:
    """The integer `address` as a pointer to the type of the array `like`."""
    pointer = types.CPointer(like.dtype)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return pointer(types.int64, like), build


@intrinsic
def on_stack(context: Any, like: Any) -> Any:
    """A pointer to CHUNK values of the type of `like`, which last until the caller returns."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(like.dtype), CHUNK)

    return types.CPointer(like.dtype)(like), build


@intrinsic
def loose_sum(context: Any, total: Any, value: Any) -> Any:
    """A step of a sum that may be taken in any order, in a loop whose other results may not."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=["reassoc"])

    return types.float32(types.float32, types.float32), build


@intrinsic
def widen(context: Any, stored: Any) -> Any:
    """A stored float as float32."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if stored == types.uint16:
            bits = builder.shl(builder.zext(args[0], _WORD), _WORD(16))
            return builder.bitcast(bits, ir.FloatType())
        if stored == types.int16:
            return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())
        return args[0]

    return types.float32(stored), build


@intrinsic
def narrow(context: Any, value: Any, like: Any) -> Any:
    """A float32 stored as `like` is, rounded to the nearest, and a tie to even."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if like == types.uint16:
            bits = builder.bitcast(args[0], _WORD)
            odd = builder.and_(builder.lshr(bits, _WORD(16)), _WORD(1))
            bits = builder.add(builder.add(bits, _WORD(0x7FFF)), odd)
            return builder.trunc(builder.lshr(bits, _WORD(16)), _HALF)
        if like == types.int16:
            return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), _HALF)
        return args[0]

    return like(types.float32, like), build
