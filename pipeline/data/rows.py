"""A column's transitions on a device, ready to be drawn in any order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.data.blocks import SMALLEST_KEPT, aligned
from pipeline.data.part import VALID, Part
from pipeline.data.transfer import upload
from pipeline.data.tree import Path, rename

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass
class Rows:
    #: A table for each leaf of the column.
    tables: dict[Path, torch.Tensor]
    #: Each transition's place in the tables, or those of its frames. None if they are in order.
    positions: torch.Tensor | None = None

    @property
    def row_bytes(self) -> int:
        frames = 1 if self.positions is None else math.prod(self.positions.shape[1:])
        return frames * sum(math.prod(x.shape[1:]) * x.itemsize for x in self.tables.values())

    def select(self, rows: torch.Tensor | None = None) -> dict[Path, torch.Tensor]:
        """These transitions, or all of them."""
        if self.positions is not None:
            rows = self.positions if rows is None else self.positions.index_select(0, rows)
        if rows is None:
            return self.tables
        if rows.ndim == 1:
            return {path: _select(table, rows) for path, table in self.tables.items()}
        flat, shape = rows.ravel(), rows.shape
        return {p: _select(x, flat).view(*shape, *x.shape[1:]) for p, x in self.tables.items()}


def observations(
    parts: Sequence[Part], device: torch.device, valid_only: bool = True
) -> dict[str, Rows]:
    """`obs` and `next_obs`. They share their tables, which have each frame once."""
    stacks, size, paths = [], 0, list(parts[0].frames)
    for part in parts:
        stacks.append(np.stack([part.stacks[:-1], part.next_stacks]) + size)
        size += len(part.flat_frames(paths[0])) + len(part.finals[paths[0]])
    tables = {
        path: upload([x for p in parts for x in (p.flat_frames(path), p.finals[path])], device)
        for path in paths
    }
    valid = np.concatenate([part.columns[VALID] for part in parts], axis=1).ravel()
    both = np.concatenate(stacks, axis=2).reshape(2, len(valid), -1)
    if valid_only:
        both = both.compress(valid, axis=1)
    now, after = upload([both if parts[0].frame_stack else both[..., 0]], device)
    renamed = {rename(path, "next_obs"): table for path, table in tables.items()}
    return {"obs": Rows(tables, now), "next_obs": Rows(renamed, after)}


def _select(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if table.dtype in _SIGNED:  # torch cannot index these
        return _select(table.view(_SIGNED[table.dtype]), rows).view(table.dtype)
    if table.nbytes * rows.numel() < SMALLEST_KEPT * table.size(0) or not table.is_cpu:
        return table.index_select(0, rows)
    out = aligned((len(rows), *table.shape[1:]), table.numpy().dtype)
    return torch.index_select(table, 0, rows, out=torch.from_numpy(out))
