"""Fresh memory for the arrays that torch will compute on.

Two things are asked of it. Matrix products round differently at different alignments, so for a seed
to give the same bits, arrays start on a cache line. And the allocator returns large blocks to the
system, which makes filling the next one up to ten times as slow, so those are kept for reuse.
"""

import math
import weakref
from collections.abc import Iterator

import numpy as np

LINE = 64
_SMALLEST_KEPT, _MOST_KEPT, _MOST_BLOCKS = 2**18, 2**28, 32
#: The latest large blocks, each with the array that all its views keep alive. A finalizer could
#: hand them back sooner, but it would swallow a Ctrl-C that came while it ran.
_lent: dict[object, tuple[memoryview, weakref.ref[np.ndarray]]] = {}


def block(size: int) -> np.ndarray:
    """Bytes with room for `size` after their first cache line boundary."""
    if not _SMALLEST_KEPT <= size <= _MOST_KEPT // 2:
        return np.empty(size + LINE, np.uint8)
    step = 1 << (size.bit_length() - 4)  # so that similar sizes share blocks
    memory = _spare(size + -size % step + LINE)
    array = np.frombuffer(memory, np.uint8)
    _lent[object()] = memory, weakref.ref(array)
    return array


def _spare(size: int) -> memoryview:
    """A block that nothing views. `pop` is atomic, so no two threads get the same one."""
    kept = size
    for count, (key, (memory, array)) in enumerate(reversed(_lent.copy().items()), 1):
        if len(memory) == size and array() is None and _lent.pop(key, None):
            return memory
        kept += len(memory)
        if kept > _MOST_KEPT or count >= _MOST_BLOCKS:
            _lent.pop(key, None)
    return np.empty(size, np.uint8).data


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array."""
    memory = block(math.prod(shape) * dtype.itemsize)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % LINE)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def aligned_supply(shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
    """Endless empty arrays. Small ones are cut from one block, which is quicker."""
    size = math.prod(shape) * dtype.itemsize
    stride = size + -size % LINE or LINE
    count, strides = max(1, 2**15 // stride), np.empty(shape, dtype).strides
    while True:
        yield from np.ndarray(
            (count, *shape), dtype, aligned((count, stride), np.dtype("u1")), 0, (stride, *strides)
        )
