"""Kernels that keep the rows and their frames linked.

Those that take a `ring` work on one shard: its counters, its `rows` and its own ids. A row
knows how many ids `ahead` and `behind` its neighbours in the episode are, or 0 if it has none.

Observations are frames from a stock that all shards share. A row points at the newest frame of its
`next_obs`, and each frame at the one before it (an episode's first, at itself). So `obs`,
`next_obs` and their stacks are one walk of `depth + 1` frames, and a frame is freed when no live
row's walk visits it. Free frames are chained through `earlier`.

`FIRST` rises before anything is overwritten and `END` after everything is written. So the live rows
are whole at every instant, and `rebuild` can recover the rest after a kill.
"""

import numpy as np

from pipeline.data.kernel import kernel
from pipeline.replay.shards import END, FIRST, SIZE, START

ROW = np.dtype(
    [
        ("reward", np.float32),
        ("frame", np.uint32),
        ("obs_frame", np.uint32),  # the frame before `frame`, which saves a cache miss
        ("ahead", np.int32),
        ("behind", np.int32),
        ("terminated", np.bool_),
        ("truncated", np.bool_),
    ],
    align=True,
)
FRAME = np.dtype([("earlier", np.uint32), ("visits", np.int32)])

#: The stock's counters: the first free frame, plus one, and how many have ever been used.
FREE, FRAMES = range(2)


@kernel
def evict(
    rows: np.ndarray,
    ring: np.ndarray,
    frames: np.ndarray,
    stock: np.ndarray,
    depth: int,
    first: int,
) -> None:
    """Drops the rows below id `first`, newest first, so that their frames are reused in order."""
    start, stop, free = ring[FIRST], min(first, ring[END]), stock[FREE]
    ring[FIRST] = max(start, first)
    slot = stop % len(rows)
    for _ in range(start, stop):
        slot = (slot if slot else len(rows)) - 1
        f = rows[np.uint64(slot)]["frame"]
        for _ in range(depth + 1):
            frame = frames[f]
            earlier = frame["earlier"]
            frame["visits"] -= 1
            if frame["visits"] == 0:
                frame["earlier"], free = free, np.int64(f) + 1
            f = earlier
    stock[FREE] = free


@kernel
def hold(frames: np.ndarray, f: int, depth: int) -> None:
    at = np.uint32(f)
    for _ in range(depth + 1):
        frames[at]["visits"] += 1
        at = frames[at]["earlier"]


@kernel
def _new_frame(frames: np.ndarray, free: int, used: int, earlier: int) -> tuple[int, int, int]:
    """A frame that follows `earlier`, and the new values of `FREE` and `FRAMES`."""
    f = free - 1 if free else used
    frame = frames[np.uint64(f)]
    free, used = (np.int64(frame["earlier"]), used) if free else (0, used + 1)  # type: ignore[assignment]
    frame["earlier"], frame["visits"] = earlier if earlier >= 0 else f, 0
    return f, free, used


