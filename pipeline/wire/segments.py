"""Large columns in shared memory, between processes on one Linux host.

A segment is an anonymous file (memfd), so it is not limited by /dev/shm. Readers open it through
/proc, and only if its name and seals show it to be a segment of their run.

A worker writes to a segment again only when its permit has come back and its first word is zero.
That word counts the learner's live views, so a chunk that is kept is never overwritten.
"""

import functools
import os
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import torch

from pipeline.data import memfd, transfer
from pipeline.data.schema import Columns
from pipeline.wire.layout import size_of, views
from pipeline.wire.messages import Handle, Layout, Ticket

#: Smaller columns are quicker to send than to share.
MIN_BYTES = 2**18
_HEADER = 64
#: Beyond `prefetch`: one being written, one being read, the one read before, and one uploading.
_SPARE = 4


@functools.cache
def host() -> str:
    """Equal in processes that can open each other's segments; "" where there are none."""
    if not psutil.LINUX:
        return ""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"


def host_on(endpoint: str) -> str:
    """The `host` of a peer that connects there. Over tcp, a cloned machine could pass for ours."""
    return host() if endpoint.startswith("ipc://") else ""


@dataclass
class _Segment:
    handle: Handle
    memory: np.ndarray
    #: The ticket whose chunk it holds.
    index: int


class Writer:
    """A worker's segments in one run."""

    def __init__(self, prefetch: int) -> None:
        self._most = prefetch + _SPARE
        self._segments: list[_Segment] = []

    def take(self, layout: Layout, ticket: Ticket) -> tuple[Handle, Columns]:
        """Empty columns to fill for this ticket."""
        returned = [s for s in self._segments if s.index < ticket.floor or s.index == ticket.index]
        free = [s for s in returned if s.handle.layout == layout and not _views(s.memory)[0]]
        if free:
            segment = max(free, key=lambda s: s.index)  # the most likely to be in cache
            segment.index = ticket.index
        else:
            if returned and len(self._segments) >= self._most:
                self._drop(min(returned, key=lambda s: s.index))
            segment = self._create(layout, ticket)
        return segment.handle, views(layout, segment.memory[_HEADER:])

    def body_of(self, handle: Handle) -> np.ndarray:
        """The segment's columns, as a message would hold them."""
        return next(s.memory for s in self._segments if s.handle is handle)[_HEADER:]

    def close(self) -> None:
        while self._segments:
            self._drop(self._segments[0])

    def _create(self, layout: Layout, ticket: Ticket) -> _Segment:
        serial, size = next(_serials), _HEADER + size_of(layout)
        fd = memfd.create(_name(ticket.run, serial))
        try:
            os.posix_fallocate(fd, 0, size)
            memfd.forbid_shrinking(fd)
            memory = _map(fd, size)
        except BaseException:
            os.close(fd)
            raise
        handle = Handle(host(), os.getpid(), fd, serial, layout)
        self._segments.append(_Segment(handle, memory, ticket.index))
        return self._segments[-1]

    def _drop(self, segment: _Segment) -> None:
        self._segments = [s for s in self._segments if s is not segment]
        os.close(segment.handle.fd)


