"""The columns of a chunk while it is being written."""

import numpy as np

from pipeline.data.blocks import empty
from pipeline.data.part import CUT, REWARD, TERMINATED, TRUNCATED, VALID, Part
from pipeline.data.schema import Columns, Leaf
from pipeline.data.tree import Path

_FLAG = Leaf(np.dtype(np.bool_), ())
OUTCOMES: dict[Path, Leaf] = {
    REWARD: Leaf(np.dtype(np.float32), ()),
    **dict.fromkeys((TERMINATED, TRUNCATED, VALID, CUT), _FLAG),
}


class Tape:
    """Row t holds what was seen, what was done and what came of it. All rows start as valid."""

    def __init__(self, storage: Columns, frame_stack: int | None) -> None:
        """`storage` may be in shared memory. It needs only the observations and the `OUTCOMES`."""
        self.frames = {path: array for path, array in storage.items() if path[0] == "obs"}
        self.columns = {path: array for path, array in storage.items() if path[0] != "obs"}
        self.frame_stack, self.history = frame_stack, (frame_stack or 1) - 1
        self.steps = len(storage[REWARD])
        for path in OUTCOMES:
            storage[path].fill(path == VALID)
        self._finals: dict[Path, list[np.ndarray]] = {path: [] for path in self.frames}

    def observe(self, t: int, obs: Columns) -> None:
        for path, frame in obs.items():
            self.frames[path][self.history + t] = frame

    def write(self, t: int, values: Columns) -> None:
        """One step of some columns, each of which is allocated when first seen."""
        for path, value in values.items():
            if path not in self.columns:
                self.columns[path] = np.empty((self.steps, *value.shape), value.dtype)
            self.columns[path][t] = value

    def end(self, t: int, e: int, terminated: object, truncated: object, last: Columns) -> None:
        """Cuts an episode, whose last observation is row `e` of `last`. Call in row order."""
        if terminated:
            self.columns[TERMINATED][t, e] = True
        if truncated:
            self.columns[TRUNCATED][t, e] = True
        self.cut(t, e, last)

    def cut(self, t: int, where: int | np.ndarray, last: Columns) -> None:
        """The same for any of a row's environments, if their flags have been written."""
        self.columns[CUT][t][where] = True
        for path, pieces in self._finals.items():
            pieces.append(last[path].take(where, 0))

    def done(self, t: int) -> np.ndarray:
        return np.asarray(self.columns[TERMINATED][t] | self.columns[TRUNCATED][t])

    def part(self, steps: int, worker: int) -> Part:
        """The first `steps` rows."""
        columns, frames = dict(self.columns), self.frames
        if steps < self.steps:
            columns = {path: array[:steps] for path, array in columns.items()}
            frames = {path: array[: self.history + steps + 1] for path, array in frames.items()}
        finals, count = {}, int(np.count_nonzero(columns[CUT]))
        for path, pieces in self._finals.items():
            finals[path] = empty((count, *frames[path].shape[2:]), frames[path].dtype)
            if pieces:
                np.concatenate(pieces, None, finals[path].ravel())
        return Part(columns, frames, columns.pop(CUT), finals, self.frame_stack, worker)
