"""What the collector, workers and enrichers have in common."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from pipeline.data.spec import Spec
from pipeline.wire import sockets
from pipeline.wire.codec import Body
from pipeline.wire.link import Link
from pipeline.wire.messages import Message, Role, Weights


class Run(Protocol):
    """A worker's or an enricher's state in one learner's run."""

    def handle(self, message: Message, body: Body) -> tuple[Message, Body] | None: ...
    def close(self) -> None: ...


class Component:
    def __init__(self, spec: Spec, endpoint: str, *, insecure: bool = False) -> None:
        if not isinstance(spec, Spec):
            raise TypeError(f"{type(self).__name__} takes a pl.Spec, not {spec!r:.80}.")
        sockets.ipc_path(endpoint)
        self.spec, self.endpoint, self.insecure = spec, endpoint, insecure

    def _serve(self, role: Role, slot: int | None, new_run: Callable[[bool], Run]) -> None:
        """Answers the collector until it says to stop. `new_run` is told if it is the first."""
        with Link(self.endpoint, role, self.spec.terms(), self.insecure) as link:
            link.hello.slot, link.hello.claim = slot, 0 if slot is None else time.time_ns()
            _give_way()
            run, current = None, None
            try:
                for message, body in link.messages():
                    # Another learner, or our slot was taken while we were cut off.
                    if isinstance(message, Weights) and current != (message.run, link.hello.slot):
                        if run:
                            run.close()
                        run, current = new_run(run is None), (message.run, link.hello.slot)
                    if run and (reply := run.handle(message, body)):
                        link.send(*reply)
            finally:
                if run:
                    run.close()


def _give_way() -> None:
    """Keeps this thread, when a ticket wakes it, from displacing those that pass on other tickets.

    ZeroMQ's thread has started by now, and keeps its place.
    """
    with suppress(AttributeError, OSError):  # only Linux has such a policy
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
