"""The learner's connection: sends tickets, files answers, and waits."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import zmq

from pipeline.data.errors import BadMessage, Refused, WorkerError
from pipeline.data.locks import holding
from pipeline.data.spec import Spec
from pipeline.policy.randomness import of_this_rank
from pipeline.policy.versions import Snapshot
from pipeline.stream.crew import Crew
from pipeline.stream.tickets import Open, Tickets
from pipeline.wire import segments
from pipeline.wire.codec import Body
from pipeline.wire.layout import chunk_schema, full_layout
from pipeline.wire.link import PATIENCE, Link, new_token
from pipeline.wire.messages import ORIGIN, VIDEO, Answer, Message, Roster, Weights, Welcome
from pipeline.wire.parts import read_part

log = logging.getLogger("pipeline")

_SLICE = 0.1  # how soon a wait notices news that does not come over the socket


@dataclass
class Wait[T]:
    #: The result, or None if it is not there yet.
    attempt: Callable[[], T | None]
    #: The workers that could end the wait.
    awaited: Callable[[], Iterable[int]]
    timeout: float | None = None
    #: Follows the warning about a long wait.
    hint: str = ""
    since: float = field(default_factory=time.monotonic)
    patience: float = PATIENCE


class Session:
    """Works only when called: ZeroMQ's own thread receives while the learner trains."""

    def __init__(self, spec: Spec, endpoint: str, crew: Crew, insecure: bool) -> None:
        self.spec, self.crew, self.seed = spec, crew, of_this_rank(spec.seed)
        host, strict = segments.host_on(endpoint), spec.order == "strict"
        self.tickets = Tickets(new_token(), spec.workers, spec.prefetch, strict, self.seed, host)
        #: Whether the stream has reached its `total_steps`.
        self.finished = False
        self.restarts = 0
        self._link = Link(endpoint, "learner", spec.terms(), insecure)
        self._link.hello.claim = time.time_ns()
        self._segments = segments.Reader(spec.prefetch)
        #: The last version sent on this connection, and the one that its tensors were taken for.
        self._sent: tuple[int | None, int | None] = None, None
        self._warned_of: set[str] = set()
        #: Makes the error that every call now raises. A stored one would keep the stream alive.
        self._ended: Callable[[], Exception] | None = None
        self._lock = threading.RLock()  # only so that another thread can close
        self._pid = os.getpid()

    def send(self, entry: Open) -> None:
        if not self._link.welcomed:
            return  # it will be replayed
        snapshot: Snapshot = entry.snapshot
        if snapshot.version != self._sent[0]:
            run, version = self.tickets.run, snapshot.version
            weights = Weights(run, version, snapshot.settings, snapshot.training)
            self._link.send(weights, () if snapshot.origin == self._sent[1] else [snapshot.array()])
            self._sent = version, snapshot.origin
        self._link.send(entry.ticket)

    def tell(self, message: Message) -> None:
        self._link.send(message)

    def wait[T](self, wait: Wait[T]) -> T:
        while (result := self._try(wait, blocking=True)) is None:
            pass
        return result

    async def wait_async[T](self, wait: Wait[T]) -> T:
        await asyncio.sleep(0)  # other tasks get a turn even if chunks are always ready
        while (result := self._try(wait, blocking=False)) is None:
            with suppress(zmq.ZMQError):  # another task has closed the stream, as `_try` will say
                await self._link.wait_async(_SLICE)
        return result

    def settle(self, entry: Open) -> None:
        """Reports what happened in user code while this entry was being filled."""
        assert entry.answer is not None
        for report in entry.answer.restarts:
            self.restarts += 1
            log.warning("Restarted after an exception in %s", report)
        entry.answer.restarts = ()
        for name in entry.answer.ignored:
            if name not in self._warned_of:
                self._warned_of.add(name)
                log.warning(
                    "The setting %r has no effect in worker %d: no `configure` method of the "
                    "policy or the environments has such a parameter.",
                    name,
                    entry.answer.worker,
                )
        if entry.answer.error is not None:
            raise WorkerError(entry.answer.error)

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"The stream belongs to process {self._pid}, and cannot be used in a fork of it. "
                "Its workers already run in parallel: under a DataLoader, set num_workers=0."
            )
        if self._ended is not None:
            raise self._ended()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked copy owns nothing
        self._ended = partial(RuntimeError, "The stream is closed.")
        holding(self._lock, self._shut)

    def _shut(self) -> None:
        with closing(self.crew), closing(self._segments), self._link:
            self.tickets.drop()
            if self.finished and self.crew.standing:
                self._link.stop_run()

    def _try[T](self, wait: Wait[T], blocking: bool) -> T | None:
        self.check_open()
        return holding(self._lock, self._advance, wait, blocking)

    def _advance[T](self, wait: Wait[T], blocking: bool) -> T | None:
        self.check_open()
        try:
            self._segments.release()
            self._receive()
            if (result := wait.attempt()) is None or self.crew.failures:
                self._check_crew(wait, stuck=result is None)
            if result is None:
                seconds = self._check_time(wait)
                if blocking:
                    self._link.wait(seconds)
            return result
        except (WorkerError, Refused) as error:
            self._ended = partial(type(error), *error.args)
            raise
        except TimeoutError:
            raise
        except BaseException:
            self.check_open()  # a signal handler may have closed it
            self._link.reconnect()  # Ctrl-C may have cut a message short; ask for it again
            raise

    def _receive(self) -> None:
        for message, body in self._link.receive():
            if isinstance(message, Answer):
                try:
                    self.tickets.accept(message, partial(self._read, message, body))
                except PermissionError as error:
                    if self.tickets.stop_sharing():
                        log.warning("%s Chunks will take the socket, which is slower.", error)
                    return self._link.reconnect()  # the worker has kept the chunk
            elif isinstance(message, Roster):
                self.crew.update(message)
                self.tickets.widen(len(message.workers))
            elif isinstance(message, Welcome):
                self._sent = None, None
                for entry in self.tickets.unanswered():
                    self.send(entry)

    def _read(self, answer: Answer, body: Body) -> Any:
        if answer.lane == "train":
            self._link.hello.layout = self._link.hello.layout or full_layout(answer)
        else:
            try:
                layout = tuple(column for column in full_layout(answer) if column[0] != VIDEO)
                origin = chunk_schema(layout, None, self.spec.frame_stack).get(ORIGIN)
                if origin is None or origin.shape:
                    raise BadMessage(f"It needs a column {ORIGIN[0]!r} of one number a row.")
            except BadMessage as error:
                reason = f"worker {answer.worker} sent a bad evaluation: {error}"
                raise WorkerError(reason) from None
        return read_part(answer, body[0], self.spec, self._segments, keep=True)

    def _check_crew(self, wait: Wait[Any], stuck: bool) -> None:
        """A lost worker's chunks that have arrived are delivered before its error."""
        for slot, reason in list(self.crew.failures.items()):
            drained = slot is None or not self.tickets.ready(slot)
            if stuck and (drained or slot in list(wait.awaited())):
                raise WorkerError(reason)
            if drained and self.spec.order == "arrival":
                self._ended = partial(WorkerError, reason)  # others could keep the learner busy
        if stuck and self._link.welcomed:
            self.crew.check_vacancies(wait.awaited())

    def _check_time(self, wait: Wait[Any]) -> float:
        """How long to sleep before the next attempt."""
        waited = time.monotonic() - wait.since
        if wait.timeout is not None and waited >= wait.timeout:
            raise TimeoutError(f"Waited {wait.timeout:g} s for {self._describe(wait)}.")
        if waited > wait.patience:
            wait.patience *= 2
            awaited = self._describe(wait)
            log.warning("The learner has waited %.0f s for %s.%s", waited, awaited, wait.hint)
        return _SLICE if wait.timeout is None else min(_SLICE, wait.timeout - waited)

    def _describe(self, wait: Wait[Any]) -> str:
        awaited = list(wait.awaited())
        names = [
            f"worker {w}" + ("" if self.crew.present(w) else " (not connected)")
            for w in awaited[:8]
        ]
        text = ", ".join(names) + (f" and {len(awaited) - 8} more" if len(awaited) > 8 else "")
        if not self._link.welcomed:
            return f"the collector at {self._link.endpoint}, and through it {text or 'a worker'}"
        if self.spec.enrichers and self.spec.enrichments:
            return f"{text} or an enricher ({self.crew.roster.enrichers} connected)"
        return text or "a worker to connect"
