"""The whole protocol, under seeded schedules of deliveries and faults."""

import random

import pytest

from tests.collector.simulation import ADDED, LAYOUT, World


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
                tickets = [entry.ticket for _, entries in trace for entry in entries]
                versions = [(t.worker, t.index, t.version) for t in tickets]
                assert traces.setdefault(seed // 4, versions) == versions
        except AssertionError as error:
            error.add_note(f"schedule {seed}: {options}")
            raise


def test_without_prefetch_rollouts_are_on_policy():
    trace = World(0, ["rollout", "publish"] * 5, 3, 1, 0, "strict", faults=0).run()
    versions = [{entry.ticket.version for entry in entries} for _, entries in trace]
    assert versions == [{0}, {1}, {2}, {3}, {4}]
