"""Making a part out of a user's own arrays."""

import math
import os
from typing import Any

import numpy as np

from pipeline.data.kernel import kernel
from pipeline.data.part import REWARD, TERMINATED, TRUNCATED, VALID, Part
from pipeline.data.schema import Columns, as_array, check_names, differences, leaves_of
from pipeline.data.tree import flatten, rename, show

_SCALARS = {REWARD: np.float32, TERMINATED: np.bool_, TRUNCATED: np.bool_, VALID: np.bool_}


def part_from_arrays(given: dict[str, Any], after: Part | None) -> Part:
    """Copies `[T, E, ...]` arrays. Wherever `next_obs` is not the next `obs`, the rows are cut."""
    check_names(given.keys() & {"cut", "final_obs"}, "The chunk")
    arrays = {path: as_array(leaf, path) for path, leaf in flatten(given).items()}
    if REWARD not in arrays or arrays[REWARD].ndim < 2 or 0 in arrays[REWARD].shape:
        raise ValueError("reward must be an array of shape [T, E]: steps by environments.")
    shape = arrays[REWARD].shape[:2]
    arrays.setdefault(VALID, np.ones(shape, np.bool_))
    for path, array in arrays.items():
        if array.shape[:2] != shape or (path in _SCALARS and array.size != math.prod(shape)):
            raise ValueError(f"{show(path)} has shape {array.shape}, but [T, E] is {shape}.")

    obs = {path: array for path, array in arrays.items() if path[0] == "obs"}
    next_obs = {rename(path, "obs"): x for path, x in arrays.items() if path[0] == "next_obs"}
    if leaves_of(next_obs) != leaves_of(obs):
        different = differences(leaves_of(next_obs), leaves_of(obs), "obs")
        raise ValueError(f"next_obs must be like obs. In next_obs, {different}.")
    columns: Columns = {
        path: array.reshape(shape).astype(_SCALARS[path], "C") if path in _SCALARS else array.copy()
        for path, array in arrays.items()
        if path[0] not in ("obs", "next_obs")
    }

    frames = {
        path: np.ascontiguousarray(np.concatenate([x, next_obs[path][-1:]]))
        for path, x in obs.items()
    }
    cut = columns[TERMINATED] | columns[TRUNCATED]
    for path in obs:
        cut[:-1] |= _differs(next_obs[path][:-1], frames[path][1:-1])
    finals = {path: np.ascontiguousarray(next_obs[path][cut]) for path in obs}
    part = Part(columns, frames, cut, finals, key=os.urandom(8))
    if after is not None:
        if after.cut.shape[1] != shape[1] or part.schema != after.schema:
            raise ValueError("`after` has other columns or environments, so it is not continued.")
        part.follows = after.key
        moved = [_differs(frames[path][:1], after.frames[path][-1:]) for path in obs]
        part.restarted = np.any(moved, axis=(0, 1))
    return part


def _differs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """[T, E] bool: whether each row differs in any bit, so that NaN equals NaN."""
    differs = np.empty(a.shape[:2], np.bool_)
    word = np.uint32 if a.itemsize >= 4 else np.uint8
    _compare(*(np.frombuffer(np.ascontiguousarray(x), word) for x in (a, b)), differs.ravel())  # type: ignore[call-arg]
    return differs


@kernel
def _compare(a: np.ndarray, b: np.ndarray, differs: np.ndarray) -> None:
    size = len(a) // max(1, len(differs))
    for row in range(len(differs)):
        bits = 0
        for i in range(np.uint64(row * size), np.uint64((row + 1) * size)):
            bits |= a[i] ^ b[i]
        differs[row] = bits != 0
