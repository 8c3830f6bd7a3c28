"""The rows of an evaluation that count."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from pipeline.data.blocks import empty
from pipeline.data.part import CUT, Part
from pipeline.data.schema import Columns
from pipeline.data.tree import Path


class Played:
    """Puts each environment's rows after those of the one before, with a column for each agent.

    Side by side, all would have to be padded to the length of the longest.
    """

    def __init__(self, agents: int, frame_stack: int | None) -> None:
        self._agents, self._frame_stack = agents, frame_stack
        self._history = (frame_stack or 1) - 1
        self._columns, self._frames, self._finals = _Pieces(), _Pieces(), _Pieces()

    def add(self, part: Part, playing: np.ndarray, over: np.ndarray) -> None:
        """`playing` is [T, environments] bool, and `over` marks those that will play no more."""
        later = np.vstack([playing[1:], ~over])
        kept, last = (np.repeat(x, self._agents, axis=1) for x in (playing, playing & ~later))
        cut, envs = (part.cut & kept) | last, playing.nonzero()[1]

        def rows(column: np.ndarray) -> np.ndarray:
            return np.reshape(column[kept], (len(envs), self._agents, *column.shape[2:]))

        self._columns.add(envs, {p: rows(x) for p, x in (part.columns | {CUT: cut}).items()})
        self._frames.add(envs, {p: rows(x[self._history : -1]) for p, x in part.frames.items()})
        if len(ends := np.flatnonzero(cut)):
            finals = {path: part.next_obs_of(path, ends) for path in part.frames}
            if self._frame_stack:
                finals = {path: stacks[:, -1].copy() for path, stacks in finals.items()}
            self._finals.add(ends % cut.shape[1] // self._agents, finals)

    def join(self, worker: int) -> tuple[Part, np.ndarray]:
        """All the rows, and the column that each had among the environments."""
        columns, frames = self._columns.join(), self._frames.join(self._history, 1)
        origin = np.sort(np.concatenate(self._columns.envs))[:, None] * self._agents
        cut, finals = columns.pop(CUT), self._finals.join()
        part = Part(columns, frames, cut, finals, self._frame_stack, worker)
        return part, origin + np.arange(self._agents)


class _Pieces:
    """Rows in the order that they were made, each with its environment."""

    def __init__(self) -> None:
        self.envs: list[np.ndarray] = []
        self._pieces: defaultdict[Path, list[np.ndarray]] = defaultdict(list)

    def add(self, envs: np.ndarray, columns: Columns) -> None:
        self.envs.append(envs)
        for path, piece in columns.items():
            self._pieces[path].append(piece)

    def join(self, before: int = 0, after: int = 0) -> Columns:
        """By environment, with so many more of the first and of the last row. Lets them go."""
        places = np.concatenate(self.envs).argsort(kind="stable").argsort() + before
        starts, joined = np.cumsum([0, *map(len, self.envs)]), {}
        for path, pieces in self._pieces.items():
            whole = empty((before + len(places) + after, *pieces[0].shape[1:]), pieces[0].dtype)
            for start, end in reversed(list(pairwise(starts))):
                whole[places[start:end]] = pieces.pop()
            whole[:before], whole[len(whole) - after :] = whole[before], whole[-after - 1]
            joined[path] = whole
        return joined
