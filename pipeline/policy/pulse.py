"""How a process shows that it is stuck, even while the stuck call holds the GIL."""

import logging
import mmap
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("pipeline")

#: Odd inside a timed call, and different for each; the environment in use; restarts so far;
#: and whether the call builds an environment, which may take this long whatever the timeout.
CALLS, ENV, RESTARTS, BUILDING = range(4)
_BUILDING_SECONDS = 300.0


class Pulse:
    """Counters in memory that a forked child shares with its parent.

    `with pulse:` marks timed calls. They cost the hot loop one store per environment.
    """

    def __init__(self) -> None:
        self.cells = memoryview(mmap.mmap(-1, 32)).cast("q")
        #: The environment that was in use when an exception left a timed call.
        self.failed_env: int | None = None
        self._seen, self._since = (0, 0), 0.0

    def __enter__(self) -> None:
        self.cells[CALLS] = (self.cells[CALLS] + 1) | 1

    def __exit__(self, kind: object, *_: object) -> None:
        self.cells[CALLS] = (self.cells[CALLS] | 1) + 1
        if kind is not None:
            self.failed_env = self.cells[ENV]
        self.cells[ENV] = 0

    @contextmanager
    def building(self, env: int) -> Iterator[None]:
        self.cells[BUILDING], self.cells[ENV] = 1, env
        try:
            with self:
                yield
        finally:
            self.cells[BUILDING] = 0

    def overdue(self, timeout: float | None, role: str) -> str | None:
        """What has been going on for over `timeout` seconds, if anything. Call it regularly."""
        calls, env = now = self.cells[CALLS], self.cells[ENV]
        if now != self._seen:
            self._seen, self._since = now, time.monotonic()
        if timeout is not None and self.cells[BUILDING]:
            timeout = max(timeout, _BUILDING_SECONDS)
        if timeout is None or not calls % 2 or time.monotonic() - self._since <= timeout:
            return None
        where = f"env {env}" if role == "worker" else "enrich"
        return f"spent over step_timeout ({timeout:g} s) in one call to {where}"

    @contextmanager
    def self_watched(self, timeout: float | None, role: str) -> Iterator[None]:
        """For a process with no supervisor: exits when stuck, so that it can be replaced."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.2):
                if reason := self.overdue(timeout, role):
                    log.error("This %s %s, and exits.", role, reason)
                    os._exit(1)

        threading.Thread(target=watch, name="pipeline-watchdog", daemon=True).start()
        try:
            yield
        finally:
            done.set()
