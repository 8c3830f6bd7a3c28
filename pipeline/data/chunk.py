"""Time-major experience, as users read it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch

from pipeline.data.batches import Batch, at_once, padded, spaced, split
from pipeline.data.blocks import aligned, aligned_copy
from pipeline.data.checks import whole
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
        seed: int = 0,
    ) -> None:
        self.parts = parts
        self.index = index
        self.worker = worker
        self.policy_version = policy_version
        self._seed = seed
        #: By device, the columns that `minibatches` has put there.
        self._ready: dict[torch.device, dict[Path, Rows]] = {}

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
        **extras: Any,
    ) -> "Chunk":
        """Copies your own `[T, E, ...]` arrays or tensors, or dicts and tuples of them.

        `after` is the chunk that this one continues. Two rows are steps of one episode only if the
        first has no flag set and its `next_obs` is the second's `obs`.
        """
        from pipeline.data.arrays import part_from_arrays  # workers need not load numba

        given = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        given |= {"terminated": terminated, "truncated": truncated, **extras}
        if after is None:
            return cls([part_from_arrays(given, None)])
        return cls([part_from_arrays(given, after.parts[0])], index=after.index + 1)

    @cached_property
    def steps(self) -> int:
        """The number of real transitions."""
        return sum(part.steps for part in self.parts)

    def tensors(self, device: Device = "cpu", columns: Sequence[str] | None = None) -> Batch:
        """A dict of `[T, E, ...]` tensors. Rows where `valid` is false are not transitions."""
        return self._whole(self._paths(columns), torch.device(device), flat=False)

    def transitions(self, device: Device = "cpu", columns: Sequence[str] | None = None) -> Batch:
        """The valid rows, time-major, as a dict of `[steps, ...]` tensors."""
        return self._whole(self._paths(columns), torch.device(device), flat=True)

    def minibatches(
        self, size: int, device: Device = "cpu", columns: Sequence[str] | None = None
    ) -> Iterator[Batch]:
        """Every transition once, in batches of `size` and one of what is left.

        Each call shuffles anew, from the run's seed and not from the global random state.
        """
        size, device = whole("size", size, 1), torch.device(device)
        ready, paths = self._ready.setdefault(device, {}), self._paths(columns)
        for path in paths:
            if path in ready:
                continue
            if path[0] in _SIDES:
                ready |= observations(self.parts, rename(path, "obs"), device)
            else:
                ready[path] = Rows(upload([self._read_flat(path)], device))
        count = at_once(size, sum(ready[path].row_bytes for path in paths), device)
        shuffled, step = self._rng.permutation(self.steps), size
        if count > 1:
            shuffled, step = spaced(shuffled, size), count * padded(size)
        order = upload([shuffled], device)

        def make(rows: torch.Tensor) -> list[Batch]:
            if rows.numel() <= size:
                return [_batch({path: ready[path].select(rows) for path in paths})]
            with torch.inference_mode(False):  # the later ones may be asked for outside it
                return split(_batch({path: ready[path].select(rows) for path in paths}), size)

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
        return np.random.default_rng([self._seed, self.index])

    @cached_property
    def _shape(self) -> tuple[int, int]:
        return len(self.parts[0].cut), sum(part.cut.shape[1] for part in self.parts)

    def _paths(self, columns: Sequence[str] | None) -> list[Path]:
        part = self.parts[0]
        paths = [*part.frames, *(rename(path, "next_obs") for path in part.frames), *part.columns]
        if columns is None:
            return paths
        if isinstance(columns, str):
            raise TypeError(f"columns takes a list of names, such as [{columns!r}].")
        known = dict.fromkeys(path[0] for path in paths)
        for name in columns:
            if name not in known:
                raise KeyError(f"The chunk has no column {name!r}. It has {list(known)}.")
        return [path for path in paths if path[0] in columns]

    def _whole(self, paths: list[Path], device: torch.device, flat: bool) -> Batch:
        read = self._read_flat if flat else self._read
        if device.type == "cpu":
            return _batch({path: torch.from_numpy(read(path)) for path in paths})
        tensors = upload_columns({p: read(p) for p in paths if p[0] not in _SIDES}, device)
        for source in dict.fromkeys(rename(p, "obs") for p in paths if p[0] in _SIDES):
            for path, rows in observations(self.parts, source, device, valid_only=flat).items():
                if path in paths:
                    column = rows.select()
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
