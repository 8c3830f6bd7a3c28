import subprocess
import sys

import pipeline as pl
from pipeline.stream.crew import Crew
from pipeline.wire import messages as m
from tests.collector.simulation import LAYOUT
from tests.collector.table import Table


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
    sends = table.ticket(0, 0) + table.ticket(0, 1)
    assert kinds(sends) == [("a", "Weights"), ("a", "Ticket"), ("a", "Ticket")]


def test_a_version_with_only_new_settings_takes_its_tensors_only_to_those_who_lack_them():
    table, bodies = Table(), []
    table.join("a"), table.join("b")
    for version, body, worker, index in [(1, [b"x"], 0, 0), (2, [], 0, 1), (3, [], 1, 0)]:
        table.ledger.receive("learner", m.Weights(7, version), body)
        weights, _ = table.ledger.receive("learner", m.Ticket(7, worker, index, 0, version, 0))
        bodies.append(weights.body)
    assert bodies == [[b"x"], (), [b"x"]]


def test_a_ticket_needs_a_permit():
    table = Table(prefetch=0)
    table.ticket(0, 0)
    assert "no permit" in table.ticket(0, 1)[0].message.reason


def test_bad_answers_are_counted_and_harm_no_one_else():
    table = Table()
    for worker, peer in enumerate("ab"):
        table.join(peer)
        table.ticket(worker, 0)
    assert table.answer("b", 0, 0) == []
    assert table.answer("b", 1, 5) == []
    assert table.answer("stranger", 0, 0) == []
    assert kinds(table.answer("a", 0, 0)) == [("learner", "Answer")]
    other = tuple(
        (p, "float64" if p == ("action",) else dtype, shape) for p, dtype, shape in LAYOUT
    )
    refusal = table.answer("b", 1, 0, other)[0].message
    assert "action is float64[], but in earlier ones it is int64[]" in refusal.reason
    assert ("c", "Ticket") in kinds(table.join("c"))
    assert "need" in table.answer("c", 1, 0, body=[b"short"])[0].message.reason
    assert table.ledger.refused == 5


def test_a_new_learner_hears_which_workers_have_left_and_are_not_yet_to_come():
    table = Table(workers=3, order="arrival")
    table.join("a"), table.join("b"), table.join("extra", slot=4)
    table.ledger.lose("a")
    roster = table.join("successor", "learner", claim=1)[-1].message
    crew = Crew(pl.Spec("Toy", workers=3, order="arrival"))
    crew.update(roster)
    assert crew.excused() == [0, 3]


def test_the_collector_imports_no_torch():
    code = "import sys, pipeline as pl; pl.Collector; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
