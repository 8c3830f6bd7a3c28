"""The frame stacks that a policy sees."""

import numpy as np

from pipeline.data.blocks import aligned_supply
from pipeline.data.schema import Columns


class Stacks:
    """Each environment's latest frames are in a ring, so that a step moves only the new one."""

    def __init__(self, first: Columns, depth: int) -> None:
        self._rings = {path: np.repeat(x[:, None], depth, axis=1) for path, x in first.items()}
        self._supplies = {path: aligned_supply(x.shape, x.dtype) for path, x in self._rings.items()}
        self._depth, self._oldest = depth, 0
        self._twice_round = np.arange(2 * depth) % depth

    def read(self) -> Columns:
        """Fresh `[width, depth, ...]` arrays, with the oldest frame first."""
        order = self._twice_round[self._oldest : self._oldest + self._depth]
        return {
            path: ring.take(order, 1, next(self._supplies[path]), "clip")
            for path, ring in self._rings.items()
        }

    def push(self, frames: Columns) -> None:
        for path, ring in self._rings.items():
            ring[:, self._oldest] = frames[path]
        self._oldest = (self._oldest + 1) % self._depth

    def restart(self, fresh: np.ndarray) -> None:
        """Fills the stacks in this mask with their latest frame, as at an episode's start."""
        if len(rows := fresh.nonzero()[0]):
            for ring in self._rings.values():
                ring[rows] = ring[rows, self._oldest - 1, None]
