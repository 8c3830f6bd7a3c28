"""Ctrl-C can come at any moment. It must reach the user, and leave everything usable."""

import gc
import inspect
import signal
import sys
import threading
from itertools import count

import numpy as np
import pytest

import pipeline as pl
from tests.helpers import PROGRAMS, episode
from tests.toys import SMALL, TOTAL, Counter


def interrupted(call, moment):
    """Whether `call` got as far as that moment, of those at which Python handles signals."""
    moments = count()

    def watch(frame, event, _):
        resumes = frame.f_code.co_flags & inspect.CO_GENERATOR  # or is only being closed
        if (event == "c_return" or (event == "call" and not resumes)) and next(moments) == moment:
            raise KeyboardInterrupt

    gc.disable()  # or other tests' finalizers could run, and take the interrupt
    try:
        sys.setprofile(watch)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False


def at_every_moment(call, check):
    call()
    for moment in count():
        if not interrupted(call, moment):
            break
        check()
    assert moment > 20


@pytest.mark.parametrize("rollouts", [False, True])
def test_a_stream_goes_on_and_repeats_nothing(rollouts):
    latest = {}

    def check():
        for _ in range(2):
            chunk = pipe.next(timeout=20)
            total = chunk.tensors()["obs"][0, 0, TOTAL]
            assert total > latest.get(chunk.worker, -1)
            latest[chunk.worker] = total

    with pl.Pipeline(Counter, prefetch=0, **SMALL) as pipe:
        at_every_moment(lambda: next(pipe.rollouts() if rollouts else pipe), check)
        assert len(latest) == 2 and pipe.stats().restarts == 0
        closer = threading.Thread(target=pipe.close, daemon=True)
        closer.start()
        closer.join(20)
        assert not closer.is_alive()


@pytest.mark.parametrize("shared", [False, True])
def test_a_buffer_stays_whole(shared):
    buffer = pl.ReplayBuffer(10, priority=pl.Prioritized(), window=(1, 1), shared=shared)
    obs, flags = np.arange(4.0).reshape(4, 1), np.zeros((4, 1), bool)
    chunk = pl.Chunk.from_arrays(
        obs=obs, action=obs, reward=obs, next_obs=obs + 1, terminated=flags, truncated=flags
    )
    steps = count()

    def use():
        buffer.add(chunk)
        x = float(next(steps))
        buffer.add_step(
            obs=x, action=x, reward=x, next_obs=x + 1, terminated=False, truncated=False
        )
        buffer.update_priorities(buffer.sample(2)["id"], [1, 2])

    def check():
        for batch in (buffer.all(), buffer.sample(20)):
            obs, mask = batch["obs"], batch["mask"]
            assert (obs == batch["action"]).all() and (obs == batch["reward"]).all()
            assert (batch["next_obs"] == obs + mask).all()
            assert (obs[:, 1:] == obs[:, :-1] + 1)[mask[:, 1:]].all()

    at_every_moment(use, check)


@pytest.mark.parametrize("stride", [1, 2])
def test_single_steps_that_were_given_an_id_are_kept_once(stride):
    buffer, given, steps = pl.ReplayBuffer(100_000), {}, count(step=stride)

    def add():
        x = next(steps)
        obs, next_obs = ({"a": at, "b": -at} for at in (x, x + 1))
        (id,) = buffer.add_step(
            obs=obs, action=x, reward=0, next_obs=next_obs, terminated=False, truncated=False
        )
        assert given.setdefault(id, x) == x

    at_every_moment(lambda: (add(), buffer.sample(1), add(), buffer.ids), add)
    rows = buffer.all()
    x = rows["action"]
    assert x[list(given)].tolist() == list(given.values()) and (x.diff() > 0).all()
    for side, expected in (("obs", x), ("next_obs", x + 1)):
        assert (rows[side]["a"] == expected).all() and (rows[side]["b"] == -expected).all()


def test_a_signal_handler_that_interrupts_a_buffer_cannot_use_it():
    class Interrupting:
        def __array__(self, *_, **__):
            signal.raise_signal(signal.SIGUSR1)

    buffer = pl.ReplayBuffer(10)
    buffer.add(episode([1, 2]))
    before = signal.signal(signal.SIGUSR1, lambda *_: buffer.clear())
    try:
        with pytest.raises(RuntimeError, match="middle of another call"):
            buffer.total_reward(Interrupting())
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(buffer) == 2


def test_no_finalizer_swallows_a_real_signal(run_python):
    assert run_python(PROGRAMS / "interrupts.py") == ""
