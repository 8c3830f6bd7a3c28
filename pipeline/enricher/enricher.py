"""The enricher process."""

from functools import partial
from importlib import import_module
from time import perf_counter

from pipeline.policy.enriching import enrich
from pipeline.policy.pulse import Pulse
from pipeline.policy.usercode import UserCode, hosting
from pipeline.wire import segments
from pipeline.wire.codec import Body
from pipeline.wire.component import Component
from pipeline.wire.layout import check_fit, join, pack
from pipeline.wire.messages import Answer, Enrich, Enriched, Message, Weights
from pipeline.wire.parts import read_part


class Enricher(Component):
    """Runs the spec's `enrich` on any worker's chunks, each with the weights that made it."""

    def run(self, *, pulse: Pulse | None = None) -> None:
        """Serves one learner after another, until a stream reaches its `total_steps`.

        It takes over the process: its random state and torch's threads. Raises `Refused` if the
        collector turns it away. A supervisor passes the `pulse` that it watches.
        """
        import_module("pipeline.policy.estimating")  # compiling must not count against step_timeout
        with hosting(self.spec, "enricher", pulse) as new_code:
            self._serve("enricher", None, lambda first: _Run(new_code(first)))


class _Run:
    def __init__(self, code: UserCode) -> None:
        self._code = code
        self._segments = segments.Reader(code.spec.prefetch)

    def handle(self, message: Message, body: Body) -> tuple[Message, Body] | None:
        if isinstance(message, Weights):
            tensors = join(body) if body else None
            self._code.receive(message.version, tensors, message.settings, message.training)
        elif isinstance(message, Enrich):
            ticket, work = message.ticket, partial(self._enrich, message, body)
            reply, restarts, error = self._code.attempt(
                ticket.worker, work, self._code.forget_policy
            )
            answer, added = reply or (ticket.answer(error=error), ())
            answer.restarts = restarts
            return Enriched(message.serial, answer), added
        return None

    def close(self) -> None:
        self._segments.close()

    def _enrich(self, job: Enrich, body: Body) -> tuple[Answer, Body]:
        started, code, ticket = perf_counter(), self._code, job.ticket
        if job.answer.shared and ticket.host != segments.host():
            raise ValueError(
                "Workers share memory with the learner, but this enricher is another user's or in "
                "another container. Run it beside them, or connect the workers by tcp."
            )
        check_fit(job.answer.layout, sum(map(len, body)))
        part = read_part(job.answer, join(body), code.spec, self._segments, keep=False)
        if part is None:
            return ticket.answer(void=True), ()
        loaded = code.policy()
        with code.pulse:
            layout, added = pack(enrich(loaded, part, ticket.seed, ticket.age))
        return ticket.answer(layout=layout, seconds={"enricher": perf_counter() - started}), added
