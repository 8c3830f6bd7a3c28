"""Several buffers behind the calls of one."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from pipeline.data.checks import one_of, whole
from pipeline.data.part import Part
from pipeline.data.schema import Columns
from pipeline.replay.buffer import ReplayBuffer
from pipeline.replay.tables import Tensors
from pipeline.replay.view import concatenate

_SHARD_BITS = 48
_MAX_SHARDS = 4096


class Pool(ReplayBuffer):
    """Shards with equal shares of `capacity`, so a fast worker cannot evict a slow one's rows.

    Samples are drawn across shards in proportion to their size or mass. An id's upper bits name
    its shard, so rows that span several shards have a list of ids, not a range.

    Args:
        capacity: Transitions held, in all.
        shards: The number of shards.
        placement: "worker" puts a worker's chunks in shard `worker % shards`. "balanced" picks a
            shard with probability inversely proportional to its length.
        evict_block: When a shard is full, its oldest rows go in blocks of this size.
        drop_block: A shard drops this many of its oldest rows ...
        drop_every: ... each time that it has been given this many.
        options: As for `ReplayBuffer`.
    """

    _KIND = "Pool"

    def __init__(
        self,
        capacity: int,
        shards: int = 2,
        placement: Literal["worker", "balanced"] = "worker",
        *,
        evict_block: int = 1,
        drop_block: int | None = None,
        drop_every: int | None = None,
        **options: Any,
    ) -> None:
        self.shards = whole("shards", shards, 1, min(whole("capacity", capacity, 1), _MAX_SHARDS))
        one_of("placement", placement, "worker", "balanced")
        self.placement = placement
        self.evict_block = whole("evict_block", evict_block, 1, capacity // self.shards)
        if (drop_block is None) != (drop_every is None):
            raise ValueError("drop_block and drop_every go together.")
        self.drop_block = drop_block if drop_block is None else whole("drop_block", drop_block, 1)
        self.drop_every = drop_every if drop_every is None else whole("drop_every", drop_every, 1)
        super().__init__(capacity, **options)

    def _shares(self) -> list[int]:
        share, extra = divmod(self.capacity, self.shards)
        return [share + (i < extra) for i in range(self.shards)]

    def _options(self) -> dict[str, Any]:
        own = ("shards", "placement", "evict_block", "drop_block", "drop_every")
        return super()._options() | {name: getattr(self, name) for name in own}

    def _place(self, worker: int) -> int:
        if self.placement == "worker":
            return worker % self.shards
        sizes = np.array([len(store.ids) for store in self._stores])
        odds = 1 / sizes if sizes.all() else sizes == 0
        return int(self._rng.choice(self.shards, p=odds / odds.sum()))

    def _move_steps(self) -> None:
        self._catch_up()
        self._step_shard = self._place(0)

    def _append(self, shard: int, part: Part, priorities: np.ndarray | None) -> range:
        store = self._stores[shard]
        first = store.ids.start
        ids = store.add(part, priorities)
        store.drop_oldest(
            (first - store.ids.start) % self.evict_block
        )  # the rest of the last block
        if self.drop_block and self.drop_every:
            store.drop_oldest(
                self.drop_block * (ids.stop // self.drop_every - ids.start // self.drop_every)
            )
        return self._named(shard, ids)

    def _next_id(self, shard: int) -> int:
        return (shard << _SHARD_BITS) + self._stores[shard].end

    def _named(self, shard: int, ids: range) -> range:
        return range((shard << _SHARD_BITS) + ids.start, (shard << _SHARD_BITS) + ids.stop)

    def _split(self, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray, Any]]:
        shards = ids >> _SHARD_BITS
        for shard in np.unique(shards).tolist():
            places = shards == shard
            if not 0 <= shard < self.shards:
                raise LookupError(f"The id {ids[places][0]} was never given out.")
            yield shard, ids[places] - (shard << _SHARD_BITS), places

    def _read(self, ids: list[np.ndarray]) -> tuple[Tensors, Columns]:
        reads: list[tuple[Tensors, Columns]] = []
        for shard, own in enumerate(ids):
            if len(own) or not (reads or any(map(len, ids))):
                reads.append(self._view.read(self._stores[shard], own))
                reads[-1][1][("id",)] = own + (shard << _SHARD_BITS)
        return concatenate(reads)

    def _draw(self, points: np.ndarray, masses: list[float]) -> tuple[Tensors, Columns]:
        points.sort()
        starts = np.cumsum([0, *masses])
        last = np.flatnonzero(masses)[-1]  # rounding must not push a point into an empty shard
        groups = np.split(points, np.searchsorted(points, starts[1 : last + 1]))
        found = [self._stores[i].find(own - starts[i]) for i, own in enumerate(groups)]
        gathered, computed = self._read([ids for ids, _ in found])
        if self.priority:
            computed[("weight",)] = np.concatenate([mass for _, mass in found])
        return gathered, computed
