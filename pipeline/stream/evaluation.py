"""Sharing an evaluation out among the workers."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.part import TERMINATED, TRUNCATED, VALID, Part
from pipeline.policy.versions import Snapshot
from pipeline.stream.episodes import Episode, EpisodeCounter
from pipeline.stream.session import Session, Wait
from pipeline.stream.tickets import Open
from pipeline.wire.messages import ORIGIN, VIDEO, Job

_HINT = " An evaluation lasts until its episodes end, so an endless environment needs a TimeLimit."


class Evaluation:
    """Each policy's episodes are split into one job per worker slot.

    A job names the environments and seeds to use, so any idle worker can run it with the same
    result. A population thus keeps all workers busy, and a job outlives the worker that had it.
    """

    def __init__(
        self,
        session: Session,
        snapshots: list[Snapshot],
        episodes: int,
        seed: int,
        rows: bool,
        films: list[Path],
    ) -> None:
        self._session, self._seed, self._films = session, seed, films
        video: Any = films[0].suffix.lower() if films else ""
        share, extra = divmod(episodes, session.spec.workers)
        self._shares = [
            Job(worker, share + (worker < extra), rows, "" if worker else video)
            for worker in range(min(episodes, session.spec.workers))
        ]
        self._jobs = [(snapshot, job) for snapshot in snapshots for job in self._shares]
        self._pending = list(reversed(range(len(self._jobs))))
        self._running: dict[Open, int] = {}
        self._parts: dict[int, Part] = {}

    def run(self) -> Iterator[list[Part]]:
        """Each policy's parts in turn, so that a population's rows are not all held at once.

        It also writes each policy's film, if there are any.
        """
        for policy, first in enumerate(range(0, len(self._jobs), len(self._shares))):
            numbers = range(first, first + len(self._shares))
            wait = Wait(partial(self._advance, numbers), self._awaited, hint=_HINT)
            parts = self._session.wait(wait)
            if self._films:
                if VIDEO not in parts[0].columns:
                    raise ValueError('video= needs an env built with render_mode="rgb_array".')
                self._films[policy].write_bytes(parts[0].columns.pop(VIDEO).tobytes())
            yield parts

    def _awaited(self) -> list[int]:
        busy = [entry.ticket.worker for entry in self._running]
        return busy or list(range(self._session.spec.workers))

    def _advance(self, wanted: range) -> list[Part] | None:
        session, tickets = self._session, self._session.tickets
        for worker in range(tickets.workers):
            entry = tickets.head(worker, "evaluate")
            if entry is not None and entry.answer is not None:
                tickets.take(entry)
                if (number := self._running.pop(entry, None)) is not None:
                    session.settle(entry)
                    self._file(number, entry.content)
            elif entry in self._running and not session.crew.present(worker):
                self._file(self._running.pop(entry), None)
        for worker in range(tickets.workers):
            idle = session.crew.present(worker) and not tickets.head(worker, "evaluate")
            if idle and self._pending:
                number = self._pending.pop()
                snapshot, job = self._jobs[number]
                entry = tickets.issue(worker, snapshot, self._seed, job)
                self._running[entry] = number
                session.send(entry)
        if all(number in self._parts for number in wanted):
            return list(map(self._parts.pop, wanted))
        return None

    def _file(self, number: int, part: Part | None) -> None:
        if part is None:
            self._pending.append(number)
        else:
            part.worker = self._jobs[number][1].worker
            part.key = None  # nothing follows an evaluation
            self._parts[number] = part


def evaluated_episodes(part: Part) -> np.ndarray:
    """As `EpisodeCounter` gives them. Takes out the part's `ORIGIN` column."""
    episodes, columns = EpisodeCounter().add(part), part.columns
    ends = (columns[TERMINATED] | columns[TRUNCATED]) & columns[VALID]
    episodes[:, Episode._fields.index("env")] = columns.pop(ORIGIN)[ends]
    return episodes


def video_paths(path: Path, policies: int, numbered: bool) -> list[Path]:
    """Where each policy's film goes. Refuses, before any playing, what could not be written."""
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise ValueError(f"video must name an .mp4 or a .gif file, not {str(path)!r}.")
    if importlib.util.find_spec("imageio") is None:
        raise ImportError('video= needs the "video" extra: pip install ".[video]" in your clone.')
    path.parent.mkdir(parents=True, exist_ok=True)
    return [path.with_stem(f"{path.stem}-{i}") if numbered else path for i in range(policies)]
