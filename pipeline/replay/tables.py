"""Bulk columns in host memory. All a table does is write these rows and gather those."""

import math
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch

from pipeline.data.blocks import BYTE, LINE, block
from pipeline.data.intrinsics import copy_bytes, fence, prefetch, stream_line
from pipeline.data.kernel import kernel
from pipeline.data.schema import Columns, Leaf, Schema
from pipeline.data.tensors import CPU
from pipeline.data.transfer import upload_made
from pipeline.data.tree import Path
from pipeline.replay.memory import Memory

Tensors = dict[Path, torch.Tensor]
#: Some of a table's columns, each with the path that it is to have in a batch.
Names = list[tuple[Path, Path]]
#: Rows, the leading shape to give them, and their columns. Row -1 is zeros.
Read = tuple[np.ndarray, tuple[int, ...], Names]

#: Pieces of this size skip the cache on their way into a table, or into a batch that is too large
#: to stay there.
_STREAM_BYTES, _LARGE_BATCH_BYTES = 2**10, 2**23
#: A gather asks for the start of a row this many rows or bytes before it copies that. Further into
#: a row, the processor looks ahead by itself.
_AHEAD_ROWS, _AHEAD_BYTES, _START_BYTES = 24, 1536, 256
_NOTHING = np.empty(0, BYTE)


class Table(Protocol):
    """Columns that each have up to some `most` rows."""

    def write(self, copies: np.ndarray, source: Columns, more: Columns | None = None) -> None:
        """Makes the (to, from) `copies`, from the rows of `source` followed by those of `more`."""

    def gather(self, reads: list[Read], target: torch.device) -> Tensors:
        """Fresh tensors. The reads come together, so that a device gets their rows in one copy."""

    def nbytes(self, rows: int) -> int:
        """The storage held, once this many rows have been used."""


def row_bytes(schema: Schema) -> dict[Path, int]:
    return {path: math.prod(shape) * dtype.itemsize for path, (dtype, shape) in schema.items()}


class _Column(NamedTuple):
    data: np.ndarray
    #: Of one row.
    size: int
    dtype: np.dtype
    shape: tuple[int, ...]


class HostTable:
    def __init__(self, schema: Schema, most: dict[Path, int], memory: Memory) -> None:
        self._columns = {
            path: _Column(memory.array((most[path] * size,), BYTE), size, *schema[path])
            for path, size in row_bytes(schema).items()
        }

    def write(self, copies: np.ndarray, source: Columns, more: Columns | None = None) -> None:
        for path, (column, size, _, _) in self._columns.items():
            if path in source:
                rest = np.frombuffer(more[path], BYTE) if more else _NOTHING
                _scatter(column, size, copies, np.frombuffer(source[path], BYTE), rest)

    def gather(self, reads: list[Read], target: torch.device) -> Tensors:
        tensors, here = {}, target == CPU
        for rows, shape, names in reads:
            for path, name in names:
                column, size, dtype, trailing = self._columns[path]
                if here:
                    start = _gather(column, size, rows, out := block(len(rows) * size))
                    array = np.ndarray(shape + trailing, dtype, out, start)
                    tensors[name] = torch.from_numpy(array)
                else:
                    make = partial(_gather, column, size, rows)
                    tensors[name] = upload_made(Leaf(dtype, shape + trailing), make, target)
        return tensors

    def nbytes(self, rows: int) -> int:
        return sum(min(rows * column.size, len(column.data)) for column in self._columns.values())


@kernel
def _scatter(
    column: np.ndarray, size: int, copies: np.ndarray, source: np.ndarray, more: np.ndarray
) -> None:
    """Rows that are neighbours on both sides go in one piece."""
    i = 0
    while i < len(copies):
        to, start, n = copies[i, 0], copies[i, 1], 1
        while (
            i + n < len(copies)
            and (copies[i + n, 0] == to + n) & (copies[i + n, 1] == start + n)
            and (start + n) * size != len(source)
        ):
            n += 1
        if start * size < len(source):
            _store(column, to * size, source, start * size, n * size, 0)
        else:
            _store(column, to * size, more, start * size - len(source), n * size, 0)
        i += n
    fence()


@kernel
def _store(out: np.ndarray, to: int, source: np.ndarray, start: int, size: int, later: int) -> None:
    """For what will not be read soon: large pieces are up to three times as fast past the cache.

    Meanwhile it asks for the piece that starts `later` bytes on.
    """
    done = 0
    if size >= _STREAM_BYTES:
        done = -(np.int64(out.ctypes.data) + to) % LINE  # type: ignore[assignment]
        copy_bytes(out, to, source, start, done)
        while done + LINE <= size:
            prefetch(source, start + later + done)
            stream_line(out, to + done, source, start + done)
            done += LINE
    copy_bytes(out, to + done, source, start + done, size - done)


@kernel
def _gather(column: np.ndarray, size: int, rows: np.ndarray, out: np.ndarray) -> int:
    """Returns where in `out` the rows start: at its first cache line boundary."""
    start = int(-np.int64(out.ctypes.data) % LINE)
    span = min(size, _START_BYTES)
    ahead = min(_AHEAD_ROWS, _AHEAD_BYTES // max(1, span))
    large = len(out) > _LARGE_BATCH_BYTES
    for i in range(-ahead, len(rows)):
        if i + ahead < len(rows):
            for offset in range(0, span - 1, LINE):
                prefetch(column, rows[i + ahead] * size + offset)
            prefetch(column, rows[i + ahead] * size + span - 1)
        if i >= 0 and rows[i] >= 0 and large:
            later = rows[min(i + ahead // 2, len(rows) - 1)] - rows[i]
            _store(out, start + i * size, column, rows[i] * size, size, later * size)
        elif i >= 0 and rows[i] >= 0:
            copy_bytes(out, start + i * size, column, rows[i] * size, size)
        elif i >= 0:
            for k in range(start + i * size, start + (i + 1) * size):
                out[np.uint64(k)] = 0
    if large:
        fence()
    return start
