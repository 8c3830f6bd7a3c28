"""Finding whole episodes in a sequence of chunks."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

import numpy as np

from pipeline.data.part import REWARD, TERMINATED, TRUNCATED, VALID, Part


class Episode(NamedTuple):
    """One finished episode of one environment or agent, with its raw rewards."""

    total_reward: float
    length: int
    worker: int
    #: Its column in that worker's chunks.
    env: int


class EpisodeCounter:
    """Carries each column's return and length from one chunk to the next."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[Hashable, np.ndarray]] = {}

    def add(self, *parts: Part) -> np.ndarray:
        """The episodes that end in these parts, by their last steps: rows of `Episode`'s fields."""
        if len(parts) == 1:
            return self._ends(parts[0])[:, :-1]
        rows = np.concatenate(list(map(self._ends, parts)))
        return rows[rows[:, -1].argsort(kind="stable"), :-1]

    def _ends(self, part: Part) -> np.ndarray:
        key, running = self._open.get(part.worker, (None, _NONE))
        if part.follows is None or part.follows != key or len(running) != part.cut.shape[1]:
            # After a gap, the episodes under way have lost their beginning, and are not counted.
            running = np.full((part.cut.shape[1], 2), 0.0 if part.follows is None else -np.inf)
        self._open[part.worker] = (part.key, running)
        columns = part.columns
        flags = columns[TERMINATED], columns[TRUNCATED], columns[VALID]
        return _compiled()(columns[REWARD], *flags, running, part.worker)


_NONE = np.zeros((0, 2))


def load_kernel() -> None:
    flags = np.zeros((0, 0), np.bool_)
    _compiled()(flags.astype(np.float32), flags, flags, flags, _NONE, 0)


@cache
def _compiled() -> Callable[..., np.ndarray]:
    from pipeline.data.kernel import kernel  # a run's processes need not wait for numba to start

    return kernel(_find_ends)


def records(rows: np.ndarray) -> tuple[Episode, ...]:
    return tuple(map(Episode, rows[:, 0].tolist(), *rows[:, 1:].T.astype(np.int64).tolist()))


def _find_ends(
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    valid: np.ndarray,
    running: np.ndarray,
    worker: int,
) -> np.ndarray:
    """Rows of `Episode`'s fields, and then the step."""
    steps, width = reward.shape
    ends = 0
    for t in range(steps):
        for e in range(width):
            ends += terminated[t, e] | truncated[t, e]
    rows, n = np.empty((ends, 5)), 0
    for t in range(steps):
        for e in range(width):
            if not valid[t, e]:
                continue
            running[e, 0] += reward[t, e]
            running[e, 1] += 1
            if terminated[t, e] | truncated[t, e]:
                if running[e, 1] > 0:
                    rows[n, 0], rows[n, 1] = running[e, 0], running[e, 1]
                    rows[n, 2], rows[n, 3], rows[n, 4] = worker, e, t
                    n += 1
                running[e, 0] = running[e, 1] = 0.0
    return rows[:n]
