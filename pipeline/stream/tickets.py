"""The learner's share of the protocol, without I/O: which tickets are open, and whose turn it is.

The learner is the one party that a run cannot lose, so the truth lives here. Versions are stamped
when it returns permits, which its own program decides, so they never depend on timing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from pipeline.wire.messages import Answer, Job, Lane, Ticket


@dataclass(eq=False)
class Open:
    """A ticket whose answer the learner has not taken, with what is needed to ask again."""

    ticket: Ticket
    snapshot: Any
    issued: int
    answer: Answer | None = None
    content: Any = None
    arrived: int = 0


@dataclass
class _Line:
    open: dict[int, Open] = field(default_factory=dict)
    #: Every ticket below this has been taken.
    floor: int = 0
    #: The first ticket since the last reset.
    origin: int = 0

    @property
    def end(self) -> int:
        return self.floor + len(self.open)


class Tickets:
    def __init__(
        self, run: int, workers: int, prefetch: int, strict: bool, seed: int, host: str
    ) -> None:
        self.run, self.workers, self.seed = run, workers, seed
        self._permits, self._strict, self._host = prefetch + 1, strict, host
        self._lines: defaultdict[tuple[int, Lane], _Line] = defaultdict(_Line)
        self._owed = set(range(workers))
        self._clock = count(1)
        self._epoch = self._turn = 0

    def widen(self, workers: int) -> None:
        """More workers have joined than the spec asked for."""
        self._owed.update(range(self.workers, workers))
        self.workers = max(self.workers, workers)

    def reset(self, seed: int) -> None:
        self.seed, self._epoch = seed, self._epoch + 1
        for line in self._lines.values():
            line.origin = line.end

    def stop_sharing(self) -> bool:
        """Has all answers come without shared memory. Returns whether that is a change."""
        for entry in self.unanswered():
            entry.ticket.host = ""
        shared, self._host = self._host, ""
        return bool(shared)

    def renew(self, snapshot: Any) -> list[Open]:
        """Returns the permits of all that has been taken, as tickets for this version."""
        issued = []
        for worker in sorted(self._owed):
            while len(self._lines[worker, "train"].open) < self._permits:
                issued.append(self.issue(worker, snapshot, self.seed))
        self._owed.clear()
        return issued

    def issue(self, worker: int, snapshot: Any, seed: int, job: Job | None = None) -> Open:
        line = self._lines[worker, "train" if job is None else "evaluate"]
        index, age = line.end, line.end - line.origin
        place = (self.run, worker, index, line.floor)
        ticket = Ticket(*place, snapshot.version, seed, self._epoch, age, self._host, job)
        entry = line.open[index] = Open(ticket, snapshot, next(self._clock))
        return entry

    def unanswered(self) -> list[Open]:
        """What to ask for again on a new connection, oldest first."""
        entries = (entry for line in self._lines.values() for entry in line.open.values())
        return sorted((e for e in entries if e.answer is None), key=lambda e: e.issued)

    def accept(self, answer: Answer, read: Callable[[], Any]) -> None:
        """Files the answer that its line was waiting for, with what `read` makes of its body.

        If `read` gives None the chunk is lost, and the answer counts as void.
        """
        line = self._lines.get((answer.worker, answer.lane))
        entry = line and next((e for e in line.open.values() if e.answer is None), None)
        if entry and (answer.run, answer.index) == (self.run, entry.ticket.index):
            entry.content = read() if answer.has_chunk else None
            answer.void = answer.error is None and entry.content is None
            entry.snapshot, entry.arrived, entry.answer = None, next(self._clock), answer

    def head(self, worker: int, lane: Lane = "train") -> Open | None:
        line = self._lines[worker, lane]
        return line.open.get(line.floor)

    def ready(self, worker: int, lane: Lane = "train") -> Open | None:
        """The worker's next entry, if it has been answered."""
        entry = self.head(worker, lane)
        return entry if entry and entry.answer else None

    def take(self, entry: Open) -> Open:
        line = self._lines[entry.ticket.worker, entry.ticket.lane]
        if entry.ticket.job is None:
            self._owed.add(entry.ticket.worker)  # first, so that Ctrl-C cannot lose the permit
        del line.open[line.floor]
        line.floor += 1
        return entry

    def put_back(self, entry: Open) -> None:
        """Undoes `next_chunk`, if no permit has been returned since."""
        line = self._lines[entry.ticket.worker, "train"]
        line.floor -= 1
        line.open = {line.floor: entry} | line.open
        self._turn = (self._turn - 1) % self.workers

    def candidates(self) -> Iterable[int]:
        """The workers whose chunk could come next."""
        return (self._turn,) if self._strict else range(self.workers)

    def next_chunk(self) -> list[Open] | None:
        """Takes the chunk whose turn it is, if it has arrived."""
        ready = [entry for worker in self.candidates() if (entry := self._unvoided(worker))]
        if not ready:
            return None
        self._turn = (self._turn + 1) % self.workers
        return [self.take(min(ready, key=lambda entry: entry.arrived))]

    def next_rollout(self, absent: Iterable[int] = ()) -> list[Open] | None:
        """Takes each worker's chunk once all but the `absent` have one, or an error at once."""
        heads = {worker: self._unvoided(worker) for worker in range(self.workers)}
        ready = [entry for entry in heads.values() if entry]
        if failed := [entry for entry in ready if entry.content is None]:
            return [self.take(failed[0])]
        if ready and {worker for worker, entry in heads.items() if not entry} <= set(absent):
            return [self.take(entry) for entry in ready]
        return None

    def drop(self) -> None:
        """Lets go of all chunks and weights."""
        self._lines.clear()

    @property
    def owes(self) -> bool:
        return bool(self._owed)

    @property
    def in_flight(self) -> int:
        return sum(len(line.open) for (_, lane), line in self._lines.items() if lane == "train")

    def _unvoided(self, worker: int) -> Open | None:
        """A void answer costs its worker no turn: its permit just goes round again."""
        while (entry := self.ready(worker)) and entry.answer and entry.answer.void:
            self.take(entry)
        return entry
