"""Running a supervisor as a child of this process."""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from pipeline.launch.orders import GRACE, Event, Orders, Report

# A fresh interpreter, and not multiprocessing's spawn, which would run the user's script again.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; from pipeline.launch.supervisor import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]))"
)
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def start_supervisor(pipe: Connection) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, *map(str, [pipe.fileno(), os.getpid(), *sys.path])],
        stdin=subprocess.DEVNULL,
        pass_fds=[pipe.fileno()],
        env={"PYTHONHASHSEED": "0"} | os.environ | ONE_THREAD,  # so that sets have one order
        start_new_session=True,  # Ctrl-C is for the learner to handle
    )


class LocalProcesses:
    """Carries out `orders`, and reports each `Event` from a thread of its own."""

    def __init__(self, orders: Orders, report: Report) -> None:
        self._orders, self._report = orders, report
        self._lock = threading.Lock()
        self._closed = False
        self._spawn()
        self._thread = threading.Thread(target=self._listen, name="pipeline-launcher", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._process.terminate()
        try:
            self._process.wait(GRACE + 1)
        except subprocess.TimeoutExpired:
            self._process.kill()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _spawn(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = start_supervisor(theirs)

    def _listen(self) -> None:
        while True:
            with self._pipe, suppress(EOFError, OSError):
                self._pipe.send(self._orders)
                while True:
                    self._relay(self._pipe.recv())
            status = self._process.wait()
            with self._lock:
                if self._closed or not self._replace_supervisor(status):
                    return

    def _relay(self, event: Event) -> None:
        self._orders = self._orders.after(event)
        self._report(event)

    def _replace_supervisor(self, status: int) -> bool:
        """Its children went with it, which counts as a restart of each."""
        for post, restarts in self._orders.posts.items():
            reason = f"{post} was lost with its supervisor, which exited with status {status}"
            self._relay(self._orders.on_loss(post, restarts, reason))
        if self._orders.posts:
            self._spawn()
        return bool(self._orders.posts)
