"""The learner's view of a run."""

import logging
import math
import os
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any, Protocol, Self, overload

from pipeline.data.batches import Batch
from pipeline.data.checks import names, number, positive, whole
from pipeline.data.chunk import Chunk
from pipeline.data.ids import adjacent, join_ids
from pipeline.data.spec import MAX_SEED, Spec
from pipeline.policy.randomness import Use, of_this_rank, seeds
from pipeline.policy.unsent import Unsent
from pipeline.policy.versions import Snapshot, Snapshotter
from pipeline.stream.crew import Crew
from pipeline.stream.debt import Debt
from pipeline.stream.evaluation import Evaluation, evaluated_episodes, video_paths
from pipeline.stream.feed import Feed
from pipeline.stream.session import Session
from pipeline.stream.stats import Stats, Tally
from pipeline.wire import codec
from pipeline.wire.messages import Weights

log = logging.getLogger("pipeline")


class Buffer(Protocol):
    """What a stream needs of a `ReplayBuffer` or a `Pool`."""

    capacity: int

    def add(self, chunk: Chunk) -> Sequence[int]: ...
    def sample(self, n: int, *, columns: Sequence[str] | None = ...) -> Batch: ...
    def __len__(self) -> int: ...


def connect(spec: Spec, endpoint: str, *, insecure: bool = False) -> "Stream":
    """Becomes the learner of the collector at `endpoint`, which need not be running yet.

    It starts a new run, and takes over from any earlier learner.
    """
    if not isinstance(spec, Spec):
        raise TypeError(f"connect takes a pl.Spec, not {spec!r:.80}.")
    return Stream(spec, endpoint, Crew(spec), insecure)


