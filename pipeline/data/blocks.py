"""Fresh memory for the arrays that torch will compute on.

Two things are asked of it. Matrix products round differently at different alignments, so for a seed
to give the same bits, arrays start on a cache line. And the allocator returns large blocks to the
system, which makes filling the next one up to ten times as slow, so those are kept for reuse.
"""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

LINE = 64
_SMALLEST_KEPT, _MOST_KEPT = 2**18, 2**28
#: Blocks that nothing views any more, oldest first. Any thread may add one at any time.
_spares: deque[memoryview] = deque(maxlen=64)


def block(size: int) -> np.ndarray:
    """Bytes with room for `size` after their first cache line boundary."""
    if not _SMALLEST_KEPT <= size <= _MOST_KEPT // 2:
        return np.empty(size + LINE, np.uint8)
    step = 1 << (size.bit_length() - 4)  # so that similar sizes share blocks
    spare = _take(size + -size % step + LINE)
    lent = np.frombuffer(spare, np.uint8)  # every view keeps this array alive, and not its base
    weakref.finalize(lent, _keep, spare).atexit = False
    return lent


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


def _take(size: int) -> memoryview:
    for _ in range(len(_spares)):
        with suppress(IndexError):
            if len(spare := _spares.pop()) == size:
                return spare
            _spares.appendleft(spare)
    return np.empty(size, np.uint8).data


def _keep(spare: memoryview) -> None:
    _spares.append(spare)
    with suppress(IndexError):
        while sum(map(len, _spares.copy())) > _MOST_KEPT:
            _spares.popleft()
