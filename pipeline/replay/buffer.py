"""The replay buffer that users call."""

import functools
import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Concatenate, Self

import numpy as np
import torch

from pipeline.data.batches import Batch, spaced
from pipeline.data.checks import chosen, whole
from pipeline.data.chunk import Chunk, Device
from pipeline.data.ids import id_array, join_ids
from pipeline.data.schema import as_array, scalar
from pipeline.data.tensors import usable_device
from pipeline.data.transfer import download
from pipeline.replay import files
from pipeline.replay.ahead import Ahead
from pipeline.replay.breaks import Breaks
from pipeline.replay.links import ROW
from pipeline.replay.memory import Memory, SharedMemory, check_room
from pipeline.replay.priorities import Prioritized
from pipeline.replay.shards import Rules, by_shard, length
from pipeline.replay.steps import Steps
from pipeline.replay.store import Store
from pipeline.replay.view import View

_MAX_CAPACITY = 10**9


def locked[B: "ReplayBuffer", **P, R](
    method: Callable[Concatenate[B, P], R],
) -> Callable[Concatenate[B, P], R]:
    """Runs a method alone, on a buffer that is up to date."""

    def run(self: B, args: Any, kwargs: Any) -> R:
        self._catch_up()
        return method(self, *args, **kwargs)

    @functools.wraps(method)
    def wrapper(self: B, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._memory.alone(run, self, args, kwargs)

    return wrapper


class ReplayBuffer:
    """The newest `capacity` transitions, with each observation stored once.

    It takes its columns from the first thing added. A call that raises changes nothing.

    Args:
        capacity: Transitions held.
        device: Where the bulk columns live, and where samples are delivered by default.
        gamma: The discount of n-step returns.
        n_step: A sample's `reward`, `next_obs` and flags are taken over up to this many steps.
        priority: `Prioritized(...)`, or None to draw uniformly.
        window: `(before, after)`. Samples hold that many neighbours of each drawn row.
        shared: Lives in host memory that other processes can add to and sample. Pass it to them.
        seed: Seeds the draws. None takes a fresh seed.
    """

    def __init__(
        self,
        capacity: int,
        device: Device = "cpu",
        *,
        gamma: float = 0.99,
        n_step: int = 1,
        priority: Prioritized | None = None,
        window: tuple[int, int] | None = None,
        shared: bool | SharedMemory = False,
        seed: int | None = 0,
    ) -> None:
        check_room(whole("capacity", capacity, 1) * ROW.itemsize)
        self.capacity = whole("capacity", capacity, 1, _MAX_CAPACITY)
        if not (priority is None or isinstance(priority, Prioritized)):
            raise TypeError(f"priority must be pl.Prioritized(...) or None, not {priority!r}.")
        self.device, self.priority, self.shared = usable_device(device), priority, bool(shared)
        if shared and self.device.type != "cpu":
            raise ValueError(
                "A shared buffer lives on the host. Use sample(n, device=...) for a GPU."
            )
        self._view = View(gamma, n_step, window)
        seed = secrets.randbits(63) if seed is None else whole("seed", seed, 0)
        kind = SharedMemory if shared else Memory
        self._memory = shared if isinstance(shared, SharedMemory) else kind()
        reserved = self._view.own_names(weighted=priority is not None)
        self._store = Store(
            self.capacity, self._rules(), self.device, priority, reserved, self._memory, seed
        )
        self._shards = self._store.shards
        self._ahead = None if priority else Ahead(self._store)  # priorities change between samples
        self._steps: Steps | None = None
        self._breaks = Breaks() if n_step > 1 or window else None
        #: Ids and priorities that are on their way from a GPU.
        self._updates: list[Callable[[], list[Any]]] = []

    # Adding

    @locked
    def add(self, chunk: Chunk) -> Sequence[int]:
        """Adds a chunk's valid rows, and returns the `range` of their ids, which are never reused.

        A column `priority` sets initial priorities. Without one, rows get the largest so far.
        """
        if not isinstance(chunk, Chunk):
            raise TypeError(
                f"add takes a pl.Chunk, not {type(chunk).__name__}. See Chunk.from_arrays."
            )
        self._stop_drawing_ahead()  # a pool may place rows at random
        store, added = self._store, []
        priorities = list(map(store.initial_priorities, chunk.parts))
        for part in chunk.parts:
            store.admit(part.schema, part.frame_stack)
        for part, initial in zip(chunk.parts, priorities, strict=True):
            if self._breaks:
                self._breaks.note_part(part)
            worker = part.worker if chunk.worker is None else chunk.worker
            added.append(store.add(self._shards.place(worker, store.rng), part, initial))
        return join_ids(added)

    def add_step(
        self,
        *,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        **extras: Any,
    ) -> range:
        """Adds one transition of one environment, without a batch axis.

        It continues the last step if that had no flag set and its `next_obs` is this `obs`.
        """
        step = {"obs": obs, "action": action, "next_obs": next_obs, **extras}
        outcome = scalar(reward), _flag(terminated, "terminated"), _flag(truncated, "truncated")
        return self._memory.alone(self._add_step, step, outcome)

    @locked
    def repeat(self, ids: Any) -> Sequence[int]:
        """Appends these rows again, with the largest priority so far, and returns their new ids."""
        ids = id_array(ids)
        self._shards.slots(ids)  # refuses those that are not live
        groups = by_shard(ids)
        for shard, own, _ in groups:
            if len(own) > (room := self._shards.size[shard]):
                raise ValueError(f"Cannot repeat {len(own)} rows where there is room for {room}.")
        added = [self._store.repeat(shard, own) for shard, own, _ in groups]
        if len(added) <= 1:
            return join_ids(added)
        new = np.empty_like(ids)
        for (_, _, places), each in zip(groups, added, strict=True):
            new[places] = id_array(each)
        return list(new.tolist())

    # Reading

    def sample(
        self, n: int, device: Device | None = None, columns: Sequence[str] | None = None
    ) -> Batch:
        """Draws `n` rows with replacement. Adds `discount`, `id` and, if prioritized, `weight`.

        Given `columns`, it builds only those.
        """
        if type(n) is not int or n < 1:
            n = whole("n", n, 1)
        target = self.device if device is None else usable_device(device)
        return self._memory.alone(self._sample, n, target, columns)

    @locked
    def all(self, device: Device | None = None, columns: Sequence[str] | None = None) -> Batch:
        """Every row as `sample` would give it, by id."""
        if self._store.schema is None:
            raise ValueError("The buffer is empty, and has no columns yet.")
        target = self.device if device is None else usable_device(device)
        ids = np.concatenate([id_array(held) for held in self._shards.held()])
        # Nothing was drawn, so there is no bias to correct.
        weights = np.ones(len(ids), np.float32) if self.priority else None
        return self._view.read(self._store, ids, weights, target, self._wanted(columns))

    @locked
    def total_reward(self, ids: Any) -> float:
        """The sum of these rows' own rewards."""
        slots = self._shards.slots(id_array(ids))
        return float(self._store.rows["reward"][slots].sum(dtype=np.float64))

    def __len__(self) -> int:
        return length(self._memory.alone(self._rings))

    @property
    @locked
    def ids(self) -> Sequence[int]:
        """The ids of the rows held."""
        return join_ids(self._shards.held())

    @property
    @locked
    def nbytes(self) -> int:
        """All storage, on the host and the device."""
        return self._store.nbytes

    @property
    def gamma(self) -> float:
        """Like `n_step`, it can be changed at any time, for all the rows held."""
        return self._view.gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._read_with(gamma=gamma)

    @property
    def n_step(self) -> int:
        return self._view.n_step

    @n_step.setter
    def n_step(self, n_step: int) -> None:
        self._read_with(n_step=n_step)

    @property
    def window(self) -> tuple[int, int] | None:
        return self._view.window

    # Priorities

    def update_priorities(self, ids: Any, values: Any) -> None:
        """Evicted ids are ignored, and of duplicates the last wins.

        CUDA tensors are copied without waiting and applied by the next call, which is then the one
        to raise if they are bad.
        """
        self._need_priorities()
        if getattr(ids, "is_cuda", False) or getattr(values, "is_cuda", False):
            self._updates.append(download(ids, values))
        else:
            self._prioritize_locked(ids, values)

    @locked
    def priorities(self, ids: Any) -> torch.Tensor:
        """These rows' priorities, as float64 on the host."""
        self._need_priorities()
        assert self._store.tree is not None
        return torch.from_numpy(self._store.tree.values[self._shards.slots(id_array(ids))])

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. It can be changed at any time."""
        return self._need_priorities().beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._need_priorities().beta = beta

    # Removing and saving

    @locked
    def drop_oldest(self, n: int) -> None:
        """Drops `n` rows, or as many as there are. In a pool, each shard gives up its share."""
        for shard, share in self._shards.shares(whole("n", n, 0)):
            self._store.drop_oldest(shard, share)

    def clear(self) -> None:
        """Drops every row. Ids go on from where they were."""
        self.drop_oldest(self.capacity)

    @locked
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes everything to one file, which replaces any earlier one only when it is whole."""
        self._stop_drawing_ahead()
        files.save(path, type(self)._KIND, self._options(), self._store)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], device: Device = "cpu", shared: bool = False
    ) -> Self:
        """Reads a saved buffer. Rows added afterwards start new episodes."""
        ReplayBuffer(1, device, shared=shared)  # a fault in these arguments is not the file's
        with files.opened(path, cls._KIND) as saved:
            buffer = cls(**saved.options, device=device, shared=shared)
            if saved.schema:
                buffer._store.admit(saved.schema, saved.frame_stack)
            saved.restore(buffer._store)
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.shared:
            raise TypeError(
                "Only a buffer with shared=True can be passed on. To copy one, save and load it."
            )
        options = self._options() | {"priority": self.priority and replace(self.priority)}
        options |= {"seed": self._store.seed, "shared": self._memory}
        return _attach, (type(self), options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} of {self.capacity:,} rows on {self.device})"

    # What a pool does differently

    _KIND = "ReplayBuffer"

    def _rules(self) -> Rules:
        return Rules()

    def _options(self) -> dict[str, Any]:
        return {"capacity": self.capacity, "priority": self.priority, **vars(self._view)}

    # Helpers

    def _catch_up(self, patient: bool = False) -> None:
        if self.shared and self._store.pid != self._memory.pid:
            self._steps = None  # that episode is another process's
        self._store.refresh()
        if self._steps and not (patient and self._steps.can_wait(self._view.n_step - 1)):
            self._steps.flush()
        while self._updates:
            self._prioritize(*self._updates.pop(0)())

    def _rings(self) -> np.ndarray:
        """Which ids are live, with any steps that are still saved up."""
        self._catch_up(patient=not self._view.window)  # which could reach rows that they evict
        return self._shards.after(self._steps.count if self._steps else 0)

    @locked
    def _read_with(self, /, **changes: Any) -> None:
        self._stop_drawing_ahead()
        self._view = replace(self._view, **changes)

    def _wanted(self, columns: Sequence[str] | None) -> list[str] | None:
        if columns is None or self._store.schema is None:
            return None
        return chosen(columns, self._names, "A sample")

    @functools.cached_property
    def _names(self) -> list[str]:
        return self._view.names(self._store)

    def _sample(self, n: int, target: torch.device, columns: Sequence[str] | None) -> Batch:
        rings, wanted = self._rings(), self._wanted(columns)
        if self._ahead:
            return self._ahead.sample(rings, n, target, wanted, self._draw)
        return self._draw(rings, n, target, wanted, 1)

    def _draw(
        self, rings: np.ndarray, n: int, target: torch.device, columns: list[str] | None, count: int
    ) -> Batch:
        ids, weights = self._store.draw(rings, n, count)
        if self._steps:
            self._steps.flush_for(ids, self._view.n_step - 1)
        return self._view.read(self._store, spaced(ids, n), weights, target, columns)

    def _stop_drawing_ahead(self) -> None:
        if self._ahead:
            self._ahead.give_back()

    def _add_step(self, step: dict[str, Any], outcome: tuple[float, bool, bool]) -> range:
        if self.shared or self._updates or self._steps is None:
            self._catch_up()
        self._stop_drawing_ahead()
        self._steps = self._steps or Steps(self._store, step, self._breaks)
        return self._steps.add(step, *outcome)

    def _prioritize(self, ids: Any, values: Any) -> None:
        ids = id_array(ids)
        if getattr(values, "dtype", None) is torch.bfloat16:
            values = values.float()
        values = self._need_priorities().checked(as_array(values, ("values",)))
        if len(values) != len(ids):
            raise ValueError(f"There are {len(ids)} ids but {len(values)} priorities.")
        self._store.prioritize(ids, values)

    _prioritize_locked = locked(_prioritize)

    def _need_priorities(self) -> Prioritized:
        if self.priority is None:
            raise ValueError(
                "This buffer draws uniformly. Build it with priority=pl.Prioritized()."
            )
        return self.priority


def _flag(value: Any, name: str) -> bool:
    """A list that holds False is truthy."""
    return bool(scalar(value, name) if isinstance(value, (list, tuple, dict)) else value)


def _attach[B: "ReplayBuffer"](cls: type[B], options: dict[str, Any]) -> B:
    buffer = cls(**options)
    buffer._store.pid = 0
    return buffer
