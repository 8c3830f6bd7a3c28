"""Forks processes from one import of torch, which would otherwise be most of each test's time.

They are real processes, and run the same code, but share a seed for hashing strings. Tests that are
marked `cold`, and all tests under `--cold`, get fresh interpreters as users do.
"""

import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import types
from contextlib import contextmanager, suppress

import numpy as np
import torch

from pipeline.launch import local, supervisor

_PRELOADED = ["worker.worker", "enricher.enricher", "launch.pipeline", "replay.pool"]
_PRELOADED += ["policy.estimating"]
_MOST_BYTES = 2**17
#: The way to the server, from the tests and from all that it has forked.
_orders = None


@contextmanager
def server():
    global _orders
    _orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    fds = [theirs.fileno(), _orders.fileno()]
    command = [sys.executable, "-c", f"from tests.warm import _serve; _serve(*{fds})"]
    options = {"stdin": subprocess.PIPE, "env": os.environ | local.ONE_THREAD, "pass_fds": fds}
    with _orders, subprocess.Popen(command, **options) as process:
        theirs.close()
        yield
        process.kill()


class _Forked:
    """As much of `Popen` as the launcher and the tests use."""

    def __init__(self, fds, cwd, variables, *call):
        #: Gives the pid, and later the exit status. That stays there, for any thread that waits.
        self._news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            order = pickle.dumps((cwd, dict(variables), *call))
            socket.send_fds(_orders, [order], [theirs.fileno(), *fds])
        self.pid = int(self._news.recv(16))

    def __del__(self):
        self._news.close()

    def poll(self):
        with suppress(BlockingIOError):
            return int(self._news.recv(16, socket.MSG_PEEK | socket.MSG_DONTWAIT))

    returncode = property(poll)

    def wait(self, timeout=None):
        if not select.select([self._news], [], [], timeout)[0]:
            raise subprocess.TimeoutExpired(sys.executable, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Supervisor(_Forked):
    def __init__(self, pipe):
        variables = os.environ | local.ONE_THREAD
        super().__init__([1, 2, pipe.fileno()], os.getcwd(), variables, _supervise, sys.path)


class Python(_Forked):
    """`python -m MODULE`, `-c CODE` or `FILE`, with its output captured."""

    def __init__(self, args, cwd, env=os.environ):
        self._outputs, theirs = zip(os.pipe(), os.pipe(), strict=True)
        super().__init__(theirs, cwd, env, _interpret, args)
        for fd in theirs:
            os.close(fd)

    def communicate(self, timeout=None):
        said, unfinished = dict.fromkeys(self._outputs, b""), set(self._outputs)
        while unfinished:
            if not (ready := select.select(unfinished, [], [], timeout)[0]):
                raise subprocess.TimeoutExpired(sys.executable, timeout)
            for fd in ready:
                said[fd] += (more := os.read(fd, _MOST_BYTES))
                if not more:
                    unfinished.remove(fd)
        self.wait(timeout)
        return [output.decode() for output in said.values()]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
        for fd in self._outputs:
            os.close(fd)


def _serve(inbox, orders):
    """Until its input closes. Each child leaves through here too, and exits as programs do."""
    global _orders
    inbox, _orders = socket.socket(fileno=inbox), socket.socket(fileno=orders)
    sys.modules["triton"] = None  # frozen objects are never freed, which it reports at every exit
    gc.disable()
    for module in _PRELOADED:
        importlib.import_module(f"pipeline.{module}")
    importlib.import_module("torch._dynamo")  # as every optimizer does
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([inbox, sys.stdin], [], [])[0]:
        order, fds, *_ = socket.recv_fds(inbox, _MOST_BYTES, 4)
        if not os.fork():
            inbox.close()
            _fork_and_report(fds)
            return _run(fds[1:], *pickle.loads(order))
        for fd in fds:
            os.close(fd)
    os._exit(0)


def _fork_and_report(fds):
    """Returns in the child."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (pid := os.fork()):
        return os.close(fds[0])
    for fd in fds[1:]:
        os.close(fd)
    with suppress(OSError):
        os.write(fds[0], b"%d" % pid)
        os.write(fds[0], b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run(fds, cwd, variables, function, argument):
    for standard, fd in enumerate([os.open(os.devnull, os.O_RDONLY), *fds[:2]]):
        os.dup2(fd, standard)
        os.close(fd)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    np.random.seed()  # or a test could not notice that seeding was forgotten
    torch.default_generator.seed()
    function(argument, *fds[2:])


def _supervise(path, pipe):
    os.setsid()
    sys.path[:] = path
    supervisor.main(pipe, os.getppid())


def _interpret(args):
    local.start_supervisor = Supervisor
    if args[0] == "-m":
        sys.argv = args[1:]
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    elif args[0] == "-c":
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(args[1], vars(main))
    else:
        sys.argv, sys.path[0] = args, os.path.dirname(args[0])
        runpy.run_path(args[0], run_name="__main__")
