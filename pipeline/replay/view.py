"""What a drawn row becomes: an n-step transition, or a window of them."""

from dataclasses import dataclass

import numpy as np
import torch

from pipeline.data.checks import number, whole
from pipeline.data.schema import Columns, Schema
from pipeline.data.tree import Path
from pipeline.replay import walk
from pipeline.replay.store import Store
from pipeline.replay.tables import Tensors

_MAX_STEPS = 2**20
ID: Path = ("id",)
WEIGHT: Path = ("weight",)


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

    def check_names(self, schema: Schema, prioritized: bool) -> None:
        added = ["id", "discount"] + ["weight"] * prioritized
        added += ["mask", "anchor"] * bool(self.window)
        for path in schema:
            if path[0] in added:
                raise ValueError(f"Samples have a column {path[0]!r} of their own. Rename yours.")

    def read(self, store: Store, ids: np.ndarray, target: torch.device) -> tuple[Tensors, Columns]:
        """The columns gathered for `target`, and the small ones computed on the host."""
        computed: Columns = {ID: ids}
        shape, flat = ids.shape, ids
        if self.window:
            anchor = np.zeros_like(ids)
            window = walk.windows(store.rows, store.ids.start, ids, *self.window, anchor)
            computed |= {("mask",): window >= 0, ("anchor",): anchor}
            shape, flat = window.shape, window.ravel()
        n, depth, names = len(flat), store.depth, store.names
        values, flags = np.empty((2, n), np.float32), np.empty((2, n), np.bool_)
        plan = walk.transitions(
            store.rows, store.frames, flat, depth, self.n_step, self.gamma, values, flags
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
        return store.table.gather(reads, target), computed
