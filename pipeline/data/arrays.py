"""Making a part out of a user's own arrays."""

import math
import os
from typing import Any

import numpy as np

from pipeline.data.blocks import BYTE, empty
from pipeline.data.checks import whole
from pipeline.data.kernel import kernel
from pipeline.data.part import REWARD, TERMINATED, TRUNCATED, VALID, Part
from pipeline.data.schema import Columns, as_array, check_names, differences, leaves_of
from pipeline.data.spec import MAX_FRAME_STACK
from pipeline.data.tree import flatten, rename, show

_PIECE_BYTES, _WORD = 2**19, np.dtype(np.uint32)
_SCALARS = {REWARD: np.float32, TERMINATED: np.bool_, TRUNCATED: np.bool_, VALID: np.bool_}


def part_from_arrays(
    given: dict[str, Any], after: Part | None = None, frame_stack: int | None = None
) -> Part:
    """Copies `[T, E, ...]` arrays. Wherever `next_obs` is not the next `obs`, the rows are cut."""
    obs, next_obs, columns = _sorted_out(given)
    cut, frames, finals = columns[TERMINATED] | columns[TRUNCATED], {}, {}
    for path, later in next_obs.items():
        _mark_changes(later[:-1], obs[path][1:], cut[:-1])
    if frame_stack is not None:
        frame_stack = whole("frame_stack", frame_stack, 1, MAX_FRAME_STACK)
        _check_stacks(obs, next_obs, cut, columns[VALID], frame_stack)
    history = (frame_stack or 1) - 1
    for path, seen in obs.items():
        newest, later = seen, next_obs[path]
        if frame_stack:
            newest, later = newest[:, :, -1], later[:, :, -1]
        frames[path] = own = empty((history + len(cut) + 1, *later.shape[1:]), later.dtype)
        own[history:-1], own[-1] = newest, later[-1]
        finals[path] = np.ascontiguousarray(later[cut])
        if history:
            own[:history] = seen[0, :, :-1].swapaxes(0, 1)
    part = Part(columns, frames, cut, finals, frame_stack, key=os.urandom(8))
    if after is not None:
        _check_continues(part, after)
        part.follows, part.restarted = after.key, np.zeros(cut.shape[1], np.bool_)
        for path, seen in obs.items():
            _mark_changes(seen[0], after.last_obs(path), part.restarted)
    return part


def _check_stacks(
    obs: Columns, next_obs: Columns, cut: np.ndarray, valid: np.ndarray, depth: int
) -> None:
    """Refuses those that could not be put together again from each one's newest frame."""
    wrong, starts = np.zeros_like(cut), np.zeros_like(cut)
    starts[1:] = (cut | ~valid)[:-1] & valid[1:]
    for path, stacks in obs.items():
        if stacks.shape[2:3] != (depth,):
            shape = stacks.shape
            raise ValueError(f"{show(path)} has shape {shape}, but must start [T, E, {depth}].")
        _mark_changes(next_obs[path][:, :, :-1], stacks[:, :, 1:], wrong)
        first, uneven = stacks[starts], wrong[starts]
        _mark_changes(first[:, :-1], first[:, 1:], uneven)
        wrong[starts] = uneven
    if len(rows := np.argwhere(wrong & valid)):
        raise ValueError(
            f"The stacks of row {rows[0].tolist()} are not like FrameStackObservation's: next_obs "
            "must be obs moved on by one frame, and an episode must start with its first frame "
            "repeated. Only a chunk's first step may start with any stack."
        )


def _check_continues(part: Part, after: Part) -> None:
    if (width := part.cut.shape[1]) != after.cut.shape[1]:
        raise ValueError(
            f"`after` has {after.cut.shape[1]} environments, but these arrays have {width}. Keep "
            "them all, and pass valid= with False for those that have finished."
        )
    if (part.schema, part.frame_stack) != (after.schema, after.frame_stack):
        why = differences(part.schema, after.schema, "`after`") or "frame_stack differs"
        raise ValueError(f"`after` has other columns, so it is not continued: {why}.")


def _sorted_out(given: dict[str, Any]) -> tuple[Columns, Columns, Columns]:
    """`obs`, `next_obs` under the same paths, and copies of the other columns."""
    check_names(given.keys() & {"cut", "final_obs"}, "The chunk")
    leaves = flatten(given)
    shape = as_array(leaves.get(REWARD, ()), REWARD).shape[:2]
    if len(shape) < 2 or 0 in shape:
        raise ValueError(
            "reward must be an array of shape [T, E]: steps by environments. For flat data, pass "
            "each column as x[:, None]."
        )
    obs, next_obs, columns = {}, {}, {}
    for path, leaf in leaves.items():
        array, dtype = as_array(leaf, path), _SCALARS.get(path)
        if array.shape[:2] != shape or (dtype and array.size != math.prod(shape)):
            raise ValueError(f"{show(path)} has shape {array.shape}, but [T, E] is {shape}.")
        if path[0] == "obs":
            obs[path] = array
        elif path[0] == "next_obs":
            next_obs[rename(path, "obs")] = array
        else:
            columns[path] = array.reshape(shape).astype(dtype, "C") if dtype else array.copy()
    if VALID not in columns:
        columns[VALID] = np.empty(shape, np.bool_)
        columns[VALID].fill(True)  # quicker than `np.ones`
    if leaves_of(next_obs) != leaves_of(obs):
        found, expected = (
            {rename(p, "next_obs"): x for p, x in leaves_of(each).items()}
            for each in (next_obs, obs)
        )
        raise ValueError(f"next_obs must be like obs: {differences(found, expected, 'obs')}.")
    return obs, {path: next_obs[path] for path in obs}, columns


def _mark_changes(a: np.ndarray, b: np.ndarray, marks: np.ndarray) -> None:
    """Marks the rows that differ in any bit, so that NaN equals NaN. `marks` is contiguous."""
    if a.nbytes > _PIECE_BYTES and len(a) > 1:  # in pieces, as a view may need copying
        rows = max(1, len(a) * _PIECE_BYTES // a.nbytes)
        for i in range(0, len(a), rows):
            _mark_changes(a[i : i + rows], b[i : i + rows], marks[i : i + rows])
    else:
        word = _WORD if a.itemsize >= 4 else BYTE
        _compare(np.frombuffer(a.ravel(), word), np.frombuffer(b.ravel(), word), marks.ravel())


@kernel
def _compare(a: np.ndarray, b: np.ndarray, marks: np.ndarray) -> None:
    size = len(a) // max(1, len(marks))
    for row in range(len(marks)):
        bits = 0
        for i in range(np.uint64(row * size), np.uint64((row + 1) * size)):
            bits |= a[i] ^ b[i]
        marks[row] |= bits != 0
