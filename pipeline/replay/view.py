"""What a drawn row becomes: an n-step transition, or a window of them."""

from dataclasses import dataclass

import numpy as np
import torch

from pipeline.data.batches import Batch
from pipeline.data.checks import number, whole
from pipeline.data.part import VALID
from pipeline.data.schema import Columns
from pipeline.data.transfer import upload_columns
from pipeline.data.tree import unflatten
from pipeline.replay import walk
from pipeline.replay.store import Store

_MAX_STEPS = 2**20
_OF_LATER_STEPS = {"reward", "discount", "terminated", "truncated", "next_obs", "next_state"}


@dataclass(frozen=True)
class View:
    gamma: float
    n_step: int
    window: tuple[int, int] | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "gamma", number("gamma", self.gamma, 0, 1))
        object.__setattr__(self, "n_step", whole("n_step", self.n_step, 1, _MAX_STEPS))
        if self.window is not None:
            if not isinstance(self.window, (tuple, list)) or len(self.window) != 2:
                raise TypeError(f"window must be a pair (before, after), not {self.window!r}.")
            sides = tuple(whole("Each side of window", side, 0, _MAX_STEPS) for side in self.window)
            object.__setattr__(self, "window", sides)

    def own_names(self, weighted: bool) -> list[str]:
        """Of the columns that it adds."""
        return ["id", "discount"] + ["weight"] * weighted + ["mask", "anchor"] * bool(self.window)

    def names(self, store: Store) -> list[str]:
        """Of all the columns that it gives."""
        stored = (str(path[0]) for path in store.schema or () if path != VALID)
        return list(dict.fromkeys([*stored, "next_obs", *self.own_names(bool(store.priority))]))

    def read(
        self,
        store: Store,
        ids: np.ndarray,
        weights: np.ndarray | None,
        target: torch.device,
        columns: list[str] | None,
    ) -> Batch:
        """The bulk columns are gathered for `target`, and the small ones computed on the host."""
        computed: Columns = {("id",): ids}
        shape, flat, rings = ids.shape, ids, store.shards.rings
        if self.window:
            anchor = np.zeros_like(ids)
            window = walk.windows(store.rows, rings, ids, *self.window, anchor)
            computed |= {("mask",): window >= 0, ("anchor",): anchor}
            shape, flat = window.shape, window.ravel()
        n, depth, names = len(flat), store.depth, store.names
        n_step = 1 if columns is not None and _OF_LATER_STEPS.isdisjoint(columns) else self.n_step
        values, flags = np.empty((2, n), np.float32), np.empty((2, n), np.bool_)
        plan = walk.transitions(
            store.rows, rings, store.frames, flat, depth, n_step, self.gamma, values, flags
        )
        if self.window:
            values, flags = values.reshape(2, *shape), flags.reshape(2, *shape)
        computed[("reward",)], computed[("discount",)] = values[0], values[1]
        computed[("terminated",)], computed[("truncated",)] = flags[0], flags[1]

        stacked, middle = (*shape, depth) if store.frame_stack else shape, n * (2 + depth)
        now, after = plan[2 * n : middle], plan[middle:]
        reads = [(now, stacked, names["obs"]), (after, stacked, names["next_obs"])]
        reads.append((plan[:n], shape, names["row"]))
        if names["state"]:  # of a window, only the first is needed
            starts = plan[: n : shape[1]].copy() if self.window else plan[:n]
            reads.append((starts, ids.shape, names["state"]))
        if names["next_state"]:  # goes with `next_obs`
            reads.append((plan[n : 2 * n], shape, names["next_state"]))
        if weights is not None:
            computed[("weight",)] = weights
        if columns is not None:
            computed = {path: array for path, array in computed.items() if path[0] in columns}
            reads = [(*read[:2], [x for x in read[2] if x[1][0] in columns]) for read in reads]
        batch: Batch = unflatten(
            store.table.gather(reads, target) | upload_columns(computed, target)
        )
        return batch
