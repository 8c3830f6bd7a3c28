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
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import types
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.launch import local, supervisor

_PRELOADED = ["worker.worker", "enricher.enricher", "launch.pipeline", "replay.pool"]
_PRELOADED += ["policy.estimating"]
_MOST_BYTES = 2**17
_NOTHING = os.open(os.devnull, os.O_RDONLY)
#: It names the folder with the server's socket, and stand-ins for `python` and `pipeline`.
_FOLDER = "WARM_SERVER"


def folder():
    return os.environ[_FOLDER]


@contextmanager
def server():
    inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with inbox, tempfile.TemporaryDirectory(dir="/tmp") as os.environ[_FOLDER]:
        inbox.bind(f"{folder()}/socket")
        start = [sys.executable, "-c", "from tests.warm import stand_in; stand_in()"]
        commands = {
            "python": start,
            "pipeline": [*start, f"{Path(sys.executable).parent}/pipeline"],
        }
        for name, command in commands.items():
            Path(folder(), name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            Path(folder(), name).chmod(0o700)
        command = [sys.executable, "-c", f"from tests.warm import _serve; _serve({inbox.fileno()})"]
        options = {"env": os.environ | local.ONE_THREAD, "pass_fds": [inbox.fileno()]}
        with subprocess.Popen(command, stdin=subprocess.PIPE, **options) as process:
            inbox.close()
            yield
            process.kill()


class _Forked:
    """As much of `Popen` as the launcher and the tests use."""

    def __init__(self, fds, cwd, variables, *call):
        """`fds` are its input, its two outputs, and any that the call takes."""
        #: Gives the pid, and later the exit status. That stays there, for any thread that waits.
        self._news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as orders:
            orders.connect(f"{folder()}/socket")
            order = pickle.dumps((cwd, dict(variables), *call))
            socket.send_fds(orders, [order], [theirs.fileno(), *fds])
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
        fds = [_NOTHING, 1, 2, pipe.fileno()]
        super().__init__(fds, os.getcwd(), variables, _supervise, sys.path)


class Python(_Forked):
    """`python -m MODULE`, `-c CODE` or `FILE`, with its output captured."""

    def __init__(self, args, cwd, env=os.environ):
        self._outputs, theirs = zip(os.pipe(), os.pipe(), strict=True)
        super().__init__([_NOTHING, *theirs], cwd, env, _interpret, args)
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


def stand_in():
    """Has the server run this process's arguments, for a shell or a script that starts Python."""
    process = _Forked([0, 1, 2], os.getcwd(), os.environ, _interpret, sys.argv[1:])
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    sys.exit(process.wait())


def _serve(inbox):
    """Until its input closes. Each child leaves through here too, and exits as programs do."""
    inbox = socket.socket(fileno=inbox)
    sys.modules["triton"] = None  # frozen objects are never freed, which it reports at every exit
    gc.disable()
    for module in _PRELOADED:
        importlib.import_module(f"pipeline.{module}")
    importlib.import_module("torch._dynamo")  # as every optimizer does
    importlib.import_module("multiprocessing.spawn")  # which notes the real `sys.executable`
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([inbox, sys.stdin], [], [])[0]:
        order, fds, *_ = socket.recv_fds(inbox, _MOST_BYTES, 5)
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
    for standard, fd in enumerate(fds[:3]):
        os.dup2(fd, standard)
        os.close(fd)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    sys.modules["numpy"].random.seed()  # or a test could not notice that seeding was forgotten
    sys.modules["torch"].default_generator.seed()
    function(argument, *fds[3:])


def _supervise(path, pipe):
    os.setsid()
    sys.path[:] = path
    supervisor.main(pipe, os.getppid())


def _interpret(args):
    local.start_supervisor, sys.executable = Supervisor, f"{folder()}/python"
    if args[0] == "-m":
        sys.argv = args[1:]
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    elif args[0] == "-c":
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(args[1], vars(main))
    else:
        sys.argv, sys.path[0] = args, os.path.dirname(args[0])
        runpy.run_path(args[0], run_name="__main__")
