"""Interrupts a busy learner many times. Python prints any interrupt that it has to ignore."""

import random
import signal
import sys
import time
from contextlib import suppress

import pipeline as pl

signal.signal(signal.SIGALRM, signal.default_int_handler)
delays, buffer = random.Random(0), pl.ReplayBuffer(100)


def read_until_interrupted(pipe):
    """A function, because in Python 3.14 a loop's jump back can be outside the block around it."""
    deadline = time.monotonic() + 20
    signal.setitimer(signal.ITIMER_REAL, delays.uniform(0.0005, 0.003))
    for _ in pipe.batches(buffer, 2):
        assert time.monotonic() < deadline, "an interrupt was lost"


with pl.Pipeline("CartPole-v1", horizon=2, envs_per_worker=1) as pipe:
    next(pipe.batches(buffer, 2))
    buffer._store.rebuild()  # loads the last kernel: numba is not safe to interrupt then
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 600):
        pipe.next(timeout=20)
        with suppress(KeyboardInterrupt):
            read_until_interrupted(pipe)
