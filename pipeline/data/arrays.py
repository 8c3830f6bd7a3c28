"""Making a part out of a user's own arrays."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.data.blocks import empty
from pipeline.data.checks import whole
from pipeline.data.kernel import kernel
from pipeline.data.part import REWARD, TERMINATED, TRUNCATED, VALID, Part
from pipeline.data.schema import Columns, as_array, check_names, differences, leaves_of
from pipeline.data.spec import MAX_FRAME_STACK
from pipeline.data.tree import flatten, rename, show

_SCALARS = {REWARD: np.float32, TERMINATED: np.bool_, TRUNCATED: np.bool_, VALID: np.bool_}


def part_from_arrays(
    given: dict[str, Any], after: Part | None = None, frame_stack: int | None = None
) -> Part:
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
    if frame_stack is not None:
        part = _unstacked(part, next_obs, whole("frame_stack", frame_stack, 1, MAX_FRAME_STACK))
    if after is not None:
        form = part.cut.shape[1], part.schema, part.frame_stack
        if form != (after.cut.shape[1], after.schema, after.frame_stack):
            raise ValueError("`after` has other columns or environments, so it is not continued.")
        part.follows, part.restarted = after.key, np.zeros(cut.shape[1], np.bool_)
        for path in frames:
            _mark_changes(frames[path][0], after.last_obs(path), part.restarted)
    return part


def _unstacked(stacked: Part, next_obs: Columns, depth: int) -> Part:
    """The same rows with each frame once, if their stacks can be put together again from that."""
    frames, finals, wrong = {}, {}, np.zeros_like(stacked.cut)
    for path, stacks in stacked.frames.items():
        if stacks.shape[2:3] != (depth,):
            shape = next_obs[path].shape
            raise ValueError(f"{show(path)} has shape {shape}, but must start [T, E, {depth}].")
        frames[path] = np.concatenate([stacks[0, :, :-1].swapaxes(0, 1), stacks[:, :, -1]])
        frames[path] = np.ascontiguousarray(frames[path])
        finals[path] = stacked.finals[path][:, -1].copy()
    part = replace(stacked, frames=frames, finals=finals, frame_stack=depth)
    for path, later in next_obs.items():
        part.read_obs(path, again := empty(later.shape, later.dtype))
        _mark_changes(again, stacked.frames[path][:-1], wrong)
        part.read_next_obs(path, again)
        _mark_changes(again, later, wrong)
    if len(rows := np.argwhere(wrong & part.columns[VALID])):
        raise ValueError(
            f"The stacks of row {rows[0].tolist()} are not like FrameStackObservation's: next_obs "
            "must be obs moved on by one frame, and an episode must start with its first frame "
            "repeated. Only a chunk's first step may start with any stack."
        )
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
