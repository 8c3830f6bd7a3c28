"""Counting what has been delivered."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.stream.episodes import Episode, records


@dataclass(frozen=True)
class Stats:
    """A summary of delivered experience.

    Attributes:
        steps: Real transitions.
        episodes: Finished episodes. Each agent's counts as one.
        mean_return: Over `records`, in raw rewards. NaN if there are none.
        mean_length: Over `records`.
        ids: The rows added to a buffer.
        steps_per_second: From the start of the first chunk until now.
        episodes_per_second: Over the same time.
        policy_lag: How many versions old the last round of chunks was on delivery, on average.
        restarts: Of workers, enrichers and the collector.
        in_flight: Chunks that have been asked for and not yet delivered.
        bottleneck: "environment", "policy", "enricher" or "learner": the one that has lately
            taken the most time per chunk. None before the first chunk.
        worker_pids: The process in each worker slot.
    """

    steps: int
    episodes: int
    mean_return: float
    mean_length: float
    ids: Sequence[int] = field(repr=False)
    steps_per_second: float
    episodes_per_second: float
    policy_lag: float
    restarts: int
    in_flight: int
    bottleneck: str | None
    worker_pids: list[int | None]
    _rows: np.ndarray = field(repr=False, compare=False)

    @cached_property
    def records(self) -> tuple[Episode, ...]:
        """The last 100 episodes; from `collect` and `evaluate`, all of theirs."""
        return records(self._rows)


class Tally:
    """Adds up steps and episodes, keeping at least the `recent` last episodes."""

    def __init__(self, recent: float = math.inf, started: float | None = None) -> None:
        self.steps = self.episodes = 0
        self.ids: Sequence[int] = range(0)
        self.started = started
        self._recent, self._held = recent, 0
        self._rows: deque[np.ndarray] = deque()
        self._summary: dict[str, Any] | None = None

    def add(self, steps: int, episodes: np.ndarray) -> None:
        self.steps += steps
        if len(episodes):
            self._summary = None
            self.episodes += len(episodes)
            self._held += len(episodes)
            self._rows.append(episodes)
            while self._held - len(self._rows[0]) >= self._recent:
                self._held -= len(self._rows.popleft())

    def stats(self, **of_stream: Any) -> Stats:
        self._summary = self._summary or self._summarize()
        seconds = math.inf if self.started is None else time.perf_counter() - self.started
        return Stats(
            steps=self.steps,
            episodes=self.episodes,
            ids=self.ids,
            steps_per_second=self.steps / seconds,
            episodes_per_second=self.episodes / seconds,
            **self._summary,
            **of_stream,
        )

    def _summarize(self) -> dict[str, Any]:
        rows = np.concatenate([np.zeros((0, 4)), *self._rows])
        rows = rows[len(rows) - int(min(len(rows), self._recent)) :]
        total, length = rows[:, :2].mean(axis=0).tolist() if len(rows) else (math.nan, math.nan)
        return {"mean_return": total, "mean_length": length, "_rows": rows}
