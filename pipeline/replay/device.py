"""Bulk columns on a GPU."""

import numpy as np
import torch

from pipeline.data.schema import Columns, Schema
from pipeline.data.tensors import TORCH_DTYPES
from pipeline.data.transfer import upload
from pipeline.data.tree import Path
from pipeline.replay.tables import Read, Tensors, row_bytes

#: Each episode has one frame more than it has rows. Those at least this long need no spill.
_EPISODE_STEPS = 32
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


def free_memory(device: torch.device) -> int:
    """Of a GPU, counting what torch has cached."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class DeviceTable:
    """Rows of bytes, so that every dtype works.

    A GPU has no pages to be given as they are used, so the main table has room for the usual number
    of rows. Those past it go to a spill that grows: they are first sent to a spare row at the main
    table's end, and then set right. Row `r` is at `r + 1`, after one of zeros for row -1.
    """

    def __init__(self, schema: Schema, most: dict[Path, int], device: torch.device) -> None:
        self._device, self._sizes = device, row_bytes(schema)
        self._kinds = {path: (TORCH_DTYPES[x.dtype], x.shape) for path, x in schema.items()}
        capacity = min(most.values())
        self._spare = capacity + capacity // _EPISODE_STEPS + 1
        self._main = {path: self._allocate(min(most[path], self._spare) + 1, path) for path in most}
        self._spill: Tensors = {}
        self._has_spilled = False
        for main in self._main.values():
            main[0] = 0

    def write(self, copies: np.ndarray, source: Columns, more: Columns | None = None) -> None:
        if not len(copies):
            return
        sources = {
            path: upload([_bytes(each[path]) for each in (source, more) if each], self._device)
            for path in source
            if self._sizes.get(path)
        }
        located = self._locate(copies[:, 0])
        spilled = int(located[-1].max(initial=-1)) + 1
        self._has_spilled |= spilled > 0
        chosen, in_main, outside, in_spill = self._upload([copies[:, 1], *located])
        for path, raw in sources.items():
            main = self._main[path]
            rows = raw.view(main.dtype).view(-1, main.shape[1])[chosen]
            main.index_copy_(0, in_main, rows)
            if spilled:
                self._grown(path, spilled).index_copy_(0, in_spill, rows[outside])

    def gather(self, reads: list[Read], target: torch.device) -> Tensors:
        if self._has_spilled:
            there = self._upload([each for rows, _, _ in reads for each in self._locate(rows)])
        else:
            there = self._upload([rows + 1 for rows, _, _ in reads])
        tensors, step = {}, len(there) // len(reads)
        for i, (_, shape, names) in enumerate(reads):
            in_main, *spilled = there[i * step : (i + 1) * step]
            for path, name in names:
                out, (dtype, trailing) = self._main[path][in_main], self._kinds[path]
                if path in self._spill and spilled[0].numel():
                    out.index_copy_(0, spilled[0], self._spill[path][spilled[1]])
                tensors[name] = out.view(dtype).view(*shape, *trailing)
        return tensors if target == self._device else {k: x.to(target) for k, x in tensors.items()}

    def nbytes(self, rows: int) -> int:
        return sum(x.nbytes for x in (*self._main.values(), *self._spill.values()))

    def _locate(self, rows: np.ndarray) -> list[np.ndarray]:
        """Their rows in the main table, the places of those outside it, and their spill rows."""
        in_main = np.minimum(rows + 1, self._spare)
        (outside,) = (in_main == self._spare).nonzero()
        return [in_main, outside, rows[outside] + (1 - self._spare)]

    def _upload(self, indices: list[np.ndarray]) -> tuple[torch.Tensor, ...]:
        joined = upload([np.concatenate(indices)], self._device)
        return joined.unsafe_split_with_sizes(list(map(len, indices)))

    @torch.inference_mode(False)  # or only callers in that mode could write to it
    def _allocate(self, rows: int, path: Path) -> torch.Tensor:
        """In the widest words that divide a row, which a GPU moves fastest."""
        size = self._sizes[path]
        word = next(t for t in _WORDS if not (size or self._kinds[path][0].itemsize) % t.itemsize)
        return torch.empty((rows, size // word.itemsize), dtype=word, device=self._device)

    def _grown(self, path: Path, rows: int) -> torch.Tensor:
        old = self._spill.get(path, self._main[path][:0])
        if rows > len(old):
            grown = self._allocate(rows + rows // 4, path)
            grown[: len(old)] = old
            self._spill[path] = grown
        return self._spill[path]


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.frombuffer(array, np.uint8)
