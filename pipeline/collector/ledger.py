"""Ordering and flow control, as a state machine: messages in, messages out, no I/O and no clock.

Invariants:

- Each worker has a semaphore of `prefetch + 1` permits per lane. A ticket takes one when it is
  issued, and gives it back when the learner's `floor` passes it.
- A worker's answers reach the learner in the order of their tickets, each once per connection.
- Every undelivered ticket is with the current holder of its slot, or answered by it. When the
  holder changes, its undelivered answers are dropped, so that two holders' chunks never interleave.
- A ticket goes out after its weights, and these go to each peer once for each run of tickets.
- Nothing here outlives the learner's connection. The learner replays its open tickets and workers
  resend what they kept, which is also all that a new collector needs.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from msgspec.structs import replace

from pipeline.collector.members import Member, Members, Peer
from pipeline.data.errors import BadMessage, Refused
from pipeline.data.schema import Schema, differences
from pipeline.data.spec import MAX_WORKERS
from pipeline.wire import messages as m
from pipeline.wire.codec import Body
from pipeline.wire.layout import check_fit, chunk_schema, full_layout


class Send(NamedTuple):
    peer: Peer
    message: m.Message
    body: Body = ()


class _Version(NamedTuple):
    header: m.Weights
    body: Body
    #: Names the body, which versions that differ only in settings share.
    tensors: int


@dataclass(eq=False)
class _Entry:
    """A ticket that has been issued and whose answer has not been delivered."""

    ticket: m.Ticket
    weights: _Version
    answer: m.Answer | None = None
    body: Body = ()
    ready: bool = False


@dataclass
class _Line:
    """One worker's tickets in one lane."""

    entries: deque[_Entry] = field(default_factory=deque)
    issued: int = 0
    floor: int = 0

    def acquire(self, ticket: m.Ticket, permits: int) -> None:
        if ticket.index < self.issued or not 0 <= ticket.index - ticket.floor < permits:
            raise BadMessage(f"Ticket {ticket.index} of worker {ticket.worker} has no permit.")
        if len(self.entries) >= permits:
            raise BadMessage(f"A permit of worker {ticket.worker} came back before its chunk left.")
        self.issued, self.floor = ticket.index + 1, ticket.floor


