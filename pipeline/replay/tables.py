"""Bulk columns in host memory. All a table does is write these rows and gather those."""

import math
from typing import Any, Protocol

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pipeline.data.kernel import kernel
from pipeline.data.schema import Columns, Schema
from pipeline.data.tensors import aligned
from pipeline.data.tree import Path
from pipeline.replay.memory import Memory

Tensors = dict[Path, torch.Tensor]

_AHEAD = 16  # rows between asking for a cache line and using it
_NOTHING = np.empty(0, np.uint8)


class Table(Protocol):
    def write(self, copies: np.ndarray, source: Columns, more: Columns | None = None) -> None:
        """Makes the (to, from) `copies`, from the rows of `source` followed by those of `more`."""

    def gather(self, rows: np.ndarray, shape: tuple[int, ...], paths: list[Path]) -> Tensors:
        """These rows of some columns, as fresh tensors with this leading shape. Row -1 is zeros."""

    def nbytes(self, rows: int) -> int:
        """The storage held, once this many rows have been used."""


def row_bytes(schema: Schema) -> dict[Path, int]:
    return {path: math.prod(shape) * dtype.itemsize for path, (dtype, shape) in schema.items()}


class HostTable:
    def __init__(self, schema: Schema, most: int, memory: Memory) -> None:
        self._schema, self._sizes = schema, row_bytes(schema)
        self._columns = {p: memory.array((most * size,), np.uint8) for p, size in self._sizes.items()}

    def write(self, copies: np.ndarray, source: Columns, more: Columns | None = None) -> None:
        for path, column in self._columns.items():
            if path in source:
                rest = np.frombuffer(more[path], np.uint8) if more else _NOTHING
                _scatter(column, self._sizes[path], copies, np.frombuffer(source[path], np.uint8), rest)

    def gather(self, rows: np.ndarray, shape: tuple[int, ...], paths: list[Path]) -> Tensors:
        tensors = {}
        for path in paths:
            leaf = self._schema[path]
            out = aligned(shape + leaf.shape, leaf.dtype)
            _gather(self._columns[path], self._sizes[path], rows, np.frombuffer(out, np.uint8))
            tensors[path] = torch.from_numpy(out)
        return tensors

    def nbytes(self, rows: int) -> int:
        return rows * sum(self._sizes.values())


@kernel
def _scatter(
    column: np.ndarray, size: int, copies: np.ndarray, source: np.ndarray, more: np.ndarray
) -> None:
    for i in range(len(copies)):
        if i + _AHEAD < len(copies):
            _prefetch(column, copies[i + _AHEAD, 0] * size)
        to, start = copies[i, 0] * size, copies[i, 1] * size
        if start < len(source):
            _copy(column, to, source, start, size)
        else:
            _copy(column, to, more, start - len(source), size)


@kernel
def _gather(column: np.ndarray, size: int, rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(-_AHEAD, len(rows)):
        if i + _AHEAD < len(rows):
            _prefetch(column, rows[i + _AHEAD] * size)
            _prefetch(column, rows[i + _AHEAD] * size + min(size - 1, 64))
        if i >= 0 and rows[i] >= 0:
            _copy(out, i * size, column, rows[i] * size, size)
        elif i >= 0:
            out[i * size : (i + 1) * size] = 0


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


@intrinsic  # type: ignore[untyped-decorator]
def _copy(_: Any, to: Any, to_start: Any, source: Any, start: Any, size: Any) -> Any:
    """memcpy between byte arrays. numba's slice assignment goes a byte at a time."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        ends = [_address(context, builder, signature.args[i], *args[i : i + 2]) for i in (0, 2)]
        cgutils.raw_memcpy(builder, *ends, args[4], 1)

    return types.void(to, types.intp, source, types.intp, types.intp), build


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Starts loading a cache line. Any offset is harmless."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, int32 = _address(context, builder, signature.args[0], *args), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, int32(0), int32(3), int32(1)])

    return types.void(array, types.intp), build
