"""Machine operations that numba has no name for."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from pipeline.data.blocks import LINE

# Kernels call these without the first argument, which is numba's own.
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    element = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(element, cgutils.voidptr_t)


def _ends(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    return [_address(context, builder, signature.args[i], *args[i : i + 2]) for i in (0, 2)]


@intrinsic
def copy_bytes(_: Any, to: Any, to_start: Any, source: Any, start: Any, size: Any) -> Any:
    """memcpy between byte arrays. numba's slice assignment goes a byte at a time."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        there, here = _ends(context, builder, signature, args)
        cgutils.raw_memcpy(builder, there, here, args[4], 1)

    return types.void(to, types.intp, source, types.intp, types.intp), build


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Starts loading an element's cache line. Any index is harmless."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, int32 = _address(context, builder, signature.args[0], *args), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, int32(0), int32(3), int32(1)])

    return types.void(array, types.intp), build


@intrinsic
def zero_if(_: Any, condition: Any, value: Any) -> Any:
    """Without a branch, so that loops vectorize. Unlike multiplying by 0, it clears NaN."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], args[1].type(0), args[1])

    return value(types.boolean, value), build


@intrinsic
def stream_line(_: Any, to: Any, to_start: Any, source: Any, start: Any) -> Any:
    """Copies one aligned cache line to memory, around the cache. End a run with `fence`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(ir.IntType(64), LINE // 8).as_pointer()
        there, here = (builder.bitcast(x, line) for x in _ends(context, builder, signature, args))
        store = builder.store(builder.load(here, align=1), there, align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(to, types.intp, source, types.intp), build


@intrinsic
def fence(_: Any) -> Any:
    """Makes the stores so far visible to other cores before any later one."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), build
