"""Fresh memory for the arrays that torch will compute on.

Two things are asked of it. Matrix products round differently at different alignments, so for a seed
to give the same bits, arrays start on a cache line. And the allocator returns very large blocks to
the system, which makes filling the next one up to ten times as slow, so those are kept for reuse.
"""

import math
import sys
import weakref
from collections.abc import Iterator
from ctypes import addressof, c_char

import numpy as np

LINE = 64
BYTE = np.dtype(np.uint8)
SMALLEST_KEPT, _LARGEST_KEPT = 2**22, 2**27
_MOST_BYTES, _MOST_BLOCKS = 2**28, 32
#: The latest large blocks, each with the array that all its views keep alive. A finalizer could
#: hand them back sooner, but it would swallow a Ctrl-C that came while it ran.
_lent: dict[object, tuple[memoryview, weakref.ref[np.ndarray]]] = {}


def block(size: int) -> np.ndarray:
    """Bytes with room for `size` after their first cache line boundary."""
    kept = SMALLEST_KEPT <= size < _LARGEST_KEPT
    return _lend(size) if kept else np.empty(size + LINE, np.uint8)


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array."""
    size = math.prod(shape) * dtype.itemsize
    kept = SMALLEST_KEPT <= size < _LARGEST_KEPT
    return np.ndarray(shape, dtype, _lend(size) if kept else _allocate(size))


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """For what torch will not compute on: only a large one is worth `aligned`'s time."""
    large = math.prod(shape) * dtype.itemsize >= SMALLEST_KEPT
    return aligned(shape, dtype) if large else np.empty(shape, dtype)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def aligned_supply(shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
    """Endless empty arrays.

    Small ones are cut from one block. A large one comes again, still in cache, if nothing views it.
    """
    size = math.prod(shape) * dtype.itemsize
    stride = size + -size % LINE or LINE
    count, strides = 2**15 // stride, np.empty(shape, dtype).strides
    while count < 2:
        array = aligned(shape, dtype)
        unviewed = sys.getrefcount(array.base)  # every view of a view refers to this one base
        while sys.getrefcount(array.base) == unviewed:
            yield array.view()
    while True:
        memory = _allocate(count * stride)
        yield from np.ndarray((count, *shape), dtype, memory, 0, (stride, *strides))


def _allocate(size: int) -> np.ndarray:
    memory = np.empty(size + LINE, np.uint8)
    start = -addressof(c_char.from_buffer(memory)) % LINE  # a third of `ctypes.data`'s time
    return memory[start : start + size]


def _lend(size: int) -> np.ndarray:
    size += -size % 2 ** (int(size).bit_length() - 4)  # so that similar sizes share blocks
    memory = _spare(size)
    array = np.frombuffer(memory, np.uint8)  # over a memoryview, so it is its views' base
    _lent[object()] = memory, weakref.ref(array)
    return array


def _spare(size: int) -> memoryview:
    """A block that nothing views. `pop` is atomic, so no two threads get the same one."""
    kept = size
    for count, (key, (memory, array)) in enumerate(reversed(_lent.copy().items()), 1):
        if len(memory) == size and array() is None and _lent.pop(key, None) is not None:
            return memory
        kept += len(memory)
        if kept > _MOST_BYTES or count >= _MOST_BLOCKS:
            _lent.pop(key, None)
    return _allocate(size).data
