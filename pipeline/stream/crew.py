"""What the learner knows about the processes that feed it."""

import logging
import time
from collections.abc import Iterable

from pipeline.data.errors import WorkerError
from pipeline.data.spec import Spec
from pipeline.wire.messages import Roster

log = logging.getLogger("pipeline")


class Crew:
    """Follows the collector's roster. A launcher's subclass knows more, and knows it sooner."""

    #: Whether the processes are someone else's, who exit when told that the stream has ended.
    standing = True

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.roster = Roster((None,) * spec.workers, 0)
        #: The latest process in each worker slot.
        self.pids: list[int | None] = [None] * spec.workers
        self.restarts = 0
        #: Why a process is gone for good, by its worker slot or None.
        self.failures: dict[int | None, str] = {}
        self._vacant_since: dict[int, float] = {}

    def update(self, roster: Roster) -> None:
        if roster.enrichers < self.roster.enrichers:
            self._on_departure("An enricher")
        self.pids += [None] * (len(roster.workers) - len(self.pids))
        for slot, known in enumerate(self.pids):
            pid = roster.workers[slot] if slot < len(roster.workers) else None
            if pid is not None:
                self._vacant_since.pop(slot, None)
                self._on_presence(slot, pid)
            elif self.present(slot):
                self._vacant_since[slot] = time.monotonic()
                self._on_departure(f"Worker {slot} (pid {known})")
        self.roster = roster

    def present(self, slot: int) -> bool:
        return slot < len(self.roster.workers) and self.roster.workers[slot] is not None

    def excused(self) -> list[int]:
        """The workers that a rollout does not wait for: in arrival order, those that have left."""
        return [*self._vacant_since, *self.roster.left] if self.spec.order == "arrival" else []

    def check_vacancies(self, awaited: Iterable[int]) -> None:
        """In strict order nothing can pass a vacant slot, so one that lasts is an error."""
        limit = self.spec.vacancy_timeout
        for slot in awaited if self.spec.order == "strict" else ():
            since = self._vacant_since.get(slot)
            if since is not None and time.monotonic() - since > limit:
                raise WorkerError(
                    f"worker {slot} left, and none has taken its place in {limit:g} s. Start "
                    'another, raise vacancy_timeout, or use order="arrival".'
                )

    def close(self) -> None:
        """Stops whatever this crew started."""

    def _on_presence(self, slot: int, pid: int) -> None:
        self.restarts += self.pids[slot] not in (None, pid)
        self.pids[slot] = pid

    def _on_departure(self, who: str) -> None:
        log.warning("%s has left the run.", who)
