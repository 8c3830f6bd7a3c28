"""Making several batches in one go, as most of a small one's time is in calls and GPU launches."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from pipeline.data.tree import unzip

Batch = dict[str, Any]

_MOST = 32
#: In multiples of this many rows, each batch's floats start on a cache line, as `blocks` asks.
_ROWS = 32


def at_once(size: int, row_bytes: int, device: torch.device) -> int:
    """How many batches of `size` rows to make together."""
    if size % _ROWS or not row_bytes:
        return 1
    return max(1, min(_MOST, _room(device) // (size * row_bytes)))


def split(batch: Batch, size: int) -> list[Batch]:
    """Batches of `size` rows, and one of what is left. Editing one does not touch the others."""
    batches: list[Batch] = unzip(batch, partial(_cut, size))
    return batches


def _cut(size: int, column: torch.Tensor) -> Sequence[torch.Tensor]:
    if not column.is_cpu:
        return column.unsafe_split(size)
    rows = column.numpy()  # so that pickling a batch does not take its neighbours along
    count, left = divmod(len(rows), size)
    pieces = list(map(torch.from_numpy, rows[: count * size].reshape(count, size, *rows.shape[1:])))
    return [*pieces, torch.from_numpy(rows[-left:])] if left else pieces


@cache
def _room(device: torch.device) -> int:
    """A small share of a GPU's memory, or what stays in a processor's cache until it is used."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory) // 256
    return 2**19