class Reader:
    """Opens workers' segments, and keeps the latest few of each worker mapped."""

    def __init__(self, prefetch: int) -> None:
        self._most = prefetch + _SPARE
        self._mapped: dict[int, OrderedDict[tuple[int, int, int], np.ndarray]] = {}
        #: A finalizer could release segments sooner, but it would swallow a Ctrl-C.
        self._viewed: dict[int, tuple[np.ndarray, object]] = {}
        self._dropped: list[object] = []
        self._uploading: list[tuple[np.ndarray, list[torch.cuda.Event]]] = []
        _readers.add(self)

    def open(self, handle: Handle, run: int, worker: int, keep: bool) -> Columns | None:
        """The handle's columns, or None if it names no live segment of this run.

        They stay as they are until the permit returns or, with `keep`, for as long as they exist.
        Raises `PermissionError` if the worker is alive, but closed to this process.
        """
        if handle.host != host():
            return None
        size, key = _HEADER + size_of(handle.layout), (run, handle.pid, handle.serial)
        mapped = self._mapped.setdefault(worker, OrderedDict())
        path, name = f"/proc/{handle.pid}/fd/{handle.fd}", _name(run, handle.serial)
        try:
            # Also for a mapped segment, so that a dead worker's chunks stop without a gap.
            _check_name(path, name)
            if key not in mapped:
                mapped[key] = _map_foreign(path, name, size)
            elif len(mapped[key]) != size:
                return None
            elif keep:
                transfer.pin(mapped[key])  # it has come round again, so it probably will go on to
        except OSError as error:
            if isinstance(error, PermissionError) and _is_running(handle.pid):
                raise PermissionError(
                    f"Linux denies access to the shared memory of worker {worker}, as it does "
                    "between containers, or if their privileges differ."
                ) from None
            return None
        mapped.move_to_end(key)
        if len(mapped) > self._most:
            transfer.unpin(next(iter(mapped.values())))
            mapped.popitem(last=False)
        # Through a memoryview, so that every column keeps this array alive and not its base.
        memory = np.frombuffer(memoryview(mapped[key][_HEADER:]), np.uint8)
        if keep:
            watch = weakref.ref(memory, self._dropped.append)
            _views(mapped[key])[0] += 1
            self._viewed[id(watch)] = mapped[key], watch
        return views(handle.layout, memory)

    def release(self) -> None:
        """Lets workers reuse the segments that are no longer viewed.

        One that a GPU may be reading is left for the next call, by when there is rarely a wait.
        """
        while self._uploading:
            memory, reads = self._uploading.pop()
            for event in reads:
                event.synchronize()
            _views(memory)[0] -= 1
        while self._dropped:
            if not (viewed := self._viewed.pop(id(self._dropped.pop()), None)):
                continue
            if reads := transfer.reads_of(viewed[0]):
                self._uploading.append((viewed[0], reads))
            else:
                _views(viewed[0])[0] -= 1

    def close(self) -> None:
        for mapped in self._mapped.values():
            for memory in mapped.values():
                transfer.unpin(memory)
        self._mapped.clear()
        self._uploading.clear()
        self._viewed.clear()


_readers: "weakref.WeakSet[Reader]" = weakref.WeakSet()


def _before_fork() -> None:
    """A child may read the chunks held now for any time, so their segments are never released."""
    for reader in _readers:
        reader._viewed.clear()
        reader._uploading.clear()  # a child could not free CUDA's events


os.register_at_fork(before=_before_fork)

_serials = count()


def _name(run: int, serial: int) -> str:
    return f"pipeline-{run}-{serial}"


def _views(memory: np.ndarray) -> np.ndarray:
    return memory[:8].view(np.int64)


def _is_running(pid: int) -> bool:
    """An exiting process is closed to its own user too, once it has let go of its memory."""
    try:
        return bool(psutil.Process(pid).memory_info().vms)
    except psutil.Error:
        return False


def _check_name(path: str, name: str) -> None:
    if not memfd.is_named(path, name):
        raise FileNotFoundError(path)


def _map_foreign(path: str, name: str, size: int) -> np.ndarray:
    fd = os.open(path, os.O_PATH)  # pins the file without opening it, while it is checked
    try:
        pinned = f"/proc/self/fd/{fd}"
        _check_name(pinned, name)
        if memfd.can_shrink(pinned) or os.fstat(fd).st_size < size:
            raise FileNotFoundError(path)
        return _map(fd, size)
    finally:
        os.close(fd)


def _map(fd: int, size: int) -> np.ndarray:
    """Unlike `mmap`, this holds no descriptor, so users can keep any number of chunks."""
    path = f"/proc/self/fd/{fd}"
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu").numpy()
