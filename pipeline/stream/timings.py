"""Finding a run's bottleneck."""

from collections import deque


class Timings:
    """Where the time of each worker, and of the learner, has lately gone."""

    _KEEP = 0.75  # of the running average, at each of a worker's chunks

    def __init__(self, enrichers: int) -> None:
        self.workers: dict[int, dict[str, float]] = {}
        self._enrichers = enrichers
        self._learner: deque[tuple[float, int]] = deque()

    def add(self, worker: int, seconds: dict[str, float]) -> None:
        average = self.workers.setdefault(worker, {})
        for name in ("environment", "policy", "enricher", "waiting"):
            now = seconds.get(name, 0.0)
            average[name] = now + self._KEEP * (average.get(name, now) - now)

    def add_learner(self, seconds: float, chunks: int) -> None:
        """The time between delivering these chunks and being asked for more."""
        self._learner.append((seconds, chunks))
        if len(self._learner) > 4 * len(self.workers):
            self._learner.popleft()

    def of_workers(self) -> dict[str, dict[str, float]]:
        """Each worker's own seconds per chunk, which leaves out what enricher processes do."""
        elsewhere = {"enricher": 0.0} if self._enrichers else {}
        return {str(worker): split | elsewhere for worker, split in self.workers.items()}

    def bottleneck(self) -> str | None:
        if not self.workers:
            return None
        count = len(self.workers)
        lanes = {"environment": count, "policy": count, "enricher": self._enrichers or count}
        cost = {
            name: sum(split[name] for split in self.workers.values()) / count / parallel
            for name, parallel in lanes.items()
        }
        if self._learner:
            seconds, chunks = map(sum, zip(*self._learner, strict=True))
            cost["learner"] = seconds / chunks
        return max(cost, key=cost.__getitem__)
