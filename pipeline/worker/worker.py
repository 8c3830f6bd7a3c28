"""The worker process."""

from contextlib import ExitStack
from functools import partial
from time import perf_counter

from msgspec.structs import replace

from pipeline.data.schema import Columns
from pipeline.policy.enriching import enrich
from pipeline.policy.pulse import RESTARTS, Pulse
from pipeline.policy.randomness import Use, seeds
from pipeline.policy.usercode import UserCode, hosting
from pipeline.policy.versions import LoadedPolicy, Settings
from pipeline.wire import segments
from pipeline.wire.codec import Body
from pipeline.wire.component import Component
from pipeline.wire.layout import allocate, full_layout, join, pack, size_of
from pipeline.wire.link import new_token
from pipeline.wire.messages import Handle, Job, Message, Ticket, Weights
from pipeline.worker.envs.base import Envs
from pipeline.worker.envs.build import open_envs
from pipeline.worker.evaluation import evaluate
from pipeline.worker.outbox import Outbox, Reply
from pipeline.worker.runner import Runner


class Worker(Component):
    """Steps the spec's environments under its policy, and makes one chunk for each ticket."""

    def run(self, *, slot: int | None = None, pulse: Pulse | None = None) -> None:
        """Serves one learner after another, until a stream reaches its `total_steps`.

        It takes a vacant slot or, given `slot`, replaces whoever holds that one. It takes over the
        process: its random state and torch's threads. Raises `Refused` if the collector turns it
        away. A supervisor passes the `pulse` that it watches.
        """
        host = segments.host_on(self.endpoint)
        with hosting(self.spec, "worker", pulse) as new_code:
            self._serve("worker", slot, lambda first: _Run(new_code(first), host))


class _Run:
    def __init__(self, code: UserCode, host: str) -> None:
        self._code, self._spec, self._host = code, code.spec, host
        self._outbox = Outbox()
        self._segments = segments.Writer(code.spec.prefetch)
        self._closing = ExitStack()
        self._envs: Envs | None = None
        self._epoch: int | None = None
        self._failure: str | None = None
        #: Those of the latest chunk.
        self._settings: Settings = {}
        self._rested = perf_counter()

    def handle(self, message: Message, body: Body) -> Reply | None:
        if isinstance(message, Weights):
            tensors = join(body) if body else None
            self._code.receive(message.version, tensors, message.settings, message.training)
        elif isinstance(message, Ticket):
            answer, body = self._outbox.answer(message, self._fill)
            if answer.shared and not message.host:  # the learner could not open it
                body = [self._segments.body_of(answer.shared), *body]
                answer = replace(answer, layout=full_layout(answer), shared=None)
            return answer, body
        return None

    def close(self) -> None:
        self._start_over()
        self._segments.close()

    def _start_over(self) -> None:
        self._envs = self._epoch = None
        self._closing.close()

    def _fill(self, ticket: Ticket) -> Reply:
        if job := ticket.job:
            work = partial(self._evaluate, ticket, job)
            outcome = self._code.attempt(job.worker, work, lambda: None, evaluating=True)
        elif self._failure is None:
            work = partial(self._roll_out, ticket)
            outcome = self._code.attempt(ticket.worker, work, self._start_over)
            self._failure = outcome.error
        else:
            return ticket.answer(error=self._failure), ()
        answer, body = outcome.result or (ticket.answer(error=outcome.error), ())
        answer.restarts = outcome.restarts
        return answer, body

    def _evaluate(self, ticket: Ticket, job: Job) -> Reply:
        columns, ignored = evaluate(self._code, job, ticket.seed, self._settings)
        layout, body = pack(columns)
        return ticket.answer(layout=layout, ignored=ignored), body

    def _roll_out(self, ticket: Ticket) -> Reply:
        spec, waited = self._spec, perf_counter() - self._rested
        loaded = self._prepare(ticket)
        runner, (shared, storage) = self._runner, self._storage(ticket)
        tape = runner.begin(storage)
        for t in range(spec.horizon):
            runner.step(tape, t)
        part = runner.finish(tape, spec.horizon, ticket.worker)
        columns = part.to_wire()
        seconds = {"environment": runner.stepping, "policy": runner.acting, "waiting": waited}
        if shared:
            columns = {path: array for path, array in columns.items() if path not in storage}
        if spec.enrichments and not spec.enrichers:
            started = perf_counter()
            columns |= enrich(loaded, part, ticket.seed, ticket.age)
            seconds["enricher"] = perf_counter() - started
        layout, body = pack(columns)
        answer = ticket.answer(layout=layout, shared=shared, seconds=seconds)
        answer.incarnation, answer.sequence = self._incarnation, self._sequence
        answer.ignored = runner.ignored(self._code.settings)
        self._sequence += 1
        self._rested = perf_counter()
        return answer, body

    def _prepare(self, ticket: Ticket) -> LoadedPolicy:
        """Brings the policy and the environments to the state that the ticket names."""
        code, spec = self._code, self._spec
        # A successor starts at a later ticket or after more restarts, so it repeats nothing.
        key = (ticket.worker, ticket.age, 0 if self._envs else code.pulse.cells[RESTARTS])
        if self._envs is None:
            code.start_afresh()
            code.generators.seed(seeds(ticket.seed, Use.BUILDING, *key)[0])
            opening = open_envs(spec, spec.envs_per_worker, code.pulse)
            self._envs = self._closing.enter_context(opening)
        if ticket.epoch != self._epoch:
            code.reseed(ticket.seed, Use.ACTING, key)
        loaded = code.policy()
        self._envs.configure(code.settings)
        self._settings = code.settings
        if self._epoch is None:
            self._runner = Runner(self._envs, loaded)
        if ticket.epoch != self._epoch:
            self._runner.reset(ticket.seed, Use.ACTING, key)
            self._epoch, self._incarnation, self._sequence = ticket.epoch, new_token(), 0
        return loaded

    def _storage(self, ticket: Ticket) -> tuple[Handle | None, Columns]:
        """Room for a chunk: shared with the learner if it is large and the learner is near."""
        layout = self._runner.layout(self._spec.horizon)
        near = ticket.host and ticket.host == self._host
        if near and size_of(layout) >= segments.MIN_BYTES:
            return self._segments.take(layout, ticket)
        return None, allocate(layout)
