"""A buffer whose capacity is divided among its sources."""

from typing import Any, Literal

from pipeline.data.checks import one_of, whole
from pipeline.replay.buffer import ReplayBuffer
from pipeline.replay.shards import Rules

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

    def _rules(self) -> Rules:
        drops = (self.drop_block or 0, self.drop_every or 1)
        return Rules(self.shards, self.placement == "balanced", self.evict_block, *drops)

    def _options(self) -> dict[str, Any]:
        own = ("shards", "placement", "evict_block", "drop_block", "drop_every")
        return super()._options() | {name: getattr(self, name) for name in own}
