"""The process that starts, watches, restarts and stops a run's processes on one machine.

It imports torch once and then forks, so any number of workers start in the time of one import, and
a restart takes milliseconds. It never runs user code or touches a GPU, which keeps forking safe.
When its parent exits, however that happens, it stops everything and removes the run's directory.
"""

import gc
import importlib
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe, get_context
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NoReturn

import psutil

from pipeline.launch.child import REFUSED, live
from pipeline.launch.orders import GRACE, Event, Orders, Post
from pipeline.policy.pulse import RESTARTS, Pulse
from pipeline.wire.sockets import ipc_path, remove_dead_socket

_TICK = 0.1


@dataclass
class _Child:
    post: Post
    pulse: Pulse
    process: BaseProcess
    last_words: Connection
    running_at: float = field(default_factory=time.monotonic)


class Supervisor:
    def __init__(self, orders: Orders, parent: Connection, parent_pid: int) -> None:
        self._orders, self._parent, self._parent_pid = orders, parent, parent_pid
        self._children: dict[Post, _Child] = {}
        self._lifeline = os.pipe()  # children see its end when we are gone

    def run(self) -> None:
        try:
            for post, restarts in self._orders.posts.items():
                if post.role != "collector":
                    _preload(f"pipeline.{post.role}.{post.role}")
                    if self._orders.parcel.uses_gae:
                        _preload("pipeline.policy.estimating")
                self._parent.send(Event("started", post, self._start(post, restarts)))
            # A fork of the parent can hold its end of the pipe open, so check its pid as well.
            while os.getppid() == self._parent_pid and not self._parent.poll():
                wait([self._parent, *(c.process.sentinel for c in self._children.values())], _TICK)
                for child in list(self._children.values()):
                    if reason := self._diagnose(child):
                        self._replace(child, reason)
        except ConnectionError:
            pass  # the parent has gone
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self._stop()

    def _start(self, post: Post, restarts: int) -> int | None:
        pulse, (last_words, mouth) = Pulse(), Pipe(duplex=False)
        pulse.cells[RESTARTS] = restarts

        def forked() -> None:
            self._parent.close()
            os.close(self._lifeline[1])
            live(self._orders, post, pulse, mouth, self._lifeline[0])

        process = get_context("fork").Process(target=forked, name=str(post))
        process.start()
        mouth.close()
        self._children[post] = _Child(post, pulse, process, last_words)
        return process.pid

    def _diagnose(self, child: _Child) -> str | None:
        code, timeout = child.process.exitcode, self._orders.parcel.step_timeout
        if code is not None:
            with suppress(EOFError):
                if child.last_words.poll():
                    return f"failed: {child.last_words.recv()}"
            if code < 0:
                return f"was killed by {_signal_name(-code)}"
            return f"exited with status {code}"
        if psutil.Process(child.process.pid).status() != psutil.STATUS_STOPPED:
            child.running_at = time.monotonic()
        elif timeout is not None and time.monotonic() - child.running_at > timeout:
            return f"was stopped for over step_timeout ({timeout:g} s)"
        return child.pulse.overdue(timeout, child.post.role)

    def _replace(self, child: _Child, reason: str) -> None:
        post, refused = child.post, child.process.exitcode == REFUSED
        reason = f"{post} (pid {child.process.pid}) {reason}"
        self._bury(child)
        restarts = child.pulse.cells[RESTARTS]
        event = self._orders.on_loss(post, restarts, reason)
        if refused:
            event = Event("failed", post, reason=reason)
        elif event.kind == "restarted":
            event = event._replace(pid=self._start(post, restarts + 1))
        self._parent.send(event)

    def _bury(self, child: _Child) -> None:
        """Kills the child and whatever it started, such as a simulator."""
        assert child.process.pid is not None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.process.pid, signal.SIGKILL)
        child.process.kill()
        child.process.join()
        child.process.close()
        child.last_words.close()
        del self._children[child.post]

    def _stop(self) -> None:
        deadline = time.monotonic() + GRACE
        for child in self._children.values():
            child.process.terminate()
        for child in list(self._children.values()):
            child.process.join(max(0, deadline - time.monotonic()))
            self._bury(child)
        if Post("collector") in self._orders.posts and (path := ipc_path(self._orders.endpoint)):
            with suppress(OSError):
                remove_dead_socket(path)
        if self._orders.directory:
            shutil.rmtree(self._orders.directory, ignore_errors=True)


def _preload(module: str) -> None:
    gc.disable()  # looking for garbage would be a fifth of the time that importing torch takes
    importlib.import_module(module)
    gc.freeze()  # or collections would copy the shared pages, in every child
    gc.enable()


def _signal_name(number: int) -> str:
    try:
        return f"{signal.Signals(number).name} (signal {number})"
    except ValueError:
        return f"signal {number}"


def _exit(*_: object) -> NoReturn:
    """Unwinds, so that environments are closed."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(128 + signal.SIGTERM)


def _exit_again(dropped: "sys.UnraisableHookArgs") -> None:
    """Python drops an exit from a finalizer or a fork hook, so it is tried again once past that."""
    if dropped.exc_type is not SystemExit or signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
        sys.__unraisablehook__(dropped)
        return
    signal.signal(signal.SIGTERM, _exit)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGTERM))
    signal.setitimer(signal.ITIMER_REAL, _TICK)


def main(fd: int, parent_pid: int) -> None:
    signal.signal(signal.SIGTERM, _exit)
    sys.unraisablehook = _exit_again
    parent = Connection(fd)
    with suppress(EOFError, SystemExit):
        Supervisor(parent.recv(), parent, parent_pid).run()
    os._exit(0)  # there is nothing to flush, and torch is slow to unload
