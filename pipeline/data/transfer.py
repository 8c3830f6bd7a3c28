"""Copies between the host and a device. On CUDA, none waits for the work that is queued there."""

import ctypes
import math
import mmap
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from pipeline.data.blocks import LINE, aligned, block
from pipeline.data.schema import Columns, Leaf
from pipeline.data.tensors import CPU, TORCH_DTYPES
from pipeline.data.tree import Path

#: CUDA queues a copy of up to this size. For a larger one, it waits until the stream is idle.
_QUEUED_BYTES = 2**16
#: torch never gives pinned memory back, so it is not used for what is probably a one-off.
_LARGEST_STAGED = 2**27
_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable
#: By GPU, a stream that has nothing but large uploads.
_lanes: dict[torch.device, torch.cuda.Stream] = {}
#: By address. They are held, because CUDA would go on reading the old pages of a reused address.
_pinned: dict[int, np.ndarray] = {}
# A forked child cannot use CUDA, but it may still run a pipeline of its own.
os.register_at_fork(after_in_child=_lanes.clear)
os.register_at_fork(after_in_child=_pinned.clear)


def upload(pieces: Sequence[np.ndarray], device: torch.device) -> torch.Tensor:
    """The pieces' rows, one after another. On the host, a single piece is not copied.

    They may be changed once this returns, unless they are pinned: see `reads_of`.
    """
    if device.type != "cuda":
        if len(pieces) > 1:
            shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
            pieces = [np.concatenate(pieces, out=aligned(shape, pieces[0].dtype))]
        return torch.from_numpy(pieces[0]).to(device)
    if sum([piece.nbytes for piece in pieces]) > _QUEUED_BYTES:
        return _through_lane(list(map(torch.from_numpy, pieces)), device)
    # Even one piece is copied: if it were pinned, the GPU would read it only after its queue.
    return torch.from_numpy(np.concatenate(pieces)).to(device, non_blocking=True)


def upload_made(
    leaf: Leaf, make: Callable[[np.ndarray], int], device: torch.device
) -> torch.Tensor:
    """`make` fills a `block`, and returns the offset at which the array starts.

    For a GPU, the block is one that it reads in place.
    """
    size = math.prod(leaf.shape) * leaf.dtype.itemsize
    if device.type == "cuda" and _QUEUED_BYTES < size < _LARGEST_STAGED:
        staged = torch.empty(size + LINE, dtype=torch.uint8, device="cpu", pin_memory=True)
        start = make(staged.numpy())
        there = _through_lane([staged[start : start + size]], device)
        return there.view(TORCH_DTYPES[leaf.dtype]).view(leaf.shape)
    start = make(memory := block(size))
    return upload([np.ndarray(leaf.shape, leaf.dtype, memory, start)], device)


def _through_lane(pieces: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    first, lengths = pieces[0], [piece.shape[0] for piece in pieces]
    stream = torch.cuda.current_stream(device.index)
    if stream.device not in _lanes:
        _lanes[stream.device] = torch.cuda.Stream(stream.device)
    with torch.cuda.stream(lane := _lanes[stream.device]):
        rows = first.new_empty((sum(lengths), *first.shape[1:]), device=stream.device)
        for place, piece in zip(rows.split_with_sizes(lengths), pieces, strict=True):
            place.copy_(piece, non_blocking=True)
    stream.wait_stream(lane)
    rows.record_stream(stream)
    return rows


def upload_columns(columns: Columns, device: torch.device) -> dict[Path, torch.Tensor]:
    """In one copy for each dtype. Editing one does not make autograd distrust the others.

    On the host, nothing is copied.
    """
    if device == CPU:
        return {path: torch.from_numpy(array) for path, array in columns.items()}
    groups: dict[np.dtype, list[Path]] = {}
    for path, array in columns.items():
        groups.setdefault(array.dtype, []).append(path)
    tensors = {}
    for paths in groups.values():
        pieces = [columns[path].ravel() for path in paths]
        joined = upload(pieces, device)
        cut = joined.unsafe_split_with_sizes(list(map(len, pieces))) if paths[1:] else [joined]
        for path, tensor in zip(paths, cut, strict=True):
            array = columns[path]
            tensors[path] = tensor if array.ndim == 1 else tensor.view(array.shape)
    return tensors


def download(*values: Any) -> Callable[[], list[Any]]:
    """Starts copying them to the host. The result waits for those copies alone."""
    copies: list[Any] = []
    events = {}
    for value in values:
        if not isinstance(value, torch.Tensor):
            copies.append(np.array(value))
            continue
        copies.append(value.detach().to("cpu", non_blocking=value.is_cuda, copy=True))
        if value.is_cuda:
            events[value.device] = torch.cuda.Event()
    for device, event in events.items():
        event.record(torch.cuda.current_stream(device))

    def result() -> list[Any]:
        for event in events.values():
            event.synchronize()
        return copies

    return result


def pin(memory: np.ndarray) -> None:
    """Lets GPUs read it in place until `unpin`, if this process makes large uploads at all."""
    if not _lanes or (address := memory.ctypes.data) in _pinned:
        return
    _pinned[address] = memory
    with torch.cuda.device(device := next(iter(_lanes))):
        if int(torch.cuda.cudart().cudaHostRegister(address, memory.nbytes, _FOR_ALL_GPUS)):
            _forget_error(device)  # uploads from it are only slower
    # A driver may keep pinned pages from forked children, which could then not read their chunks.
    size = ctypes.c_size_t(memory.nbytes)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), size, mmap.MADV_DOFORK)
    _pinned[address] = memory  # again, in case a signal handler has unpinned it meanwhile


def reads_of(memory: np.ndarray) -> list[torch.cuda.Event]:
    """Once these have passed, no upload that has been started reads it."""
    if not _pinned or memory.ctypes.data not in _pinned:
        return []
    return [lane.record_event() for lane in list(_lanes.values()) if not lane.query()]


def unpin(memory: np.ndarray) -> None:
    if _pinned and (address := memory.ctypes.data) in _pinned:
        # If CUDA has failed, it reads nothing any more, and the user has had the error.
        with suppress(RuntimeError), torch.cuda.device(device := next(iter(_lanes))):
            for event in reads_of(memory):
                event.synchronize()
            if int(torch.cuda.cudart().cudaHostUnregister(address)):
                _forget_error(device)
        _pinned.pop(address, None)


def _forget_error(device: torch.device) -> None:
    """CUDA keeps a failed call's error for the next kernel to raise, which would be the user's."""
    with suppress(RuntimeError):
        torch.ones(1, device=device)
