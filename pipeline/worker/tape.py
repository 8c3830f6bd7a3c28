"""The columns of a chunk while it is being written."""

import numpy as np

from pipeline.data.part import CUT, REWARD, TERMINATED, TRUNCATED, VALID, Part
from pipeline.data.schema import Columns


class Tape:
    """Row t holds what was seen, what was done and what came of it. All rows start as valid."""

    def __init__(self, frames: Columns, frame_stack: int | None) -> None:
        """`frames` is the empty storage for observations, which may be in shared memory."""
        self.frames, self.frame_stack = frames, frame_stack
        self.history = (frame_stack or 1) - 1
        length, width = next(iter(frames.values())).shape[:2]
        self.steps = length - self.history - 1
        self.columns: Columns = {
            REWARD: np.zeros((self.steps, width), np.float32),
            TERMINATED: np.zeros((self.steps, width), np.bool_),
            TRUNCATED: np.zeros((self.steps, width), np.bool_),
            VALID: np.ones((self.steps, width), np.bool_),
            CUT: np.zeros((self.steps, width), np.bool_),
        }
        self._finals: list[Columns] = []

    def write(self, t: int, values: Columns) -> None:
        """One step of some columns, each of which is allocated when first seen."""
        for path, value in values.items():
            if path not in self.columns:
                self.columns[path] = np.empty((self.steps, *value.shape), value.dtype)
            self.columns[path][t] = value

    def end(self, t: int, e: int, terminated: object, truncated: object, last: Columns) -> None:
        """Ends an episode whose last observation will not be the next row's. Call in row order."""
        self.columns[TERMINATED][t, e] = bool(terminated)
        self.columns[TRUNCATED][t, e] = bool(truncated)
        self.columns[CUT][t, e] = True
        self._finals.append({path: array.copy() for path, array in last.items()})

    def done(self, t: int) -> np.ndarray:
        return np.asarray(self.columns[TERMINATED][t] | self.columns[TRUNCATED][t])

    def grow(self) -> None:
        """Doubles the number of steps, for an evaluation whose length is not known."""
        for arrays in (self.frames, self.columns):
            for path, array in arrays.items():
                more = np.full((self.steps, *array.shape[1:]), path == VALID, array.dtype)
                arrays[path] = np.concatenate([array, more])
        self.steps *= 2

    def part(self, steps: int, worker: int) -> Part:
        """The first `steps` rows."""
        columns = {path: array[:steps] for path, array in self.columns.items()}
        frames = {path: array[: self.history + steps + 1] for path, array in self.frames.items()}
        finals = {
            path: np.array([last[path] for last in self._finals], array.dtype).reshape(
                len(self._finals), *array.shape[2:]
            )
            for path, array in frames.items()
        }
        return Part(columns, frames, columns.pop(CUT), finals, self.frame_stack, worker)
