"""How a real collector ends, and whom it lets in. Its peers are bare links, moved by hand."""

import pytest

from pipeline.wire import messages as m
from pipeline.wire.link import Link
from tests.cli.specs import lone
from tests.helpers import eventually


@pytest.fixture
def collector(python, endpoint):
    call = f"serve({lone.terms()!r}, [{endpoint!r}], insecure=False)"
    return lambda: python("-c", f"from pipeline.collector.server import serve; {call}")


@pytest.fixture
def join(endpoint):
    links = []

    def join(role, until=m.Welcome, claim=0):
        links.append(link := Link(endpoint, role, lone.terms(), insecure=False))
        link.hello.claim = claim
        hear(link, until)
        return link

    yield join
    for link in links:
        link.close()


def hear(link, kind):
    eventually(lambda: any(isinstance(message, kind) for message, _ in link.receive()))


def test_the_collector_stays_until_all_but_observers_have_left(collector, join):
    process = collector()
    worker, learner, _ = join("worker"), join("learner"), join("observer")
    with learner:
        learner.stop_run()
    join("worker", until=m.Stop)  # even a latecomer is told
    assert process.poll() is None
    with worker:
        hear(worker, m.Stop)
    assert process.wait(30) == 0


def test_a_stop_reaches_a_collector_that_was_replaced_after_the_last_read(collector, join):
    first, learner = collector(), join("learner")
    first.kill()
    first.wait()
    second = collector()
    join("observer")
    with learner:
        learner.stop_run()
    assert second.wait(30) == 0


def test_a_stop_that_no_collector_hears_is_given_up_with_a_warning(collector, join, caplog):
    process, learner = collector(), join("learner")
    process.kill()
    process.wait()
    learner.stop_run()
    assert "heard that the stream has ended" in caplog.text


def test_a_learner_that_has_gone_does_not_keep_out_one_with_a_slower_clock(collector, join):
    collector()
    observer = join("observer")
    join("learner", claim=2).close()
    for _ in range(5):  # the collector has surely seen it go by then
        observer.send(m.Report())
        hear(observer, m.Report)
    assert join("learner", claim=1).welcomed
