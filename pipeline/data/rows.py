"""A column's transitions on a device, ready to be drawn in any order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.data.blocks import SMALLEST_KEPT, aligned
from pipeline.data.part import VALID, Part
from pipeline.data.tree import Path

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass
class Rows:
    table: torch.Tensor
    #: Each transition's place in the table, or those of its frames. None if they are in order.
    positions: torch.Tensor | None = None

    def select(self, rows: torch.Tensor) -> torch.Tensor:
        if self.positions is None:
            return _select(self.table, rows)
        positions = self.positions.index_select(0, rows)
        if positions.ndim == 1:
            return _select(self.table, positions)
        return _select(self.table, positions.ravel()).view(*positions.shape, *self.table.shape[1:])


def observations(
    parts: Sequence[Part], path: Path, device: str | torch.device
) -> tuple[Rows, Rows]:
    """A column of `obs` and of `next_obs`. They share one table, which has each frame once."""
    pieces, stacks, size = [], [], 0
    for part in parts:
        stacks.append(np.stack([part.stacks[:-1], part.next_stacks]) + size)
        pieces += [part.flat_frames(path), part.finals[path]]
        size += len(pieces[-2]) + len(pieces[-1])
    frames = np.concatenate(pieces, out=aligned((size, *pieces[0].shape[1:]), pieces[0].dtype))
    valid = np.concatenate([part.columns[VALID] for part in parts], axis=1).ravel()
    both = np.concatenate(stacks, axis=2).reshape(2, len(valid), -1).compress(valid, axis=1)
    table = torch.from_numpy(frames).to(device)
    now, after = torch.from_numpy(both if parts[0].frame_stack else both[..., 0]).to(device)
    return Rows(table, now), Rows(table, after)


def _select(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if table.dtype in _SIGNED:  # torch cannot index these
        return _select(table.view(_SIGNED[table.dtype]), rows).view(table.dtype)
    if table.nbytes * rows.numel() < SMALLEST_KEPT * table.size(0) or not table.is_cpu:
        return table.index_select(0, rows)
    out = aligned((len(rows), *table.shape[1:]), table.numpy().dtype)
    return torch.index_select(table, 0, rows, out=torch.from_numpy(out))
