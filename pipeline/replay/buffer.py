"""The replay buffer that users call."""

import functools
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import numpy as np
import torch

from pipeline.data.checks import whole
from pipeline.data.chunk import Batch, Chunk, Device
from pipeline.data.ids import id_array, join_ids
from pipeline.data.part import Part
from pipeline.data.schema import Columns, Schema, as_array, scalar
from pipeline.data.tensors import usable_device
from pipeline.replay import files
from pipeline.replay.device import Courier, download
from pipeline.replay.links import ROW
from pipeline.replay.memory import Memory, SharedMemory, check_room
from pipeline.replay.priorities import Prioritized
from pipeline.replay.steps import Steps, schema_of_step
from pipeline.replay.store import PRIORITY, Store
from pipeline.replay.tables import Tensors
from pipeline.replay.view import View

P = ParamSpec("P")
R = TypeVar("R")
B = TypeVar("B", bound="ReplayBuffer")

_MAX_CAPACITY = 10**9


def locked(method: Callable[Concatenate[B, P], R]) -> Callable[Concatenate[B, P], R]:
    """Runs a method alone, on a buffer that is up to date."""

    @functools.wraps(method)
    def wrapper(self: B, /, *args: P.args, **kwargs: P.kwargs) -> R:
        self._memory.lock()
        try:
            self._catch_up()
            return method(self, *args, **kwargs)
        finally:
            self._memory.unlock()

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
        self._seed = secrets.randbits(63) if seed is None else whole("seed", seed, 0)
        self._rng = np.random.default_rng(self._seed)
        self._memory = (
            shared if isinstance(shared, Memory) else SharedMemory() if shared else Memory()
        )
        self._handles, self._pid = self._memory.array((1,), np.int64), os.getpid()
        largest = self._memory.array((1,), np.float64)
        self._stores = [
            Store(n, self.device, priority, self._memory, largest) for n in self._shares()
        ]
        self._courier = Courier(self.device)
        self._steps: Steps | None = None
        self._updates: list[tuple[Callable[[], Any], ...]] = []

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
        parts = [(part, self._stores[0].initial_priorities(part)) for part in chunk.parts]
        for part in chunk.parts:
            self._admit(part.schema, part.frame_stack)
        added = []
        for part, priorities in parts:
            shard = self._place(part.worker if chunk.worker is None else chunk.worker)
            added.append(self._append(shard, part, priorities))
        return added[0] if len(added) == 1 else join_ids(added)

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
        reward, terminated, truncated = scalar(reward), bool(terminated), bool(truncated)
        self._memory.lock()
        try:
            if self.shared or self._updates or self._steps is None:
                self._catch_up()
            steps = self._steps or self._begin_steps(step)
            values = steps.check(step)
            if self.priority and PRIORITY in values:
                self.priority.check(values[PRIORITY].astype(np.float64).ravel())
            if not steps.mid_episode:
                self._move_steps()
            steps.append(values, reward, terminated, truncated)
            end = self._next_id(self._step_shard) + steps.count
            if self.shared or steps.count == steps.room:
                self._flush_steps()
            return range(end - 1, end)
        finally:
            self._memory.unlock()

    @locked
    def repeat(self, ids: Any) -> Sequence[int]:
        """Appends these rows again, with the largest priority so far, and returns their new ids."""
        ids = id_array(ids)
        groups, new = list(self._live(ids)), np.empty_like(ids)
        for shard, own, _ in groups:
            if len(own) > (room := self._stores[shard].capacity):
                raise ValueError(f"Cannot repeat {len(own)} rows where there is room for {room}.")
        for shard, own, places in groups:
            added = self._named(shard, self._stores[shard].repeat(own))
            new[places] = id_array(added)
        return added if len(groups) == 1 else new.tolist()

    # Reading

    @locked
    def sample(self, n: int, device: Device | None = None) -> Batch:
        """Draws `n` rows with replacement. Adds `discount`, `id` and, if prioritized, `weight`."""
        if type(n) is not int or n < 1:
            n = whole("n", n, 1)
        masses = [store.tree.total if store.tree else len(store.ids) for store in self._stores]
        if not any(masses):
            why = "every priority is 0, and so is eps" if self._size() else "the buffer is empty"
            raise ValueError(f"Cannot sample: {why}.")
        points = self._rng.random(n)
        if self.priority:  # one draw from each of n equal shares of the mass
            points += np.arange(n)
        points *= sum(masses) / n if self.priority else sum(masses)
        gathered, computed = self._draw(points, masses)
        if self.priority:
            computed[("weight",)] = self.priority.weights(computed[("weight",)])
        return self._courier.deliver(gathered, computed, device)

    @locked
    def all(self, device: Device | None = None) -> Batch:
        """Every row as `sample` would give it, by id."""
        if self._stores[0].schema is None:
            raise ValueError("The buffer is empty, and has no columns yet.")
        gathered, computed = self._read([id_array(store.ids) for store in self._stores])
        if self.priority:  # nothing was drawn, so there is no bias to correct
            computed[("weight",)] = np.ones(self._size(), np.float32)
        return self._courier.deliver(gathered, computed, device)

    @locked
    def total_reward(self, ids: Any) -> float:
        """The sum of these rows' own rewards."""
        rewards = [self._stores[i].rewards(own) for i, own, _ in self._live(id_array(ids))]
        return float(sum(some.sum(dtype=np.float64) for some in rewards))

    @locked
    def __len__(self) -> int:
        return self._size()

    @property
    @locked
    def ids(self) -> Sequence[int]:
        """The ids of the rows held."""
        groups = [self._named(shard, store.ids) for shard, store in enumerate(self._stores)]
        return groups[0] if len(groups) == 1 else join_ids(groups)

    @property
    @locked
    def nbytes(self) -> int:
        """All storage, on the host and the device."""
        return sum(store.nbytes for store in self._stores)

    # Priorities

    def update_priorities(self, ids: Any, values: Any) -> None:
        """Evicted ids are ignored, and of duplicates the last wins.

        CUDA tensors are copied without waiting and applied by the next call, which is then the one
        to raise if they are bad.
        """
        self._need_priorities()
        if getattr(ids, "is_cuda", False) or getattr(values, "is_cuda", False):
            self._updates.append((download(ids), download(values)))
        else:
            self._prioritize_now(ids, values)

    @locked
    def priorities(self, ids: Any) -> torch.Tensor:
        """These rows' priorities, as float64 on the host."""
        self._need_priorities()
        ids = id_array(ids)
        values = np.empty(len(ids))
        for shard, own, places in self._live(ids):
            values[places] = self._stores[shard].priorities(own)
        return torch.from_numpy(values)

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
        size = self._size()
        n, seen, dropped = min(whole("n", n, 0), size), 0, 0
        for store in self._stores if n else ():
            seen += len(store.ids)
            store.drop_oldest(seen * n // size - dropped)
            dropped = seen * n // size

    def clear(self) -> None:
        """Drops every row. Ids go on from where they were."""
        self.drop_oldest(self.capacity)

    @locked
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes everything to one file, which replaces any earlier one only when it is whole."""
        files.save(path, type(self)._KIND, self._options(), self._rng, self._stores)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], device: Device = "cpu", shared: bool = False
    ) -> Self:
        """Reads a saved buffer. Rows added afterwards start new episodes."""
        ReplayBuffer(1, device, shared=shared)  # a fault in these arguments is not the file's
        with files.opened(path, cls._KIND) as saved:
            buffer = cls(**saved.options, device=device, shared=shared)
            if saved.schema:
                buffer._admit(saved.schema, saved.frame_stack)
            saved.restore(buffer._rng, buffer._stores)
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.shared:
            raise TypeError(
                "Only a buffer with shared=True can be passed on. To copy one, save and load it."
            )
        options = self._options() | {"priority": self.priority and replace(self.priority)}
        return _attach, (type(self), options | {"seed": self._seed, "shared": self._memory})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} of {self.capacity:,} rows on {self.device})"

    # What a pool does differently

    _KIND = "ReplayBuffer"
    _step_shard = 0

    def _shares(self) -> list[int]:
        return [self.capacity]

    def _options(self) -> dict[str, Any]:
        return {"capacity": self.capacity, "priority": self.priority, **vars(self._view)}

    def _place(self, worker: int) -> int:
        return 0

    def _move_steps(self) -> None:
        """Lets `add_step` choose a shard for a new episode."""

    def _append(self, shard: int, part: Part, priorities: np.ndarray | None) -> range:
        return self._stores[0].add(part, priorities)

    def _next_id(self, shard: int) -> int:
        return self._stores[0].end

    def _named(self, shard: int, ids: range) -> range:
        """A shard's own ids as users know them."""
        return ids

    def _split(self, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray, Any]]:
        """Each shard with its own ids among these, and their places."""
        yield 0, ids, slice(None)

    def _read(self, ids: list[np.ndarray]) -> tuple[Tensors, Columns]:
        return self._view.read(self._stores[0], ids[0])

    def _draw(self, points: np.ndarray, masses: list[float]) -> tuple[Tensors, Columns]:
        """The rows at these points of the cumulative mass, with their masses as `weight`."""
        ids, mass = self._stores[0].find(points)
        gathered, computed = self._view.read(self._stores[0], ids)
        if mass is not None:
            computed[("weight",)] = mass
        return gathered, computed

    # Helpers

    def _size(self) -> int:
        return sum(len(store.ids) for store in self._stores)

    def _catch_up(self) -> None:
        if self.shared and self._pid != os.getpid():
            self._become_new_handle()
        for store in self._stores:
            store.refresh()
        if self._steps and self._steps.count:
            self._flush_steps()
        while self._updates:
            ids, values = self._updates.pop(0)
            self._prioritize(ids(), values())

    def _become_new_handle(self) -> None:
        """Each process draws its own rows, and continues only its own episodes."""
        self._handles += 1
        self._rng = np.random.default_rng([self._seed, int(self._handles[0])])
        self._pid, self._steps = os.getpid(), None
        for store in self._stores:
            store.forget_open_parts()

    def _admit(self, schema: Schema, frame_stack: int | None) -> None:
        if self._stores[0].schema is None:
            self._view.check_names(schema, self.priority is not None)
        for i, store in enumerate(self._stores):
            store.admit(schema, frame_stack, stores=len(self._stores) - i)

    def _begin_steps(self, step: dict[str, Any]) -> Steps:
        schema = self._stores[0].schema
        if schema is None:
            schema = schema_of_step(step | {"reward": 0.0, "terminated": False, "truncated": False})
            if self.priority and PRIORITY in schema:
                self.priority.check(as_array(step["priority"], PRIORITY).astype(np.float64).ravel())
        self._admit(schema, None)
        self._steps = Steps(schema)
        return self._steps

    def _flush_steps(self) -> None:
        assert self._steps is not None
        store, part = self._stores[self._step_shard], self._steps.part()
        store.refresh()
        try:
            self._append(self._step_shard, part, store.initial_priorities(part))
        finally:
            self._steps.clear()

    def _prioritize(self, ids: Any, values: Any) -> None:
        ids = id_array(ids)
        if getattr(values, "dtype", None) is torch.bfloat16:
            values = values.float()
        values = np.ascontiguousarray(as_array(values, ("values",)), np.float64).ravel()
        if len(values) != len(ids):
            raise ValueError(f"There are {len(ids)} ids but {len(values)} priorities.")
        self._need_priorities().check(values)
        groups = list(self._split(ids))
        for shard, own, _ in groups:
            self._stores[shard].check_ids(own, evicted_too=True)
        for shard, own, places in groups:
            self._stores[shard].prioritize(own, values[places])

    _prioritize_now = locked(_prioritize)

    def _need_priorities(self) -> Prioritized:
        if self.priority is None:
            raise ValueError(
                "This buffer draws uniformly. Build it with priority=pl.Prioritized()."
            )
        return self.priority

    def _live(self, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray, Any]]:
        for shard, own, places in self._split(ids):
            self._stores[shard].check_ids(own)
            yield shard, own, places


def _attach(cls: type[B], options: dict[str, Any]) -> B:
    buffer = cls(**options)
    buffer._pid = 0
    return buffer