class Ledger:
    def __init__(self, terms: dict[str, Any]) -> None:
        self.members = Members(terms)
        #: Messages that were malformed, unticketed or from a stranger, and peers turned away.
        self.refused = 0
        self.stopped = False
        self._terms = terms
        self._out: list[Send] = []
        self._idle: deque[Member] = deque()
        self._enriching: dict[Member, tuple[int, _Entry]] = {}
        self._serials = count()
        self._forget_run()

    def _forget_run(self) -> None:
        self._lines: dict[tuple[int, m.Lane], _Line] = {}
        self._backlog: deque[_Entry] = deque()
        self._weights: _Version | None = None
        self._newest_version = 0
        self._schema: Schema | None = None
        self._figures: dict[str, Any] = {}

    def receive(self, peer: Peer, message: m.Message, body: Body = ()) -> list[Send]:
        if self.stopped:
            return [Send(peer, m.Stop())] if isinstance(message, m.Hello) else []
        member = self.members.by_peer.get(peer)
        try:
            if isinstance(message, m.Hello):
                self._on_hello(peer, message)
            elif member is None:
                self.refused += 1  # probably queued for an earlier collector; a hello will follow
            else:
                self._dispatch(member, message, body)
        except (BadMessage, Refused) as error:
            self._expel(peer, str(error))
        return self._flush()

    def refuse(self, peer: Peer, reason: str) -> list[Send]:
        """A peer sent something that could not be decoded."""
        self._expel(peer, reason)
        return self._flush()

    def lose(self, peer: Peer) -> list[Send]:
        """A connection has ended."""
        self._remove(peer)
        return self._flush()

    def _dispatch(self, member: Member, message: m.Message, body: Body) -> None:
        match member.hello.role, message:
            case "worker", m.Answer() as answer:
                self._on_answer(member, answer, body)
            case "learner", m.Ticket() as ticket:
                self._on_ticket(ticket)
            case "learner", m.Weights() as weights:
                self._on_weights(weights, body)
            case "enricher", m.Enriched() as enriched:
                self._on_enriched(member, enriched, body)
            case "learner", m.Report() as report:
                self._figures = report.figures
            case "observer", m.Report():
                self._out.append(Send(member.peer, m.Report(self._status())))
            case "learner", m.Stop():
                self.stopped = True
                self._out += [Send(peer, message) for peer in self.members.by_peer]
            case role, _:
                raise BadMessage(f"A {role} may not send {type(message).__name__}.")

    # Coming and going

    def _on_hello(self, peer: Peer, hello: m.Hello) -> None:
        self._remove(peer)
        schema = self._schema_of(hello.layout) if hello.layout else None
        member, holder = self.members.seat(peer, hello)
        if holder is not None and holder.hello.token == hello.token:
            if holder.hello.attempt > hello.attempt:
                return  # late, from a connection that its sender has abandoned
            self._remove(holder.peer)
        elif holder is not None:
            self._expel(holder.peer, f"another {hello.role} has taken over.")
        self.members.add(member)
        self._out.append(Send(peer, m.Welcome(hello.attempt, member.slot)))
        if hello.role == "learner":
            self._schema = schema
        elif hello.role == "enricher":
            self._idle.append(member)
        elif hello.role == "worker":
            for line in self._lines_of(member.slot):
                for entry in line.entries:
                    self._send_with_weights(member, entry, self._reissued(entry.ticket))
        self._announce(member)

    def _expel(self, peer: Peer, reason: str) -> None:
        self.refused += 1
        self._out.append(Send(peer, m.Refusal(reason[:2000])))
        self._remove(peer)

    def _remove(self, peer: Peer) -> None:
        member = self.members.by_peer.get(peer)
        if member is None:
            return
        self.members.remove(member)
        if member.hello.role == "learner":
            self._forget_run()
        elif member.hello.role == "worker":
            for line in self._lines_of(member.slot):
                line.entries = deque(_Entry(e.ticket, e.weights) for e in line.entries)
            self._backlog = deque(filter(self._is_open, self._backlog))
        elif member in self._enriching:
            _, entry = self._enriching.pop(member)
            if self._is_open(entry):
                self._backlog.appendleft(entry)
        elif member in self._idle:
            self._idle.remove(member)
        self._announce(member)

    def _announce(self, changed: Member) -> None:
        if self.members.learner and changed.hello.role != "observer":
            self._out.append(Send(self.members.learner.peer, self.members.roster()))

    # A ticket's life

    def _on_weights(self, header: m.Weights, body: Body) -> None:
        if body or self._weights is None:
            self._weights = _Version(header, body, next(self._serials))
        else:
            self._weights = self._weights._replace(header=header)

    def _on_ticket(self, ticket: m.Ticket) -> None:
        weights, named = self._weights, (ticket.run, ticket.version)
        if weights is None or (weights.header.run, weights.header.version) != named:
            raise BadMessage(f"A ticket names version {ticket.version}, which was not just sent.")
        if ticket.worker >= MAX_WORKERS:
            raise BadMessage(f"There is no worker {ticket.worker}.")
        line = self._lines.get((ticket.worker, ticket.lane))
        if line is None:
            line = self._lines[ticket.worker, ticket.lane] = _Line()
        line.acquire(ticket, self._terms["prefetch"] + 1)
        line.entries.append(_Entry(ticket, weights))
        self._newest_version = max(self._newest_version, ticket.version)
        if worker := self.members.worker(ticket.worker):
            self._send_with_weights(worker, line.entries[-1], ticket)

    def _on_answer(self, worker: Member, answer: m.Answer, body: Body) -> None:
        line = self._lines.get((worker.slot, answer.lane))
        entry = line and next((e for e in line.entries if e.answer is None), None)
        named = (answer.run, answer.worker, answer.index)
        if not entry or named != (entry.ticket.run, entry.ticket.worker, entry.ticket.index):
            self.refused += 1  # a late duplicate, or never asked for
            return
        check_fit(answer.layout, sum(map(len, body)))
        entry.answer, entry.body = answer, body
        if answer.has_chunk and answer.lane == "train" and self._terms["enrichers"]:
            self._check_schema(answer, roots=("obs", "action"))
            self._backlog.append(entry)
        else:
            self._complete(entry)

    def _on_enriched(self, enricher: Member, message: m.Enriched, body: Body) -> None:
        serial, entry = self._enriching.get(enricher, (None, None))
        if entry is None or serial != message.serial:
            self.refused += 1
            return
        added = message.answer
        check_fit(added.layout, sum(map(len, body)))
        assert entry.answer is not None
        answer = replace(
            entry.answer,
            layout=entry.answer.layout + added.layout,
            seconds=entry.answer.seconds | added.seconds,
            restarts=entry.answer.restarts + added.restarts,
            error=added.error,
            void=added.void,
        )
        self._schema_of(full_layout(answer))
        del self._enriching[enricher]
        self._idle.append(enricher)
        if self._is_open(entry):
            entry.answer, entry.body = answer, [*entry.body, *body]
            self._complete(entry)

    def _complete(self, entry: _Entry) -> None:
        """Delivers whatever this entry was holding up."""
        answer, learner = entry.answer, self.members.learner
        assert answer is not None and learner is not None
        if answer.has_chunk and answer.lane == "train":
            try:
                self._check_schema(answer)
            except BadMessage as error:
                worker = self.members.workers[answer.worker]
                assert worker is not None
                return self._expel(worker.peer, str(error))
        entry.ready = True
        entries = self._lines[answer.worker, answer.lane].entries
        while entries and entries[0].ready:
            done = entries.popleft()
            assert done.answer is not None
            self._out.append(Send(learner.peer, done.answer, done.body))

    def _flush(self) -> list[Send]:
        while self._backlog and self._idle:
            entry, enricher = self._backlog.popleft(), self._idle.popleft()
            serial = next(self._serials)
            assert entry.answer is not None
            self._enriching[enricher] = (serial, entry)
            job = m.Enrich(serial, entry.ticket, entry.answer)
            self._send_with_weights(enricher, entry, job, entry.body)
        out, self._out = self._out, []
        return out

    # Helpers

    def _send_with_weights(
        self, member: Member, entry: _Entry, message: m.Message, body: Body = ()
    ) -> None:
        version, (header, weights, tensors) = (
            (entry.ticket.run, entry.ticket.version),
            entry.weights,
        )
        if member.version != version:
            self._out.append(
                Send(member.peer, header, () if member.tensors == tensors else weights)
            )
            member.version, member.tensors = version, tensors
        self._out.append(Send(member.peer, message, body))

    def _reissued(self, ticket: m.Ticket) -> m.Ticket:
        """In arrival order, nothing bounds how far the run has gone on without this slot."""
        free = self._terms["order"] == "arrival" and ticket.lane == "train"
        return replace(ticket, outdated=free and ticket.version < self._newest_version)

    def _lines_of(self, slot: int) -> list[_Line]:
        return [self._lines[slot, lane] for lane in m.LANES if (slot, lane) in self._lines]

    def _is_open(self, entry: _Entry) -> bool:
        line = self._lines.get((entry.ticket.worker, entry.ticket.lane))
        return line is not None and entry in line.entries

    def _schema_of(self, layout: m.Layout) -> Schema:
        return chunk_schema(layout, self._terms["horizon"], self._terms["frame_stack"])

    def _check_schema(self, answer: m.Answer, roots: tuple[str, ...] = ()) -> None:
        """A run's first whole chunk sets its columns. With `roots`, only those are compared."""
        found, expected = self._schema_of(full_layout(answer)), self._schema
        if expected is None:
            self._schema = None if roots else found
            return
        if roots:
            found = {path: leaf for path, leaf in found.items() if path[0] in roots}
            expected = {path: leaf for path, leaf in expected.items() if path[0] in roots}
        if found != expected:
            raise BadMessage(f"in its chunk, {differences(found, expected, 'earlier ones')}.")

    def _status(self) -> dict[str, Any]:
        roster = self.members.roster()
        lines = [line for (_, lane), line in self._lines.items() if lane == "train"]
        return {
            **self._figures,
            "learner_connected": self.members.learner is not None,
            "worker_pids": roster.workers,
            "enrichers": roster.enrichers,
            "permits_in_use": sum(line.issued - line.floor for line in lines),
            "permits": len(roster.workers) * (self._terms["prefetch"] + 1),
            "refused": self.refused,
        }
