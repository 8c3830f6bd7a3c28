"""Kernels that plan a sample: windows, n-step returns and frame stacks are walks along the links.

Each takes one step for the whole batch at a time, so that the cache misses overlap.
"""

import numpy as np

from pipeline.data.intrinsics import prefetch
from pipeline.data.kernel import kernel
from pipeline.replay.shards import evicted, slot_after, slot_of


@kernel
def windows(
    rows: np.ndarray,
    rings: np.ndarray,
    ids: np.ndarray,
    before: int,
    after: int,
    anchor: np.ndarray,
) -> np.ndarray:
    """Each row and its live neighbours, left-aligned and padded with -1.

    Adds the row's own position to `anchor`.
    """
    n, at, slots = len(ids), ids.copy(), np.empty_like(ids)
    for i in range(n):
        slots[i] = slot_of(rings, ids[i])
    for _ in range(before):
        for i in range(n):
            behind = rows[slots[i]]["behind"]
            if behind and not evicted(rings, at[i] - behind):
                at[i], slots[i] = at[i] - behind, slot_after(rings, ids[i], slots[i], -behind)
                anchor[i] += 1
                prefetch(rows, slots[i])
    window = np.empty((n, before + 1 + after), np.int64)
    for k in range(before + 1 + after):
        for i in range(n):
            window[i, k] = at[i]
            if at[i] >= 0:
                ahead = rows[slots[i]]["ahead"]
                at[i] = at[i] + ahead if ahead and k < anchor[i] + after else -1
                slots[i] = slot_after(rings, ids[i], slots[i], ahead)
                prefetch(rows, slots[i])
    return window


@kernel
def transitions(
    rows: np.ndarray,
    rings: np.ndarray,
    frames: np.ndarray,
    ids: np.ndarray,
    depth: int,
    n_step: int,
    gamma: float,
    values: np.ndarray,
    flags: np.ndarray,
) -> np.ndarray:
    """Follows each row for up to `n_step` steps. An id of -1 gives zeros, and positions of -1.

    Writes reward and discount into `values`, and terminated and truncated into `flags`, each
    [2, n]. Returns what to gather, in one array: the slots of the rows [n], the slots where their
    walks ended [n], the frames of `obs` [n, depth], and those of `next_obs` [n, depth].
    """
    n = len(ids)
    plan = np.empty(2 * n * (1 + depth), np.int64)
    slots, ends = plan[:n], plan[n : 2 * n]
    stacks = plan[2 * n :].reshape(2, n, depth)
    total, discount = np.zeros(n), np.full(n, gamma)
    for i in range(n):
        slots[i] = ends[i] = slot_of(rings, ids[i]) if ids[i] >= 0 else -1
        prefetch(rows, slots[i])
    for i in range(n):
        if ids[i] >= 0:
            total[i] = rows[slots[i]]["reward"]
    walking, left = np.arange(n if n_step > 1 else 0, dtype=np.uint32), n
    for _ in range(n_step - 1):
        count, left = left, 0
        for k in range(count):
            i = walking[k]
            if ends[i] >= 0 and rows[ends[i]]["ahead"]:
                ends[i] = end = slot_after(rings, ids[i], ends[i], rows[ends[i]]["ahead"])
                total[i] += discount[i] * rows[end]["reward"]
                discount[i] *= gamma
                walking[np.uint64(left)], left = i, left + 1
        if not left:
            break
    for i in range(n):
        live, end = slots[i] >= 0, rows[ends[i]]
        flags[0, i], flags[1, i] = live & end["terminated"], live & end["truncated"]
        values[0, i] = total[i]
        values[1, i] = discount[i] if live & ~flags[0, i] else 0.0
        stacks[0, i, depth - 1] = rows[slots[i]]["obs_frame"] if live else -1
        stacks[1, i, depth - 1] = end["frame"] if live else -1
    for k in range(depth - 1, 0, -1):
        for side in range(2):
            for i in range(n):
                f = stacks[side, i, k]
                stacks[side, i, k - 1] = frames[f]["earlier"] if f >= 0 else -1
    return plan
