"""One worker's experience as NumPy columns, with every observation held once."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from pipeline.data.schema import Columns, Leaf, Schema, leaves_of
from pipeline.data.tree import Path, rename

OBS: Path = ("obs",)
ACTION: Path = ("action",)
REWARD: Path = ("reward",)
TERMINATED: Path = ("terminated",)
TRUNCATED: Path = ("truncated",)
VALID: Path = ("valid",)
CUT: Path = ("cut",)
STATE: Path = ("state",)
_PIECE_BYTES = 2**16


@dataclass(eq=False)
class Part:
    """T steps of E environments. A chunk has one part, and a rollout one for each worker.

    A row's `next_obs` is the next row's `obs`, unless the row is `cut`: then it is in `finals`, and
    nothing that follows belongs with it. Parts are never written to, and never handed to users.
    """

    #: [T, E, ...]: action, reward, terminated, truncated, valid and the extras.
    columns: Columns
    #: [history + T + 1, E, ...]: the observations, after the frames that the first stack needs.
    frames: Columns
    #: [T, E] bool.
    cut: np.ndarray
    #: [cut.sum(), ...]: the `next_obs` of the cut rows, in their order.
    finals: Columns
    frame_stack: int | None = None
    worker: int = 0
    #: Rows link to those of an earlier part only if `follows` is that part's `key`.
    key: Hashable = None
    follows: Hashable = None
    #: [E] bool: the environments that start afresh even so.
    restarted: np.ndarray | None = None

    @classmethod
    def from_wire(
        cls, arrays: Columns, frame_stack: int | None, worker: int, incarnation: int, sequence: int
    ) -> "Part":
        frames, columns, finals = {}, {}, {}
        for path, array in arrays.items():
            if path[0] == "obs":
                frames[path], finals[path] = array, arrays[rename(path, "final_obs")]
            elif path[0] not in ("final_obs", "cut"):
                columns[path] = array
        follows = (incarnation, sequence - 1) if sequence else None
        key = (incarnation, sequence)
        return cls(columns, frames, arrays[CUT], finals, frame_stack, worker, key, follows)

    def to_wire(self) -> Columns:
        finals = {rename(path, "final_obs"): array for path, array in self.finals.items()}
        return {**self.frames, **self.columns, CUT: self.cut, **finals}

    @cached_property
    def steps(self) -> int:
        return int(np.count_nonzero(self.columns[VALID]))

    @cached_property
    def schema(self) -> Schema:
        """One row of each column, with `obs` as a single frame."""
        return leaves_of(self.frames | self.columns, skip=2)

    @cached_property
    def stacks(self) -> np.ndarray:
        """[T + 1, E, depth]: the frames of each row's `obs`, as positions in the flat `frames`.

        An episode's first frame is repeated to fill its first stacks, as in Gymnasium.
        """
        (steps, width), depth = self.cut.shape, self.frame_stack or 1
        if depth == 1:
            return _unstacked(steps, width)
        t = np.arange(steps + 1)[:, None]
        first = np.zeros((steps + 1, width), np.int64)
        first[1:] = np.where(self.cut | ~self.columns[VALID], t[1:] + depth - 1, 0)
        np.maximum.accumulate(first, out=first)
        times = np.maximum(t[..., None] + np.arange(depth), first[..., None])
        return np.asarray(times * width + np.arange(width)[:, None])

    def obs_leaf(self, path: Path) -> Leaf:
        """One row of an `obs` column, as the policy and the learner see it."""
        dtype, shape = self.schema[path]
        return Leaf(dtype, (self.frame_stack, *shape) if self.frame_stack else shape)

    @cached_property
    def next_stacks(self) -> np.ndarray:
        """[T, E, depth]: the same for `next_obs`. The `finals` count on from the last frame."""
        steps, width, depth = self.stacks[1:].shape
        stacks = np.concatenate([self.stacks[:-1, :, 1:], self.stacks[1:, :, -1:]], axis=2)
        stacks[self.cut, -1] = (steps + depth) * width + np.arange(np.count_nonzero(self.cut))
        return stacks

    def flat_frames(self, path: Path) -> np.ndarray:
        frames = self.frames[path]
        return frames.reshape(frames.shape[0] * frames.shape[1], *frames.shape[2:])

    def read_obs(self, path: Path, out: np.ndarray) -> None:
        """Writes a column of `obs` into `out`, which is [T, E, ...]."""
        if self.frame_stack:
            self._stack(path, self.stacks, out)
        else:
            out[...] = self.frames[path][:-1]

    def read_next_obs(self, path: Path, out: np.ndarray) -> None:
        """Writes a column of `next_obs` into `out`, which is [T, E, ...]."""
        if self.frame_stack:
            self._stack(path, self.next_stacks, out)
            out[self.cut, -1] = self.finals[path]
        else:
            out[...] = self.frames[path][1:]
            out[self.cut] = self.finals[path]

    def next_obs_of(self, path: Path, rows: np.ndarray) -> np.ndarray:
        """The `next_obs` of these rows, counted time-major."""
        frames, stacks = self.flat_frames(path), self.next_stacks.reshape(self.cut.size, -1)[rows]
        stacked, ends = frames.take(stacks, axis=0, mode="clip"), self.cut.ravel()[rows]
        stacked[ends, -1] = self.finals[path][stacks[ends, -1] - len(frames)]
        return np.asarray(stacked if self.frame_stack else stacked[:, 0])

    def last_obs(self, path: Path) -> np.ndarray:
        """[E, ...]: the `obs` that would come after the last row."""
        if self.frame_stack:
            return np.asarray(self.flat_frames(path)[self.stacks[-1]])
        return np.asarray(self.frames[path][-1])

    def _stack(self, path: Path, stacks: np.ndarray, out: np.ndarray) -> None:
        """In pieces that stay in cache: a rollout's share of `out` is written by way of a copy."""
        frames, stacks = self.flat_frames(path), stacks[: len(out)]
        steps = max(1, _PIECE_BYTES // max(1, out[0].nbytes))
        for t in range(0, len(out), steps):
            frames.take(stacks[t : t + steps], axis=0, out=out[t : t + steps], mode="clip")


@lru_cache(maxsize=8)
def _unstacked(steps: int, width: int) -> np.ndarray:
    return np.arange((steps + 1) * width).reshape(steps + 1, width, 1)
