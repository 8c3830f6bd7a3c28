"""Several buffers behind the calls of one."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from pipeline.data.checks import one_of, whole
from pipeline.data.part import Part
from pipeline.data.rows import Rows
from pipeline.data.schema import Columns
from pipeline.data.tensors import CPU
from pipeline.data.transfer import upload
from pipeline.replay.buffer import ReplayBuffer
from pipeline.replay.shards import Shards
from pipeline.replay.tables import Tensors
from pipeline.replay.view import ID, WEIGHT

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

    def _build(self, *arguments: Any) -> Shards:
        share, extra = divmod(self.capacity, self.shards)
        drops = (self.drop_block or 0, self.drop_every or 1)
        rules = _Rules(self.placement == "balanced", self.evict_block, *drops)
        return _Several(rules, [share + (i < extra) for i in range(self.shards)], *arguments)

    def _options(self) -> dict[str, Any]:
        own = ("shards", "placement", "evict_block", "drop_block", "drop_every")
        return super()._options() | {name: getattr(self, name) for name in own}


class _Rules(NamedTuple):
    balanced: bool
    evict_block: int
    drop_block: int
    drop_every: int


class _Several(Shards):
    def __init__(self, rules: _Rules, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rules = rules

    def place(self, worker: int) -> int:
        if not self._rules.balanced:
            return worker % len(self.stores)
        sizes = np.array([len(store.ids) for store in self.stores])
        odds = 1 / sizes if sizes.all() else sizes == 0
        return int(self.rng.choice(len(sizes), p=odds / odds.sum()))

    def append(self, shard: int, part: Part, priorities: np.ndarray | None) -> range:
        store, rules = self.stores[shard], self._rules
        first = store.ids.start
        ids = store.add(part, priorities)
        rest_of_block = (first - store.ids.start) % rules.evict_block
        drops = ids.stop // rules.drop_every - ids.start // rules.drop_every
        store.drop_oldest(rest_of_block + drops * rules.drop_block)
        return self.named(shard, ids)

    def named(self, shard: int, ids: range) -> range:
        return range((shard << _SHARD_BITS) + ids.start, (shard << _SHARD_BITS) + ids.stop)

    def read(self, ids: list[np.ndarray], target: torch.device) -> tuple[Tensors, Columns]:
        reads, device = [], self.stores[0].device
        for shard in [shard for shard, own in enumerate(ids) if len(own)] or [0]:
            reads.append(self.view.read(self.stores[shard], ids[shard], device))
            reads[-1][1][ID] = ids[shard] + (shard << _SHARD_BITS)
        gathered, computed = reads[0]
        return (
            {path: _join([tensors[path] for tensors, _ in reads], target) for path in gathered},
            {path: np.concatenate([arrays[path] for _, arrays in reads]) for path in computed},
        )

    def _split(self, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray, Any]]:
        shards = ids >> _SHARD_BITS
        for shard in np.unique(shards).tolist():
            places = shards == shard
            if not 0 <= shard < len(self.stores):
                raise LookupError(f"The id {ids[places][0]} was never given out.")
            yield shard, ids[places] - (shard << _SHARD_BITS), places

    def _draw(
        self,
        points: np.ndarray,
        scale: float,
        masses: list[float],
        target: torch.device,
        count: int,
    ) -> tuple[Tensors, Columns]:
        """Each shard is read once. Within a sample, rows are in the order of their shards."""
        points = points * scale
        order = points.argsort()
        points, starts = points[order], [0.0, *accumulate(masses)]
        while not masses[-1]:  # rounding must not push a point into an empty shard
            masses = masses[:-1]
        cuts = [0, *points.searchsorted(starts[1 : len(masses)]).tolist(), len(points)]
        found = [
            store.find(points[low:high] - start, 1.0)
            for store, start, (low, high) in zip(self.stores, starts, pairwise(cuts), strict=False)
        ]
        gathered, computed = self.read([ids for ids, _ in found], target)
        if self.priority:
            computed[WEIGHT] = np.concatenate([mass for _, mass in found])
        if count > 1:
            by_sample = (order // (len(order) // count)).astype(np.uint16).argsort(kind="stable")
            there = upload([by_sample], target)
            gathered = {path: Rows(column).select(there) for path, column in gathered.items()}
            computed = {path: column.take(by_sample, 0) for path, column in computed.items()}
        return gathered, computed


def _join(pieces: list[torch.Tensor], target: torch.device) -> torch.Tensor:
    if pieces[0].is_cpu and target != CPU:
        return upload([piece.numpy() for piece in pieces], target)
    return torch.cat(pieces).to(target)
