"""Bulk columns on a GPU, and transfers that never wait for the work queued there."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from pipeline.data.chunk import Batch, Device
from pipeline.data.schema import Columns, Schema
from pipeline.data.tensors import TORCH_DTYPES, usable_device
from pipeline.data.tree import Path, unflatten
from pipeline.replay.tables import Read, Tensors, row_bytes

_STAGING_SLOTS = 64
_STAGING_BYTES = 2**28
_ALIGNMENT = 256


class Uploader:
    """Sends arrays without waiting, through pinned memory that it reuses.

    A staging slot is written again only after the event behind its last copy has passed.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._slots: deque[tuple[np.ndarray, torch.cuda.Event | None]] = deque()
        self._held = 0

    def upload(self, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
        """Tensors that share no storage, so that autograd does not tie their edits together."""
        starts = [0, *accumulate(x.nbytes + -x.nbytes % _ALIGNMENT for x in arrays)]
        if starts[-1] > _STAGING_BYTES // 2:  # its slot would leave no room for others
            return [torch.tensor(array, device=self.device) for array in arrays]
        staging, cuda, tensors = self._slot(starts[-1]), self.device.type == "cuda", []
        for array, start in zip(arrays, starts, strict=False):
            piece = np.ndarray(array.shape, array.dtype, staging, start)
            piece[...] = array
            tensors.append(torch.from_numpy(piece).to(self.device, non_blocking=cuda, copy=True))
        event = torch.cuda.current_stream(self.device).record_event() if cuda else None
        self._slots.append((staging, event))
        return tensors

    def upload_indices(self, arrays: list[np.ndarray]) -> Sequence[torch.Tensor]:
        """Flat arrays of one dtype, in a single copy."""
        (joined,) = self.upload([np.concatenate(arrays)])
        return joined.split_with_sizes(list(map(len, arrays)))

    def _slot(self, size: int) -> np.ndarray:
        if self._slots:
            staging, event = self._slots[0]
            if event and (len(self._slots) >= _STAGING_SLOTS or self._held >= _STAGING_BYTES):
                event.synchronize()
            if event is None or event.query():
                self._slots.popleft()
                if staging.nbytes >= size:
                    return staging
                self._held -= staging.nbytes
        size = 1 << max(size - 1, 1).bit_length()
        self._held += size
        pinned = self.device.type == "cuda"
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned).numpy()


class Courier:
    """Turns what a store has read into a batch on any device."""

    def __init__(self, home: torch.device) -> None:
        self._home, self._on_host = home, home.type == "cpu"
        self._uploaders: dict[torch.device, Uploader] = {}

    def deliver(self, gathered: Tensors, computed: Columns, device: Device | None) -> Batch:
        target = self._home if device is None else torch.device(device)
        to_host = self._on_host if device is None else target.type == "cpu"
        if self._on_host and not to_host:
            gathered, computed = {}, {path: x.numpy() for path, x in gathered.items()} | computed
        elif device is not None:
            gathered = {path: x.to(target) for path, x in gathered.items()}
        if to_host:
            for path, array in computed.items():
                gathered[path] = torch.from_numpy(array)
        else:
            if target not in self._uploaders:
                self._uploaders[target] = Uploader(usable_device(target))
            uploaded = self._uploaders[target].upload(list(computed.values()))
            gathered |= zip(computed, uploaded, strict=True)
        batch: Batch = unflatten(gathered)
        return batch


def free_memory(device: torch.device) -> int:
    """Of a GPU, counting what torch has cached."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def download(tensor: Any) -> Callable[[], Any]:
    """Starts copying a CUDA tensor to the host. The result waits for that copy alone."""
    if not getattr(tensor, "is_cuda", False):
        kept = tensor.detach().clone() if isinstance(tensor, torch.Tensor) else np.array(tensor)
        return lambda: kept
    copy = tensor.detach().to("cpu", non_blocking=True)
    event = torch.cuda.current_stream(tensor.device).record_event()

    def result() -> Any:
        event.synchronize()
        return copy

    return result


class DeviceTable:
    """Rows of bytes, so that every dtype works. Rows past `capacity` go to a spill that grows.

    They are first sent to a spare row at the end of the main table, and then set right. The spill's
    row 0 stays zero, for gathers of row -1.
    """

    def __init__(self, schema: Schema, capacity: int, uploader: Uploader) -> None:
        self._schema, self._sizes = schema, row_bytes(schema)
        self._capacity, self._uploader = capacity, uploader
        self._spilled = 1
        self._main = {path: self._allocate(capacity + 1, path) for path in schema}
        self._spill = {path: self._allocate(1, path).zero_() for path in schema}

    def write(self, copies: np.ndarray, source: Columns, more: Columns | None = None) -> None:
        if not len(copies):
            return
        indices = [copies[:, 1], *self._locate(copies[:, 0])]
        self._grow(int(indices[-1].max(initial=0)) + 1)
        chosen, in_main, outside, in_spill = self._uploader.upload_indices(indices)
        paths = [path for path in source if self._sizes.get(path)]
        sources = [np.frombuffer(c[path], np.uint8) for path in paths for c in (source, more) if c]
        there = self._uploader.upload(sources)
        for i, path in enumerate(paths):
            main = self._main[path]
            rows = torch.cat(there[2 * i : 2 * i + 2]) if more else there[i]
            rows = rows.view(main.dtype).view(-1, main.shape[1]).index_select(0, chosen)
            main.index_copy_(0, in_main, rows)
            if outside.numel():
                self._spill[path].index_copy_(0, in_spill, rows.index_select(0, outside))

    def gather(self, reads: list[Read]) -> Tensors:
        indices = [each for rows, _, _ in reads for each in self._locate(rows)]
        there, tensors = self._uploader.upload_indices(indices), {}
        for i, (_, shape, names) in enumerate(reads):
            in_main, outside, in_spill = there[3 * i : 3 * i + 3]
            for path, name in names:
                out = self._main[path].index_select(0, in_main)
                if outside.numel():
                    out.index_copy_(0, outside, self._spill[path].index_select(0, in_spill))
                dtype, trailing = self._schema[path]
                tensors[name] = out.view(-1).view(TORCH_DTYPES[dtype]).view(shape + trailing)
        return tensors

    def nbytes(self, rows: int) -> int:
        return (self._capacity + 1 + self._spilled) * sum(self._sizes.values())

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """Their rows in the main table, the places of those outside it, and their spill rows."""
        in_main = np.minimum(rows.view(np.uint64), self._capacity).view(np.int64)  # -1 is large
        (outside,) = (in_main == self._capacity).nonzero()
        return in_main, outside, np.maximum(rows[outside] - (self._capacity - 1), 0)

    @torch.inference_mode(False)  # or only callers in that mode could write to it
    def _allocate(self, rows: int, path: Path) -> torch.Tensor:
        """In the widest words that divide a row, which a GPU moves fastest."""
        size = self._sizes[path]
        word = next(
            t for t in (torch.int64, torch.int32, torch.int16, torch.uint8) if not size % t.itemsize
        )
        return torch.empty((rows, size // word.itemsize), dtype=word, device=self._uploader.device)

    def _grow(self, rows: int) -> None:
        if rows > self._spilled:
            rows += rows // 4
            grown = {path: self._allocate(rows, path) for path in self._spill}
            for path, old in self._spill.items():
                grown[path][: len(old)] = old
            self._spill, self._spilled = grown, rows
