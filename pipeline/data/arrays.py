"""Making a part out of a user's own arrays."""

import math
import os
from typing import Any

import numpy as np

from pipeline.data.blocks import empty
from pipeline.data.kernel import kernel
from pipeline.data.part import REWARD, TERMINATED, TRUNCATED, VALID, Part
from pipeline.data.schema import Columns, as_array, check_names, differences, leaves_of
from pipeline.data.tree import flatten, rename, show

_SCALARS = {REWARD: np.float32, TERMINATED: np.bool_, TRUNCATED: np.bool_, VALID: np.bool_}


def part_from_arrays(given: dict[str, Any], after: Part | None) -> Part:
    """Copies `[T, E, ...]` arrays. Wherever `next_obs` is not the next `obs`, the rows are cut."""
    obs, next_obs, columns = _sorted_out(given)
    cut, frames, finals = columns[TERMINATED] | columns[TRUNCATED], {}, {}
    for path, later in next_obs.items():
        frames[path] = empty((len(cut) + 1, *later.shape[1:]), later.dtype)
        frames[path][:-1], frames[path][-1] = obs[path], later[-1]
        _mark_changes(later[:-1], frames[path][1:-1], cut[:-1])
    for path, later in next_obs.items():
        finals[path] = later.reshape(cut.size, *later.shape[2:]).compress(cut.ravel(), axis=0)
    part = Part(columns, frames, cut, finals, key=os.urandom(8))
    if after is not None:
        if after.cut.shape[1] != cut.shape[1] or part.schema != after.schema:
            raise ValueError("`after` has other columns or environments, so it is not continued.")
        part.follows, part.restarted = after.key, np.zeros(cut.shape[1], np.bool_)
        for path in frames:
            _mark_changes(frames[path][0], after.frames[path][-1], part.restarted)
    return part


def _sorted_out(given: dict[str, Any]) -> tuple[Columns, Columns, Columns]:
    """`obs`, `next_obs` under the same paths, and copies of the other columns."""
    check_names(given.keys() & {"cut", "final_obs"}, "The chunk")
    leaves = flatten(given)
    shape = as_array(leaves.get(REWARD, ()), REWARD).shape[:2]
    if len(shape) < 2 or 0 in shape:
        raise ValueError("reward must be an array of shape [T, E]: steps by environments.")
    obs, next_obs, columns = {}, {}, {}
    for path, leaf in leaves.items():
        array, dtype = as_array(leaf, path), _SCALARS.get(path)
        if array.shape[:2] != shape or (dtype and array.size != math.prod(shape)):
            raise ValueError(f"{show(path)} has shape {array.shape}, but [T, E] is {shape}.")
        if path[0] == "obs":
            obs[path] = array
        elif path[0] == "next_obs":
            next_obs[rename(path, "obs")] = np.ascontiguousarray(array)
        else:
            columns[path] = array.reshape(shape).astype(dtype, "C") if dtype else array.copy()
    if VALID not in columns:
        columns[VALID] = np.ones(shape, np.bool_)
    if leaves_of(next_obs) != leaves_of(obs):
        different = differences(leaves_of(next_obs), leaves_of(obs), "obs")
        raise ValueError(f"next_obs must be like obs. In next_obs, {different}.")
    return obs, {path: next_obs[path] for path in obs}, columns


def _mark_changes(a: np.ndarray, b: np.ndarray, marks: np.ndarray) -> None:
    """Marks the rows that differ in any bit, so that NaN equals NaN. All are contiguous."""
    word = np.uint32 if a.itemsize >= 4 else np.uint8
    _compare(np.frombuffer(a, word), np.frombuffer(b, word), marks.ravel())


@kernel
def _compare(a: np.ndarray, b: np.ndarray, marks: np.ndarray) -> None:
    size = len(a) // max(1, len(marks))
    for row in range(len(marks)):
        bits = 0
        for i in range(np.uint64(row * size), np.uint64((row + 1) * size)):
            bits |= a[i] ^ b[i]
        marks[row] |= bits != 0
