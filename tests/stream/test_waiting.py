"""What happens while the learner waits for a worker, or the workers for the learner."""

import asyncio
import multiprocessing
import os
import threading
import time
from functools import partial
from itertools import islice

import pytest

import pipeline as pl
from tests.helpers import eventually
from tests.toys import SMALL, Counter, Trail


def test_a_stalled_learner_stops_the_workers_and_loses_nothing(tmp_path):
    def count(env):
        with open(tmp_path / "steps", "ab") as file:
            file.write(b".")

    with pl.Pipeline(partial(Counter, on_step=count), prefetch=2, step_timeout=1, **SMALL) as pipe:
        trail = Trail()
        trail.check(next(pipe))
        eventually(lambda: (tmp_path / "steps").stat().st_size == 2 * 3 * 8)
        time.sleep(10)
        assert (tmp_path / "steps").stat().st_size == 2 * 3 * 8
        for chunk in islice(pipe, 50):
            trail.check(chunk)
            assert pipe.stats().in_flight <= 6
        assert pipe.stats().restarts == 0


def gated(path):
    """Worker 1 does not step until the file exists."""

    def wait(env):
        while pl.context().worker == 1 and not os.path.exists(path):
            time.sleep(0.01)

    return partial(Counter, on_step=wait)


def test_a_timeout_or_a_cancellation_names_the_worker_and_loses_nothing(tmp_path):
    async def main(pipe, trail):
        trail.check(pipe.next())  # blocking reads work inside a running loop too
        with pytest.raises(TimeoutError, match=r"Waited 0.3 s for worker 1"):
            pipe.next(timeout=0.3)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(pipe), 0.3)
        asyncio.get_running_loop().call_later(0.2, (tmp_path / "go").touch)
        return [trail.check(chunk).index async for chunk in pipe]

    with pl.Pipeline(gated(tmp_path / "go"), total_steps=80, **SMALL) as pipe:
        assert asyncio.run(main(pipe, Trail())) == list(range(1, 10))


def test_in_arrival_order_a_slow_worker_holds_no_one_up(tmp_path):
    with pl.Pipeline(gated(tmp_path / "go"), order="arrival", **SMALL) as pipe:
        trail = Trail()
        assert {trail.check(chunk).worker for chunk in islice(pipe, 10)} == {0}
        (tmp_path / "go").touch()
        assert trail.check(next(pipe.rollouts())).steps == 16
        eventually(lambda: trail.check(next(pipe)).worker == 1)


def test_another_thread_can_close_a_blocked_stream(tmp_path):
    pipe = pl.Pipeline(gated(tmp_path / "never"), **SMALL)
    next(pipe)
    closer = threading.Timer(0.3, pipe.close)
    closer.start()
    with pytest.raises(RuntimeError, match="closed"):
        next(pipe)
    closer.join()


def test_another_task_can_close_a_waiting_stream(tmp_path):
    async def main(pipe):
        await anext(pipe)
        asyncio.get_running_loop().call_later(0.3, pipe.close)
        with pytest.raises(RuntimeError, match="closed"):
            await anext(pipe)

    asyncio.run(main(pl.Pipeline(gated(tmp_path / "never"), **SMALL)))


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_fork_is_told_that_the_stream_is_not_its_own():
    def read():
        with pytest.raises(RuntimeError, match="cannot be used in a fork"):
            pipe.next(timeout=1)

    with pl.Pipeline(Counter, **SMALL) as pipe:
        child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
        child.start()
        child.join(30)
        assert child.exitcode == 0 and next(pipe).index == 0
