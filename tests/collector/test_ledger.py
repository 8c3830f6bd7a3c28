import random
import subprocess
import sys

import pytest

import pipeline as pl
from pipeline.collector.ledger import Ledger
from pipeline.wire import messages as m
from tests.collector.simulation import ADDED, BODY, LAYOUT, World


def scenario(seed):
    rng = random.Random(seed)
    reads = rng.choice([["chunk"], ["rollout"], ["chunk", "rollout"]])
    return {
        "program": [rng.choice([*reads, *reads, "publish"]) for _ in range(14)],
        "workers": rng.randint(1, 4),
        "enrichers": rng.randint(0, 3),
        "prefetch": rng.randint(0, 3),
        "order": rng.choice(["strict", "arrival"]),
    }


def check(trace, workers, enrichers, order, **_):
    latest, turn = {}, 0
    for read, entries in trace:
        senders = [entry.ticket.worker for entry in entries]
        if read == "rollout":
            assert senders == list(range(workers))
        elif order == "strict":
            assert senders == [turn % workers]
            turn += 1
        for entry in entries:
            answer = entry.answer
            assert answer.layout == LAYOUT + (ADDED[0] if enrichers else ())
            index, incarnation, sequence = latest.get(answer.worker, (-1, -1, -1))
            assert answer.index > index
            assert answer.incarnation >= incarnation
            assert answer.sequence == (sequence + 1 if answer.incarnation == incarnation else 0)
            latest[answer.worker] = (answer.index, answer.incarnation, answer.sequence)


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("faults", [0, 6])
def test_no_schedule_deadlocks_skips_repeats_or_exceeds_the_bound(faults, pytestconfig):
    traces = {}
    for seed in range(pytestconfig.getoption("schedules")):
        options = scenario(seed // 4)
        try:
            trace = World(seed, **options, faults=faults).run()
            check(trace, **options)
            if not faults and (options["order"] == "strict" or "chunk" not in options["program"]):
                versions = [
                    (e.ticket.worker, e.ticket.index, e.ticket.version)
                    for _, es in trace
                    for e in es
                ]
                assert traces.setdefault(seed // 4, versions) == versions
        except AssertionError as error:
            error.add_note(f"schedule {seed}: {options}")
            raise


def test_without_prefetch_rollouts_are_on_policy():
    trace = World(0, ["rollout", "publish"] * 5, 3, 1, 0, "strict", faults=0).run()
    assert [{e.ticket.version for e in entries} for _, entries in trace] == [
        {0},
        {1},
        {2},
        {3},
        {4},
    ]


class Table:
    """A ledger with a learner, to which tests add peers."""

    def __init__(self, **options):
        self.terms = pl.Spec("Toy", horizon=1, **options).terms()
        self.ledger = Ledger(self.terms)
        self.join("learner", "learner")
        self.ledger.receive("learner", m.Weights(7, 0))

    def join(self, peer, role="worker", **fields):
        fields = {"protocol": m.PROTOCOL, "terms": self.terms, **fields}
        return self.ledger.receive(peer, m.Hello(role=role, token=hash(peer) % 2**60, **fields))

    def ticket(self, worker, index, floor=0):
        return self.ledger.receive("learner", m.Ticket(7, worker, index, floor, 0, 0))

    def answer(self, peer, worker, index, layout=LAYOUT, body=BODY):
        return self.ledger.receive(peer, m.Answer(7, worker, index, layout=layout), body)


def kinds(sends):
    return [(send.peer, type(send.message).__name__) for send in sends]


def test_the_handshake_names_the_difference():
    table = Table()
    (send,) = table.join("a", terms=table.terms | {"horizon": 9})
    assert "horizon is 9, but in the collector's it is 1" in send.message.reason
    (send,) = table.join("b", protocol=99)
    assert "protocol 99" in send.message.reason


def test_extra_workers_are_refused_only_in_strict_order():
    strict, arrival = Table(workers=1), Table(workers=1, order="arrival")
    for table in (strict, arrival):
        table.join("a")
    assert "slots are taken" in strict.join("b")[0].message.reason
    assert arrival.join("b")[0].message == m.Welcome(0, slot=1)


def test_a_claim_fences_the_holder_who_cannot_come_back():
    table = Table(workers=1)
    table.join("old")
    table.ticket(0, 0)
    sends = kinds(table.join("new", slot=0, claim=1))
    assert ("old", "Refusal") in sends and ("new", "Ticket") in sends
    assert table.answer("old", 0, 0) == []
    assert kinds(table.join("old", slot=0)) == [("old", "Refusal")]


def test_weights_travel_once_per_worker():
    table = Table(workers=1)
    table.join("a")
    assert kinds(table.ticket(0, 0) + table.ticket(0, 1)) == [
        ("a", "Weights"),
        ("a", "Ticket"),
        ("a", "Ticket"),
    ]


def test_a_ticket_needs_a_permit():
    table = Table(prefetch=0)
    table.ticket(0, 0)
    assert "no permit" in table.ticket(0, 1)[0].message.reason


def test_bad_answers_are_counted_and_harm_no_one_else():
    table = Table()
    for worker, peer in enumerate("ab"):
        table.join(peer)
        table.ticket(worker, 0)
    assert (
        table.answer("b", 0, 0) == table.answer("b", 1, 5) == table.answer("stranger", 0, 0) == []
    )
    assert kinds(table.answer("a", 0, 0)) == [("learner", "Answer")]
    other = tuple(
        (p, "float64" if p == ("action",) else dtype, shape) for p, dtype, shape in LAYOUT
    )
    refusal = table.answer("b", 1, 0, other)[0].message
    assert "action is float64[], but in earlier ones it is int64[]" in refusal.reason
    assert ("c", "Ticket") in kinds(table.join("c"))
    assert "need" in table.answer("c", 1, 0, body=[b"short"])[0].message.reason
    assert table.ledger.refused == 5


def test_the_collector_imports_no_torch():
    code = "import sys, pipeline as pl; pl.Collector; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