@kernel
def append(
    rows: np.ndarray,
    ring: np.ndarray,
    frames: np.ndarray,
    stock: np.ndarray,
    steps: int,
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    valid: np.ndarray,
    cut: np.ndarray,
    stacks: np.ndarray,
    last: np.ndarray,
) -> np.ndarray:
    """Makes room for a part's valid rows and links them, leaving `END` to the caller.

    `last` holds each environment's latest id, or -1, and is brought up to date. Returns the copies
    to make, as (to, from) pairs: one for each row kept, and then those of frames, with the part's
    finals after its frames.
    """
    (length, width), depth, capacity = reward.shape, stacks.shape[2], len(rows)
    id, start = ring[END], ring[START]
    evict(rows, ring, frames, stock, depth, id + steps - capacity)
    first, free, used, slot = ring[FIRST], stock[FREE], stock[FRAMES], id % capacity
    kept = min(steps, capacity)
    copies = np.empty((kept * (depth + 2), 2), np.int64)
    n, m, one = np.uint64(0), np.uint64(kept), np.uint64(1)  # unsigned indices need no sign check
    final = (length + depth) * width - 1
    for t in range(length):
        for e in range(width):
            final += cut[t, e]
            before, last[e] = last[e], -1
            if not valid[t, e]:
                continue
            if id >= first:  # of a part longer than the buffer, only the end is kept
                row = rows[np.uint64(slot)]
                if before >= first:
                    behind = slot - (id - before)  # negative counts from the end of the ring
                    rows[behind]["ahead"] = row["behind"] = id - before
                    f = int(np.int64(rows[behind]["frame"]))
                else:
                    f, row["behind"] = -1, 0
                    for k in range(depth):
                        if k == 0 or stacks[t, e, k] != stacks[t, e, k - 1]:
                            f, free, used = _new_frame(frames, free, used, f)
                            copies[m, 0], copies[m, 1] = f, stacks[t, e, k]
                            m += one
                row["obs_frame"] = f
                f, free, used = _new_frame(frames, free, used, f)
                row["frame"] = f
                hold(frames, f, depth)
                row["ahead"], row["reward"] = 0, reward[t, e]
                row["terminated"], row["truncated"] = terminated[t, e], truncated[t, e]
                copies[m, 0] = f
                copies[m, 1] = final if cut[t, e] else stacks[t + 1, e, depth - 1]
                copies[n, 0], copies[n, 1] = start + slot, t * width + e
                n, m = n + one, m + one
                if not (cut[t, e] | terminated[t, e] | truncated[t, e]):
                    last[e] = id
            id += 1
            slot = slot + 1 if slot + 1 < capacity else 0
    stock[FREE], stock[FRAMES] = free, used
    return copies[:m]


@kernel
def append_again(
    rows: np.ndarray,
    ring: np.ndarray,
    frames: np.ndarray,
    stock: np.ndarray,
    depth: int,
    ids: np.ndarray,
) -> None:
    """Appends copies of live rows, sharing their frames, and leaves `END` to the caller.

    Copies are linked where their originals were, if they come in that order.
    """
    capacity, end = len(rows), ring[END]
    copies = rows[ids % capacity]
    for row in copies:
        hold(frames, row["frame"], depth)
    evict(rows, ring, frames, stock, depth, end + len(ids) - capacity)
    unlinked = {np.int64(-1): 0}  # the position of each id's latest copy that has no successor
    for i, id in enumerate(ids):
        row = copies[i]
        previous = unlinked.pop(id - row["behind"], -1) if row["behind"] else -1
        row["ahead"] = row["behind"] = 0
        if previous >= 0:
            rows[(end + previous) % capacity]["ahead"] = row["behind"] = i - previous
        rows[(end + i) % capacity] = row
        unlinked[id] = i


@kernel
def rebuild(
    rows: np.ndarray, rings: np.ndarray, frames: np.ndarray, stock: np.ndarray, depth: int
) -> None:
    """Derives the rest from the live rows' `frame` and `ahead`, and the frames' `earlier`."""
    for f in range(stock[FRAMES]):
        frames[f]["visits"] = 0
    for shard in range(len(rings)):
        first, start, size = rings[shard, FIRST], rings[shard, START], rings[shard, SIZE]
        end = rings[shard, END] = max(first, rings[shard, END])
        for id in range(first, end):
            rows[start + id % size]["behind"] = 0
        for id in range(first, end):
            row = rows[start + id % size]
            hold(frames, row["frame"], depth)
            row["obs_frame"] = frames[row["frame"]]["earlier"]
            if id + row["ahead"] >= end:
                row["ahead"] = 0
            elif row["ahead"]:
                rows[start + (id + row["ahead"]) % size]["behind"] = row["ahead"]
    stock[FREE] = 0
    for f in range(stock[FRAMES]):
        if frames[f]["visits"] == 0:
            frames[f]["earlier"], stock[FREE] = stock[FREE], f + 1
