"""Which ids are live, and the slots of their rows. A plain buffer is a pool of one shard.

Each shard is a ring: a run of the store's slots, which its own ids 0, 1, ... go round. Users know a
row by that id with the shard's number in the bits from 48 up.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.data.ids import id_array
from pipeline.data.kernel import kernel
from pipeline.replay.memory import Memory

log = logging.getLogger("pipeline")

#: A ring's counters: it holds its own ids `FIRST <= id < END`, in `SIZE` slots from `START`.
FIRST, END, START, SIZE = range(4)
_BITS = 48
_OWN = 2**_BITS - 1
#: 2**64 over the golden ratio, whose multiples spread evenly.
_GOLDEN = 0x9E3779B97F4A7C15


class Rules(NamedTuple):
    """How a store is sharded. `Pool` describes them."""

    shards: int = 1
    balanced: bool = False
    evict_block: int = 1
    drop_block: int = 0
    drop_every: int = 1


class Shards:
    def __init__(self, capacity: int, rules: Rules, memory: Memory) -> None:
        self.rules, self.count = rules, rules.shards
        self.in_blocks = rules.evict_block > 1 or rules.drop_block > 0
        self.rings = memory.array((self.count, 4), np.int64)
        sizes = capacity // self.count + (np.arange(self.count) < capacity % self.count)
        self.rings[:, START], self.rings[:, SIZE] = sizes.cumsum() - sizes, sizes
        #: By shard, as Python's integers.
        self.first, self.end, self.start, self.size = (column.data for column in self.rings.T)
        self._overflowed = False

    def after(self, coming: int) -> np.ndarray:
        """The rings as they will be, once the only shard has been given so many more rows."""
        if not coming:
            return self.rings
        rings, end = self.rings.copy(), self.end[0] + coming
        rings[0, FIRST], rings[0, END] = max(self.first[0], end - self.size[0]), end
        return rings

    def ids(self, shard: int) -> range:
        return named(shard, self.first[shard], self.end[shard])

    def held(self) -> list[range]:
        """The ids of each shard."""
        return list(map(self.ids, range(self.count)))

    def slots(self, ids: np.ndarray, evicted_too: bool = False) -> np.ndarray:
        """Of live rows. Other ids are refused, unless evicted ones are to have -1."""
        slots = np.empty(len(ids), np.int64)
        if (stray := _locate(self.rings, ids, evicted_too, slots)) >= 0:
            id = int(ids[stray])
            held = self.ids(shard := min(max(id >> _BITS, 0), self.count - 1))
            fate = "has been evicted" if 0 <= id < held.start else "was never given out"
            holder = f"Shard {shard}" if self.count > 1 else "The buffer"
            raise LookupError(f"The id {id} {fate}. {holder} holds {held}.")
        return slots

    def live_slots(self, shard: int) -> np.ndarray:
        """Oldest first."""
        return self.slots(id_array(self.ids(shard)))

    def ring_slots(self, shard: int, own: np.ndarray) -> np.ndarray:
        """For a shard's own ids, live or not."""
        return np.asarray(self.start[shard] + own % self.size[shard])

    def place(self, worker: int, rng: np.random.Generator) -> int:
        """The shard for this worker's next rows."""
        if not self.rules.balanced:
            self._check_use(shard := worker % self.count)
            return shard
        lengths = self.rings[:, END] - self.rings[:, FIRST]
        odds = 1 / lengths if lengths.all() else lengths == 0
        return int(rng.choice(self.count, p=odds / odds.sum()))

    def surplus(self, added: range, evictions: int) -> int:
        """The rows that a shard must drop, once it has been given these of its own ids."""
        drops = added.stop // self.rules.drop_every - added.start // self.rules.drop_every
        return -evictions % self.rules.evict_block + drops * self.rules.drop_block

    def shares(self, n: int) -> Iterator[tuple[int, int]]:
        """Each shard and its part of `n` rows, in proportion to its length.

        The rounding moves on as rows are dropped, so that many small calls keep to that too.
        """
        total, seen, given = length(self.rings), 0, 0
        rounding = sum(self.first) * _GOLDEN % 2**64 * total >> 64
        for shard in range(self.count if total else 0):
            seen += len(self.ids(shard))
            due = (seen * min(n, total) + rounding) // total
            yield shard, due - given
            given = due

    def _check_use(self, shard: int) -> None:
        if not self._overflowed and self.end[shard] > self.size[shard]:
            self._overflowed = True
            if idle := self.end.tolist().count(0):
                log.warning(
                    "The pool is evicting rows, though %d of its %d shards have had none. Give it "
                    'no more shards than there are workers, or placement="balanced".',
                    idle,
                    self.count,
                )