class Stream:
    """Chunks of experience, each exactly once and in order. Use it from one thread.

    Asking for a chunk returns the permits of those taken before, stamped with the latest published
    version. A call that times out or is cancelled while it waits loses nothing.
    """

    def __init__(self, spec: Spec, endpoint: str, crew: Crew, insecure: bool = False) -> None:
        self.spec, self.endpoint = spec, endpoint
        self._snapshotter, self._unsent = Snapshotter(spec), Unsent(spec)
        first = self._snapshotter.first()
        codec.check_size("The weights", first.tensors.nbytes, codec.MAX_WEIGHTS_BYTES)
        self._session = Session(spec, endpoint, crew, insecure)
        self._close = weakref.finalize(self, self._session.close)
        self._feed = Feed(self._session, first)
        self._evaluations = count()
        self._evaluated_versions = count(-1, -1)  # negative, so they take no published number
        self._debts: weakref.WeakKeyDictionary[Buffer, Debt] = weakref.WeakKeyDictionary()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the run. Chunks that you hold stay readable. Calling it again does nothing."""
        self._close()

    # Reading

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        return self.next()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if self._feed.ended:
            raise StopAsyncIteration
        return self._feed.deliver(await self._session.wait_async(self._feed.request()))

    def next(self, timeout: float | None = None) -> Chunk:
        """The next chunk. Raises `TimeoutError` after `timeout` s, `StopIteration` at the end."""
        if timeout is not None and timeout != math.inf:
            number("timeout", timeout, 0)
        if self._feed.ended:
            raise StopIteration
        return self._feed.deliver(self._session.wait(self._feed.request(timeout=timeout)))

    def rollouts(self) -> Iterator[Chunk]:
        """One chunk from every worker at a time, side by side in worker order."""
        while not self._feed.ended:
            entries = self._session.wait(self._feed.request(rollout=True))
            yield self._feed.deliver(entries, rollout=True)

    def batches(
        self,
        buffer: Buffer,
        batch_size: int,
        samples_per_insert: float = 1,
        min_size: int | None = None,
        columns: Sequence[str] | None = None,
    ) -> Iterator[Batch]:
        """Feeds `buffer` and yields samples of it, with all its columns or only these.

        Once the buffer has been given `min_size` rows (by default, one batch), exactly
        `samples_per_insert` rows are drawn for each further row added, also across calls.
        """
        batch_size = whole("batch_size", batch_size, 1)
        positive("samples_per_insert", samples_per_insert)
        options = {} if columns is None else {"columns": names(columns)}
        ratio = Fraction(str(samples_per_insert))
        least = min(batch_size, buffer.capacity)
        if min_size is not None:
            least = whole("min_size", min_size, 0)
        if least > buffer.capacity:
            raise ValueError(
                f"min_size is {least}, but the buffer's capacity is {buffer.capacity}, "
                "so it would never be ready. Lower min_size."
            )

        def feed_and_sample() -> Iterator[Batch]:
            debt = self._debts.setdefault(buffer, Debt())
            debt.resume(least, len(buffer))
            while True:
                while not debt.missing and debt.rows >= batch_size:
                    debt.rows -= batch_size
                    yield buffer.sample(batch_size, **options)
                if self._feed.ended:
                    if debt.missing:
                        log.warning("The stream ended %d rows short of min_size.", debt.missing)
                    return
                debt.add(len(self._next_into(buffer)), ratio, len(buffer))

        return feed_and_sample()

    def collect(
        self, steps: int | None = None, episodes: int | None = None, into: Buffer | None = None
    ) -> Stats:
        """Takes whole chunks until they hold this many steps, or episodes, or the stream ends."""
        if (steps is None) == (episodes is None):
            raise ValueError("collect takes either steps= or episodes=.")
        steps = whole("steps", steps, 1) if steps is not None else 0
        episodes = whole("episodes", episodes, 1) if episodes is not None else 0
        tally, added = Tally(started=time.perf_counter()), []
        with self._feed.counting(tally):
            while not self._feed.ended and (tally.steps < steps or tally.episodes < episodes):
                if into is None:
                    self.next()
                else:
                    added.append(self._next_into(into))
        tally.ids = join_ids(added)
        return self._feed.stats(tally)

    def stats(self) -> Stats:
        """A summary of everything delivered so far."""
        return self._feed.stats()

    # Steering

    def publish(self, policy: Any = None, **settings: Any) -> int:
        """Snapshots the policy's weights for the tickets to come, and returns their version.

        Settings are plain values. They stay in force, and reach `configure(**settings)` on the
        policy and the environments. With only settings, the weights stay as they were; with no
        arguments, they are those of the policy that the run started with, as it is now.
        """
        self._session.check_open()
        if policy is None and not settings:
            policy = self.spec.policy
        (self._feed.snapshot,) = self._snapshots([policy], settings, evaluating=False)
        return self._feed.snapshot.version

    def reset(self, seed: int | None = None) -> None:
        """Starts fresh episodes from the next ticket on. Chunks already asked for still arrive.

        With a `seed`, the environments start as those of a new run with that seed would.
        """
        self._session.check_open()
        tickets = self._session.tickets
        if seed is None:
            (seed,) = seeds(tickets.seed, Use.RESETTING)
        tickets.reset(of_this_rank(whole("seed", seed, 0, MAX_SEED)))

    @overload
    def evaluate(
        self,
        policy: list[Any] | tuple[Any, ...],
        episodes: int = ...,
        into: Buffer | None = ...,
        video: str | os.PathLike[str] | None = ...,
        **settings: Any,
    ) -> list[Stats]: ...

    @overload
    def evaluate(
        self,
        policy: object = ...,
        episodes: int = ...,
        into: Buffer | None = ...,
        video: str | os.PathLike[str] | None = ...,
        **settings: Any,
    ) -> Stats: ...

    def evaluate(
        self,
        policy: Any = None,
        episodes: int = 10,
        into: Buffer | None = None,
        video: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> Stats | list[Stats]:
        """Plays exactly `episodes` fresh episodes with a policy, or each of a list in parallel.

        It has its own environments and random state, so the stream is not disturbed. Without a
        policy it takes the published one. `settings` apply to this call only. `video` names an .mp4
        or .gif file for the first environment's episodes; for a list, the names are numbered.
        """
        episodes = whole("episodes", episodes, 1)
        many = isinstance(policy, (list, tuple))
        policies = list(policy) if many else [policy]
        films = video_paths(Path(video), len(policies), many) if video is not None else []
        snapshots = self._snapshots(policies, settings, evaluating=True)
        (seed,) = seeds(self._session.seed, Use.EVALUATING, next(self._evaluations))
        evaluation = Evaluation(self._session, snapshots, episodes, seed, into is not None, films)
        started, results = time.perf_counter(), []
        with self._feed.paused():
            for parts in evaluation.run():
                tally = Tally(started=started)
                for part in parts:
                    tally.add(part.steps, evaluated_episodes(part))
                if into is not None:
                    tally.ids = into.add(Chunk(parts, worker=None))
                results.append(self._feed.stats(tally))
        return results if many else results[0]

    def _snapshots(
        self, policies: list[Any], settings: dict[str, Any], evaluating: bool
    ) -> list[Snapshot]:
        """None stands for the published weights."""
        latest = self._feed.snapshot
        merged = latest.settings
        if settings:
            plain = {k: codec.plain(x, f"The setting {k}", 1) for k, x in settings.items()}
            merged = merged | plain
            codec.encode(Weights(MAX_SEED, MAX_SEED, merged))  # refuses now what could not be sent
        versions = self._evaluated_versions if evaluating else [latest.version + 1]
        snapshots = [
            replace(latest, version=version, settings=merged)
            if policy is None
            else self._snapshotter.take(version, policy, merged)
            for policy, version in zip(policies, versions, strict=False)
        ]
        self._unsent.check([x for x in policies if x is not None], merged, evaluating)
        return snapshots

    def _next_into(self, buffer: Buffer) -> Sequence[int]:
        """A chunk that the buffer refuses stays in the stream."""
        added: list[Sequence[int]] = []
        entries = self._session.wait(self._feed.request())
        self._feed.deliver(entries, accept=lambda chunk: added.append(buffer.add(chunk)))
        (ids,), tally = added, self._feed.tally
        # Only an unbroken range is kept whole, so that a long run's stats stay small.
        tally.ids = join_ids([tally.ids, ids]) if adjacent(tally.ids, ids) else ids
        return ids
