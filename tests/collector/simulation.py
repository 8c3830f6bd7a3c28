"""The protocol's three state machines, joined by queues that a seeded scheduler drains."""

import random
from collections import deque
from dataclasses import dataclass
from itertools import count

import numpy as np
from msgspec.structs import replace

import pipeline as pl
from pipeline.collector.ledger import Ledger
from pipeline.stream.tickets import Tickets
from pipeline.wire import messages as m
from pipeline.wire.layout import allocate, pack
from pipeline.worker.outbox import Outbox

LAYOUT = (
    (("obs",), "int64", (2, 1)),
    (("final_obs",), "int64", (0,)),
    (("action",), "int64", (1, 1)),
    (("reward",), "float32", (1, 1)),
    *(((name,), "bool", (1, 1)) for name in ("terminated", "truncated", "valid", "cut")),
)
_, BODY = pack(allocate(LAYOUT))
ADDED = pack({("advantage",): np.zeros((1, 1), np.float32)})


@dataclass(frozen=True)
class Version:
    version: int

    @property
    def tensors(self):
        """Every other version has only new settings."""
        return [bytes([self.version // 2])]


class Connection:
    def __init__(self, peer):
        self.peer, self.up, self.down = peer, deque(), deque()


class Peer:
    """Keeps `Link`'s rule: say hello on each connection, and ignore all until that is answered."""

    def __init__(self, world, role, slot=None):
        self.world = world
        token = next(world.tokens)
        self.hello = m.Hello(m.PROTOCOL, role, token, terms=world.terms, slot=slot, claim=token + 1)
        self.connect()

    def connect(self):
        self.connection, self.welcomed = Connection(self), False
        self.world.connections.append(self.connection)
        self.hello.attempt += 1
        self.connection.up.append((replace(self.hello), ()))

    def send(self, message, body=()):
        if self.welcomed:
            self.connection.up.append((replace(message), body))

    def receive(self, message, body):
        assert not isinstance(message, m.Refusal), message.reason
        if isinstance(message, m.Welcome):
            self.welcomed = message.attempt == self.hello.attempt
            if self.welcomed:
                self.on_welcome()
        elif self.welcomed and isinstance(message, m.Weights):
            self.version, self.tensors = message.version, body or self.tensors
            assert self.tensors == Version(self.version).tensors
        elif self.welcomed:
            self.handle(message)

    def on_welcome(self):
        pass


class Worker(Peer):
    def __init__(self, world, slot):
        super().__init__(world, "worker", slot)
        self.outbox, self.made, self.sent = Outbox(), 0, []

    def handle(self, ticket):
        self.sent.append(self.outbox.answer(ticket, self.fill))
        self.send(*self.sent[-1])

    def fill(self, ticket):
        assert self.version == ticket.version
        taken = self.world.learner.tickets.head(ticket.worker)
        assert taken is None or ticket.index - taken.ticket.index <= self.world.prefetch
        self.made += 1
        answer = ticket.answer(layout=LAYOUT, incarnation=self.hello.token, sequence=self.made - 1)
        return answer, BODY


class Enricher(Peer):
    def handle(self, job):
        assert self.version == job.ticket.version
        self.send(m.Enriched(job.serial, job.ticket.answer(layout=ADDED[0])), ADDED[1])


class Learner(Peer):
    """Runs a program of "publish", "chunk" and "rollout"."""

    def __init__(self, world, program):
        super().__init__(world, "learner")
        self.tickets = Tickets(7, world.workers, world.prefetch, world.order == "strict", 0, "")
        self.program, self.published, self.trace = deque(program), Version(0), []
        self.stuck = False

    def on_welcome(self):
        self.sent = None
        for entry in self.tickets.unanswered():
            self.issue(entry)

    def issue(self, entry):
        if self.welcomed and (new := entry.snapshot) != self.sent:
            known, self.sent = self.sent and self.sent.tensors == new.tensors, new
            self.send(m.Weights(7, new.version), () if known else new.tensors)
        self.send(entry.ticket)

    def handle(self, message):
        if isinstance(message, m.Answer):
            self.tickets.accept(message, lambda: message)
            self.stuck = False

    def step(self):
        if self.program[0] == "publish":
            self.published = Version(self.published.version + 1)
            self.program.popleft()
            return
        for entry in self.tickets.renew(self.published):
            self.issue(entry)
        assert self.tickets.in_flight == self.world.workers * (self.world.prefetch + 1)
        whole = self.program[0] == "rollout"
        taken = self.tickets.next_rollout() if whole else self.tickets.next_chunk()
        self.stuck = not (taken or self.tickets.owes)
        if taken:
            self.trace.append((self.program.popleft(), taken))


class World:
    def __init__(self, seed, program, workers, enrichers, prefetch, order, faults):
        self.random, self.tokens = random.Random(seed), count()
        self.workers, self.prefetch, self.order, self.faults = workers, prefetch, order, faults
        options = {"workers": workers, "enrichers": enrichers, "prefetch": prefetch, "order": order}
        self.terms = pl.Spec("Toy", horizon=1, enrich=print, **options).terms()
        self.ledger, self.connections = Ledger(self.terms), []
        self.learner = Learner(self, program)
        self.crew = [Worker(self, slot) for slot in range(workers)]
        self.crew += [Enricher(self, "enricher") for _ in range(enrichers)]

    def run(self):
        """The learner's reads. Fails if the run stops before its program does."""
        faults = self.faults
        while self.learner.program:
            if faults and self.random.random() < 0.04:
                faults -= 1
                self.random.choice([self.death, self.crash, self.disconnect, self.duplicate])()
            moves = [(self.to_peer, c) for c in self.connections if c.down and c.peer]
            moves += [(self.to_collector, c) for c in self.connections if c.up or not c.peer]
            moves += [] if self.learner.stuck else [(Learner.step, self.learner)]
            assert moves, "deadlock"
            move, argument = self.random.choice(moves)
            move(argument)
        return self.learner.trace

    def to_peer(self, connection):
        connection.peer.receive(*connection.down.popleft())

    def to_collector(self, connection):
        if connection.up:
            sends = self.ledger.receive(connection, *connection.up.popleft())
        else:  # the collector notices, some time after the fact
            self.connections.remove(connection)
            sends = self.ledger.lose(connection)
        for peer, message, body in sends:
            peer.down.append((replace(message), body))

    def cut(self, peer):
        """Of what the peer had sent, only some still arrives."""
        up, peer.connection.peer = peer.connection.up, None
        for _ in range(self.random.randint(0, len(up))):
            up.pop()

    def kill(self, peer):
        self.cut(peer)
        is_worker = isinstance(peer, Worker)
        new = Worker(self, peer.hello.slot) if is_worker else Enricher(self, "enricher")
        self.crew[self.crew.index(peer)] = new

    def death(self):
        self.kill(self.random.choice(self.crew))

    def disconnect(self):
        peer = self.random.choice([self.learner, *self.crew])
        self.cut(peer)
        peer.connect()

    def crash(self):
        self.ledger, self.connections = Ledger(self.terms), []
        for peer in (self.learner, *self.crew):
            peer.connect()

    def duplicate(self):
        worker = self.random.choice(self.crew[: self.workers])
        if worker.sent:
            worker.send(*self.random.choice(worker.sent))
