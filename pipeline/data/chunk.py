"""Time-major experience, as users read it."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch

from pipeline.data.batches import Batch, at_once, padded, spaced, split
from pipeline.data.blocks import aligned, aligned_copy
from pipeline.data.checks import chosen, whole
from pipeline.data.part import VALID, Part
from pipeline.data.rows import Rows, observations
from pipeline.data.transfer import upload, upload_columns
from pipeline.data.tree import Path, rename, unflatten

Device = str | torch.device
_SIDES = ("obs", "next_obs")


class Chunk:
    """`[T, E, ...]` columns from one worker or, as a rollout, from all of them side by side.

    Every read returns fresh tensors, so keeping or editing one changes nothing else.

    Attributes:
        index: 0, 1, ... as delivered.
        worker: The worker that made it. None for a rollout.
        policy_version: The version that acted. In a rollout, the oldest one.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        index: int = 0,
        worker: int | None = 0,
        policy_version: int = 0,
        seed: int | None = None,
    ) -> None:
        self.parts = parts
        self.index = index
        self.worker = worker
        self.policy_version = policy_version
        self._seed = seed
        #: By device, the columns that `minibatches` has put there.
        self._ready: dict[torch.device, dict[str, Rows]] = {}

    @classmethod
    def from_arrays(
        cls,
        *,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        after: "Chunk | None" = None,
        frame_stack: int | None = None,
        **extras: Any,
    ) -> "Chunk":
        """Copies your own `[T, E, ...]` arrays or tensors, or dicts and tuples of them.

        `after` is the chunk that this one continues. Two rows are steps of one episode only if the
        first has no flag set and its `next_obs` is the second's `obs`.

        With `frame_stack`, observations are stacks of that many frames, and each frame is kept
        once. Such a chunk fits a buffer that a run with that `frame_stack` feeds.
        """
        from pipeline.data.arrays import part_from_arrays  # workers need not load numba

        given = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        given |= {"terminated": terminated, "truncated": truncated, **extras}
        part = part_from_arrays(given, after.parts[0] if after else None, frame_stack)
        return cls([part], index=after.index + 1 if after else 0)

    @cached_property
    def steps(self) -> int:
        """The number of real transitions."""
        return sum(part.steps for part in self.parts)

    def tensors(self, device: Device = "cpu", columns: Sequence[str] | None = None) -> Batch:
        """A dict of `[T, E, ...]` tensors. Rows where `valid` is false are not transitions."""
        return self._whole(self._names(columns), torch.device(device), flat=False)

    def transitions(self, device: Device = "cpu", columns: Sequence[str] | None = None) -> Batch:
        """The valid rows, time-major, as a dict of `[steps, ...]` tensors."""
        return self._whole(self._names(columns), torch.device(device), flat=True)

    def minibatches(
        self, size: int, device: Device = "cpu", columns: Sequence[str] | None = None
    ) -> Iterator[Batch]:
        """Every transition once, in batches of `size` and one of what is left.

        Each call shuffles anew. That depends on the run's seed or, for your own arrays, on their
        values, and never on the global random state.
        """
        size, device = whole("size", size, 1), torch.device(device)
        ready, names = self._ready.setdefault(device, {}), self._names(columns)
        for name in names:
            if name in _SIDES and name not in ready:
                ready |= observations(self.parts, device)
            elif name not in ready:
                ready[name] = Rows({p: upload([self._read_flat(p)], device) for p in names[name]})
        sources = [ready[name] for name in names]
        count = at_once(size, sum(source.row_bytes for source in sources), device)
        shuffled, step = self._rng.permutation(self.steps), size
        if count > 1:
            shuffled, step = spaced(shuffled, size), count * padded(size)
        order = upload([shuffled], device)

        def select(rows: torch.Tensor) -> Batch:
            leaves: dict[Path, torch.Tensor] = {}
            for source in sources:
                leaves |= source.select(rows)
            return _batch(leaves)

        def make(rows: torch.Tensor) -> list[Batch]:
            if rows.numel() <= size:
                return [select(rows)]
            with torch.inference_mode(False):  # the later ones may be asked for outside it
                return split(select(rows), size)

        starts = range(0, len(shuffled), step)
        return (batch for start in starts for batch in make(order[start : start + step]))

    def __getitem__(self, name: str) -> NoReturn:
        raise TypeError(f"Read a chunk's columns with chunk.tensors()[{name!r}].")

    def __repr__(self) -> str:
        return (
            f"Chunk(index={self.index}, worker={self.worker}, "
            f"policy_version={self.policy_version}, steps={self.steps})"
        )

    @cached_property
    def _rng(self) -> np.random.Generator:
        seed = self._seed
        if seed is None:  # so that a user's chunks, which all have index 0, are not shuffled alike
            seed = sum(zlib.crc32(x.tobytes()) for x in self.parts[0].columns.values())
        return np.random.default_rng([seed, self.index])

    @cached_property
    def _shape(self) -> tuple[int, int]:
        return len(self.parts[0].cut), sum(part.cut.shape[1] for part in self.parts)

    def _names(self, columns: Sequence[str] | None) -> dict[str, list[Path]]:
        """These columns, each with its leaves."""
        part, leaves = self.parts[0], defaultdict(list)
        for path in (*part.frames, *(rename(p, "next_obs") for p in part.frames), *part.columns):
            leaves[str(path[0])].append(path)
        return {name: leaves[name] for name in chosen(columns, leaves, "The chunk")}

    def _whole(self, names: dict[str, list[Path]], device: torch.device, flat: bool) -> Batch:
        paths = [path for leaves in names.values() for path in leaves]
        read, on_host = self._read_flat if flat else self._read, device.type == "cpu"
        # Observations are picked from their frames, unless the host is to have every row.
        picked = not on_host or (flat and self.steps < math.prod(self._shape))
        sides = [name for name in _SIDES if name in names] if picked else []
        arrays = {path: read(path) for path in paths if path[0] not in sides}
        tensors = upload_columns(arrays, device)
        rows = observations(self.parts, device, valid_only=flat) if sides else {}
        for name in sides:
            for path, column in rows[name].select().items():
                tensors[path] = column if flat else column.unflatten(0, self._shape)
        return _batch({path: tensors[path] for path in paths})

    def _read(self, path: Path) -> np.ndarray:
        if path[0] not in _SIDES:
            pieces = [part.columns[path] for part in self.parts]
            column = aligned(self._shape + pieces[0].shape[2:], pieces[0].dtype)
            return np.concatenate(pieces, axis=1, out=column)
        source = rename(path, "obs")
        read = Part.read_obs if path[0] == "obs" else Part.read_next_obs
        dtype, shape = self.parts[0].obs_leaf(source)
        column, start = aligned(self._shape + shape, dtype), 0
        for part in self.parts:
            end = start + part.cut.shape[1]
            read(part, source, column[:, start:end])
            start = end
        return column

    def _read_flat(self, path: Path) -> np.ndarray:
        column = self._read(path)
        if self.steps == column.shape[0] * column.shape[1]:
            return column.reshape(self.steps, *column.shape[2:])
        return aligned_copy(column[self._read(VALID)])


def _batch(leaves: dict[Path, torch.Tensor]) -> Batch:
    batch: Batch = unflatten(leaves)
    return batch
