"""Host memory for one store, private or shared, and the lock that guards it.

Arrays are reserved at their worst-case size and get pages only as they are used, so nothing ever
has to grow or move.
"""

import fcntl
import math
import mmap
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import psutil

from pipeline.data import memfd
from pipeline.data.locks import holding

_NO_RESERVE = 0x4000 if psutil.LINUX else 0  # Python names it from 3.13
_HUGE = 2**22


class Memory:
    shared = False

    def __init__(self) -> None:
        self._threads = threading.RLock()
        self._offset = 0
        #: This process's, without a system call at every use.
        self.pid = os.getpid()
        #: Which fork of which fork this process is, and how many it has made.
        self.lineage: tuple[int, ...] = ()
        self.forks = 0
        _all.add(self)

    def array(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Zeros."""
        size = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
        try:
            pages = self._map(size)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"Cannot reserve {size:,} bytes for the buffer: {error}.") from None
        if size >= _HUGE:
            with suppress(AttributeError, OSError):  # random reads are much faster where it works
                pages.madvise(mmap.MADV_HUGEPAGE)
        return np.ndarray(shape, dtype, pages)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If the block fails, the next array is placed as if it had not run."""
        offset = self._offset
        try:
            yield
        except BaseException:
            self._offset = offset
            raise

    def alone[T](self, call: Callable[..., T], *args: Any) -> T:
        """Calls under the lock, which Ctrl-C cannot leave held."""
        if self._threads._is_owned():  # type: ignore[attr-defined]
            raise RuntimeError(
                "The buffer is in the middle of another call, which a signal handler may have "
                "interrupted. Have the handler set a flag, and use the buffer from your loop."
            )
        return holding(self._threads, call, *args)

    def _after_fork(self) -> None:
        """Another thread may have held the lock."""
        self._threads, self.pid = threading.RLock(), os.getpid()
        self.lineage += (self.forks,)

    def _map(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)


class SharedMemory(Memory):
    """One anonymous file. Processes that ask for the same arrays in the same order share them.

    The lock is the kernel's, so it is released when its holder dies. Pickling sends a handle, which
    can be opened for as long as the sender keeps the original.
    """

    shared = True

    def __init__(self, name: str | None = None, path: str | None = None) -> None:
        if not psutil.LINUX:
            raise NotImplementedError("shared=True needs Linux.")
        self._name = name or f"pipeline-replay-{secrets.token_hex(8)}"
        if path is None:
            self._fd = memfd.create(self._name)
        elif os.path.exists(path) and memfd.is_named(path, self._name):
            self._fd = os.open(path, os.O_RDWR)
        else:
            raise FileNotFoundError(
                "The process that pickled this shared buffer no longer has it. A pickle holds "
                "only a handle: to keep the rows, use buffer.save."
            )
        weakref.finalize(self, os.close, self._fd).atexit = False
        self._open_lock()
        super().__init__()

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMemory, (self._name, f"/proc/{os.getpid()}/fd/{self._fd}")

    def alone[T](self, call: Callable[..., T], *args: Any) -> T:
        result: T = super().alone(self._among_processes, call, *args)
        return result

    def _among_processes[T](self, call: Callable[..., T], *args: Any) -> T:
        try:
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX)
            return call(*args)
        finally:
            fcntl.flock(self._lock_fd, fcntl.LOCK_UN)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._close_lock()
        self._open_lock()

    def _open_lock(self) -> None:
        """Our own descriptor: a copy in a forked child would keep a dead parent's lock held."""
        self._lock_fd = os.open(f"/proc/self/fd/{self._fd}", os.O_RDONLY)
        self._close_lock = weakref.finalize(self, os.close, self._lock_fd)
        self._close_lock.atexit = False

    def _map(self, size: int) -> mmap.mmap:
        start, end = self._offset, self._offset + size + -size % mmap.ALLOCATIONGRANULARITY
        if os.fstat(self._fd).st_size < end:
            os.ftruncate(self._fd, end)
        pages = mmap.mmap(self._fd, size, offset=start)
        self._offset = end
        return pages


_all: "weakref.WeakSet[Memory]" = weakref.WeakSet()


def _before_fork() -> None:
    for memory in list(_all):
        memory.forks += 1


def _after_fork() -> None:
    for memory in _all:
        memory._after_fork()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def check_room(needed: int, free: int | None = None, where: str = "memory") -> None:
    free = psutil.virtual_memory().available if free is None else free
    if needed > free:
        raise MemoryError(
            f"At full capacity the buffer needs {needed / 1e9:,.1f} GB of {where}, but "
            f"{free / 1e9:,.1f} GB is free. Lower the capacity, or use frame_stack for images."
        )
