"""A learner with no __main__ guard, a worker that hangs holding the GIL, and simulators."""

import ctypes
import select
import signal
import subprocess
import sys

import pipeline as pl
from tests.toys import Counter


class Env(Counter):
    def __init__(self):
        super().__init__(size=9000)
        self.simulator = subprocess.Popen(["sleep", "1000"])

    def step(self, action):
        if pl.context().worker == 1 and self.total == 4:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # which would end the sleep
            ctypes.PyDLL(None).sleep(1000)
        return super().step(action)


pipe = pl.Pipeline(Env, envs_per_worker=1, horizon=4)
next(pipe.rollouts())
print(pipe.endpoint, flush=True)
while not select.select([sys.stdin], [], [], 0.1)[0]:
    pass  # one long read would put off a Ctrl-C that came just before it
