"""Large chunks from a worker that is killed, and then from one that stops being dumpable."""

import ctypes
import os
import signal
import sys
from dataclasses import replace

import pipeline as pl
from tests.cli.specs import large
from tests.toys import Counter, Trail

SET_DUMPABLE = 4


class Closing(Counter):
    def __init__(self):
        super().__init__(1000, size=20_000)

    def configure(self, closed):
        ctypes.CDLL(None).prctl(SET_DUMPABLE, 0, 0, 0, 0)


def read():
    for _ in range(10):
        trail.check(pipe.next(timeout=30))


with pl.Pipeline(replace(large, env=Closing)) as pipe:
    (trail := Trail()).check(next(pipe))
    os.kill(pipe.stats().worker_pids[0], signal.SIGKILL)
    read()
    print("closing", file=sys.stderr)
    pipe.publish(closed=True)
    read()
    print(len(trail.lives[0]), "lives")