def named(shard: int, first: int, end: int) -> range:
    """A run of a shard's own ids, as users know them."""
    return range((shard << _BITS) + first, (shard << _BITS) + end)


def by_shard(ids: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """Each shard that these name, with its own ids among them and their places."""
    order = (ids >> _BITS).argsort(kind="stable")
    shards, starts = np.unique(ids[order] >> _BITS, return_index=True)
    groups = zip(shards.tolist(), np.split(order, starts)[1:], strict=True)
    return [(shard, ids[places] & _OWN, places) for shard, places in groups]


@kernel
def length(rings: np.ndarray) -> int:
    """The number of live rows."""
    total = 0
    for shard in range(len(rings)):
        total += rings[shard, END] - rings[shard, FIRST]
    return total


@kernel
def slot_of(rings: np.ndarray, id: int) -> int:
    shard = np.uint64(id >> _BITS)  # unsigned numbers need no sign checks
    return rings[shard, START] + np.int64(np.uint64(id & _OWN) % np.uint64(rings[shard, SIZE]))  # type: ignore[no-any-return]


@kernel
def slot_after(rings: np.ndarray, id: int, slot: int, steps: int) -> int:
    """Going either way, less than once round the ring that has this id. It needs no division."""
    shard = np.uint64(id >> _BITS)
    start, size, later = rings[shard, START], rings[shard, SIZE], slot + steps
    return later + size * (later < start) - size * (later >= start + size)  # type: ignore[no-any-return]


@kernel
def evicted(rings: np.ndarray, id: int) -> bool:
    return id & _OWN < rings[np.uint64(id >> _BITS), FIRST]  # type: ignore[no-any-return]


@kernel
def ids_at(rings: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The live ids at these shares of the way through them all."""
    starts, ids = np.empty(len(rings) + 1, np.int64), np.empty(len(points), np.int64)
    starts[0] = 0
    for shard in range(len(rings)):
        starts[shard + 1] = starts[shard] + rings[shard, END] - rings[shard, FIRST]
    total = starts[len(rings)]
    for i, point in enumerate(points):
        row = min(int(point * total), total - 1)
        shard = _last_up_to(starts, len(rings), row)
        ids[i] = (shard << _BITS) + rings[shard, FIRST] + row - starts[shard]
    return ids


@kernel
def ids_in(rings: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """The ids of the live rows in these slots."""
    ids, starts = np.empty(len(slots), np.int64), rings[:, START]
    for i, slot in enumerate(slots):
        shard = _last_up_to(starts, len(rings), slot)
        first = rings[shard, FIRST]
        later = (slot - rings[shard, START] - first) % rings[shard, SIZE]
        ids[i] = (shard << _BITS) + first + later
    return ids


@kernel
def _last_up_to(values: np.ndarray, count: int, limit: int) -> int:
    """Among the first `count`, which rise. It has no branch that random limits would mispredict."""
    low = 0
    while count > 1:
        half = count // 2
        low += half * (values[np.uint64(low + half)] <= limit)
        count -= half
    return low


@kernel
def _locate(rings: np.ndarray, ids: np.ndarray, evicted_too: bool, slots: np.ndarray) -> int:
    """Returns the place of the first id to refuse, or -1."""
    for i, id in enumerate(ids):
        if not (0 <= id >> _BITS < len(rings) and id & _OWN < rings[id >> _BITS, END]):
            return i
        slots[i] = -1 if evicted(rings, id) else slot_of(rings, id)
        if slots[i] < 0 and not evicted_too:
            return i
    return -1
