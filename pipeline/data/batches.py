"""Making several batches in one go, as most of a small one's time is in calls and GPU launches."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from pipeline.data.tree import unzip

Batch = dict[str, Any]

_MOST = 32
#: Each batch starts at a multiple of this many rows, so that its floats start on a cache line, as
#: `blocks` asks. Any rows between batches are padding.
_ROWS = 32


def at_once(size: int, row_bytes: int, device: torch.device) -> int:
    """How many batches of `size` rows to make together."""
    room, rows = _room(device), padded(size)
    if not row_bytes or (rows - size) * row_bytes > room // _MOST:  # more than it would save
        return 1
    return max(1, min(_MOST, room // (rows * row_bytes)))


def padded(size: int) -> int:
    return size + -size % _ROWS


def spaced(rows: np.ndarray, size: int) -> np.ndarray:
    """These row numbers, with some of them again as padding between batches."""
    if len(rows) <= size or not size % _ROWS:
        return rows
    starts = np.arange(0, len(rows), size)
    places = np.add.outer(starts[:-1], np.arange(padded(size))).ravel()
    return np.concatenate([rows.take(places, mode="clip"), rows[starts[-1] :]])


def split(batch: Batch, size: int) -> list[Batch]:
    """Of `spaced` rows: batches of `size`, and one of what is left. Each can be edited alone."""
    batches: list[Batch] = unzip(batch, partial(_cut, size, padded(size)))
    return batches


def _cut(size: int, step: int, column: torch.Tensor) -> Sequence[torch.Tensor]:
    if not column.is_cpu:
        pieces: Sequence[torch.Tensor] = column.unsafe_split(step)
        return pieces if step == size else [piece[:size] for piece in pieces]
    rows = column.numpy()  # so that pickling a batch does not take its neighbours along
    count, left = divmod(len(rows), step)
    whole = rows[: count * step].reshape(count, step, *rows.shape[1:])[:, :size]
    return list(map(torch.from_numpy, [*whole, rows[-left:]] if left else whole))


@cache
def _room(device: torch.device) -> int:
    """A small share of a GPU's memory, or what stays in a processor's cache until it is used."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory) // 256
    return 2**19
