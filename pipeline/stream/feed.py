"""Delivering chunks: returning permits, taking what is due, and keeping count."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter, time
from typing import Any

from pipeline.data.chunk import Chunk
from pipeline.policy.versions import Snapshot
from pipeline.stream.episodes import EpisodeCounter
from pipeline.stream.session import Session, Wait
from pipeline.stream.stats import Stats, Tally
from pipeline.stream.tickets import Open
from pipeline.stream.timings import Timings
from pipeline.wire.messages import Report

_RECENT_EPISODES = 100
_REPORT_SECONDS = 0.5
_UNREPORTED = ("_rows", "ids", "episodes_per_second", "in_flight", "worker_pids")


class Feed:
    def __init__(self, session: Session, snapshot: Snapshot) -> None:
        #: The latest published version, which the next permits are stamped with.
        self.snapshot = snapshot
        self.tally = Tally(_RECENT_EPISODES)
        self.ended = False
        self._session, self._spec, self._tickets = session, session.spec, session.tickets
        self._tallies = [self.tally]
        self._episodes = EpisodeCounter()
        self._timings = Timings(self._spec.enrichers)
        self._lags: deque[int] = deque(maxlen=self._spec.workers)
        self._delivered = self._in_round = self._held = self._reported_steps = 0
        self._delivered_at = self._reported_at = 0.0

    def request(self, rollout: bool = False, timeout: float | None = None) -> Wait[list[Open]]:
        """Describes the wait for the next chunk or rollout."""
        if self._held:
            self._timings.add_learner(perf_counter() - self._delivered_at, self._held)
            self._held = 0
        return Wait(partial(self._attempt, rollout), partial(self._awaited, rollout), timeout)

    def deliver(
        self,
        entries: list[Open],
        rollout: bool = False,
        accept: Callable[[Chunk], object] | None = None,
    ) -> Chunk:
        """If `accept` raises, the chunk is not delivered, and will be the next one."""
        parts, version = [e.content for e in entries], min(e.ticket.version for e in entries)
        worker, started = None if rollout else parts[0].worker, perf_counter()
        chunk = Chunk(parts, self._delivered, worker, version, self._session.seed)
        try:
            if accept:
                accept(chunk)
        except Exception:
            self._tickets.put_back(*entries)
            raise
        for entry in entries:
            self._time(entry)
        episodes = self._episodes.add(*parts)
        for tally in self._tallies:
            tally.add(chunk.steps, episodes)
        self._delivered += 1
        self._held, self._delivered_at = len(entries), started

        self._in_round = (self._in_round + len(entries)) % self._spec.workers
        round_is_over = rollout or not self._in_round
        if round_is_over and self.tally.steps >= (self._spec.total_steps or math.inf):
            self.ended = self._session.finished = True
        if started - self._reported_at > _REPORT_SECONDS:
            self._session.tell(Report(self._figures()))
            self._reported_at = perf_counter()
        return chunk

    @contextmanager
    def counting(self, tally: Tally) -> Iterator[None]:
        """Also adds to `tally` what is delivered inside the block."""
        self._tallies.append(tally)
        try:
            yield
        finally:
            self._tallies.remove(tally)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time inside the block is not the learner's."""
        started = perf_counter()
        yield
        self._delivered_at += perf_counter() - started

    def stats(self, tally: Tally | None = None) -> Stats:
        return (tally or self.tally).stats(
            policy_lag=sum(self._lags) / max(1, len(self._lags)),
            restarts=self._session.restarts + self._session.crew.restarts,
            in_flight=self._tickets.in_flight,
            bottleneck=self._timings.bottleneck(),
            worker_pids=list(self._session.crew.pids),
        )

    def _time(self, entry: Open) -> None:
        assert entry.answer is not None
        part, seconds = entry.content, entry.answer.seconds
        if self.tally.started is None:
            making = seconds.get("environment", 0) + seconds.get("policy", 0)
            self.tally.started = perf_counter() - making
        self._timings.add(part.worker, seconds)
        self._lags.append(self.snapshot.version - entry.ticket.version)

    def _attempt(self, rollout: bool) -> list[Open] | None:
        tickets, crew = self._tickets, self._session.crew
        while True:
            for entry in tickets.renew(self.snapshot):
                self._session.send(entry)
            taken = tickets.next_rollout(crew.excused()) if rollout else tickets.next_chunk()
            for entry in taken or ():
                self._session.settle(entry)
            if taken or not tickets.owes:  # a void answer leaves a permit to return
                return taken

    def _awaited(self, rollout: bool) -> list[int]:
        workers = range(self._tickets.workers) if rollout else self._tickets.candidates()
        return [worker for worker in workers if not self._tickets.ready(worker)]

    def _figures(self) -> dict[str, Any]:
        """What `pipeline top` shows."""
        stats = self.stats()
        figures = {name: x for name, x in vars(stats).items() if name not in _UNREPORTED}
        earlier, self._reported_steps = self._reported_steps, stats.steps
        recent = stats.steps_per_second
        if earlier:
            recent = (stats.steps - earlier) / (perf_counter() - self._reported_at)
        return figures | {
            "steps_per_second": recent,
            "time": time(),
            "version": self.snapshot.version,
            "seconds": self._timings.of_workers(),
        }
