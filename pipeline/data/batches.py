"""Making several batches in one go, as most of a small one's time is in calls and GPU launches."""

from functools import cache
from typing import Any

import torch

Batch = dict[str, Any]

_MOST = 32
#: In multiples of this many rows, each batch's floats start on a cache line, as `blocks` asks.
_ROWS = 32


def at_once(size: int, row_bytes: int, device: torch.device) -> int:
    """How many batches of `size` rows to make together."""
    if size % _ROWS or not row_bytes:
        return 1
    return max(1, min(_MOST, _room(device) // (size * row_bytes)))


def split(tree: Any, size: int) -> list[Any]:
    """Batches of `size` rows, and one of what is left. Editing one does not touch the others."""
    if isinstance(tree, dict):
        return [dict(zip(tree, each, strict=False)) for each in split(tuple(tree.values()), size)]
    if isinstance(tree, tuple):
        return list(zip(*[split(child, size) for child in tree], strict=False))
    if not tree.is_cpu:
        return list(tree.unsafe_split(size))
    rows = tree.numpy()  # so that pickling a batch does not take its neighbours along
    count, left = divmod(len(rows), size)
    pieces = list(map(torch.from_numpy, rows[: count * size].reshape(count, size, *rows.shape[1:])))
    return [*pieces, torch.from_numpy(rows[-left:])] if left else pieces


@cache
def _room(device: torch.device) -> int:
    """A small share of a GPU's memory, or what stays in a processor's cache until it is used."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory) // 256
    return 2**19
