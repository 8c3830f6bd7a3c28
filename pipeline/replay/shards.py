"""The stores behind a buffer, and the ids by which users know their rows."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pipeline.data.ids import id_array
from pipeline.data.part import Part
from pipeline.data.schema import Columns, Schema, as_array
from pipeline.replay.memory import Memory
from pipeline.replay.priorities import Prioritized
from pipeline.replay.store import Store
from pipeline.replay.tables import Tensors
from pipeline.replay.view import WEIGHT, View


class Shards:
    """One store, whose ids are its own. A pool's subclass has several.

    Before any use, lock the memory and `refresh`.
    """

    def __init__(
        self,
        shares: list[int],
        device: torch.device,
        priority: Prioritized | None,
        view: View,
        memory: Memory,
        seed: int,
    ) -> None:
        self.priority, self.view, self.memory, self.seed = priority, view, memory, seed
        self.rng = np.random.default_rng(seed)
        self._handles, largest = memory.array((1,), np.int64), memory.array((1,), np.float64)
        self.stores = [Store(share, device, priority, memory, largest) for share in shares]
        #: The process that this handle belongs to.
        self.pid = os.getpid()

    def __len__(self) -> int:
        return sum(len(store.ids) for store in self.stores)

    @property
    def schema(self) -> Schema | None:
        return self.stores[0].schema

    def refresh(self) -> None:
        if self.memory.shared and self.pid != os.getpid():
            # Each process draws its own rows, and continues only its own episodes.
            self._handles += 1
            self.rng = np.random.default_rng([self.seed, int(self._handles[0])])
            self.pid = os.getpid()
            for store in self.stores:
                store.forget_open_parts()
        for store in self.stores:
            store.refresh()

    def admit(self, schema: Schema, frame_stack: int | None) -> None:
        """Takes on the first schema, and refuses others."""
        if self.schema is None:
            self.view.check_names(schema, self.priority is not None)
        for i, store in enumerate(self.stores):
            store.admit(schema, frame_stack, stores=len(self.stores) - i)

    def sample(self, n: int, target: torch.device, count: int) -> tuple[Tensors, Columns]:
        """`count` samples of `n` rows, one after another. With priorities, `count` must be 1."""
        masses = list(map(Store.mass, self.stores))
        if not any(masses):
            why = "every priority is 0, and so is eps" if len(self) else "the buffer is empty"
            raise ValueError(f"Cannot sample: {why}.")
        points = self.rng.random(count * n)
        if self.priority is None:
            return self._draw(points, sum(masses), masses, target, count)
        points += np.arange(n)  # one draw from each of n equal shares of the mass
        gathered, computed = self._draw(points, sum(masses) / n, masses, target, 1)
        computed[WEIGHT] = self.priority.weights(computed[WEIGHT])
        return gathered, computed

    def prioritize(self, ids: Any, values: Any) -> None:
        assert self.priority is not None
        ids = id_array(ids)
        if getattr(values, "dtype", None) is torch.bfloat16:
            values = values.float()
        values = self.priority.checked(as_array(values, ("values",)))
        if len(values) != len(ids):
            raise ValueError(f"There are {len(ids)} ids but {len(values)} priorities.")
        for shard, own, places in self.live(ids, evicted_too=True):
            self.stores[shard].prioritize(own, values[places])

    def drop_oldest(self, n: int) -> None:
        """Each shard gives up its share."""
        size = len(self)
        n, seen, dropped = min(n, size), 0, 0
        for store in self.stores if n else ():
            seen += len(store.ids)
            store.drop_oldest(seen * n // size - dropped)
            dropped = seen * n // size

    def live(self, ids: np.ndarray, evicted_too: bool = False) -> list[tuple[int, np.ndarray, Any]]:
        """Each shard with its own ids among these, and their places. Stray ids are refused."""
        groups = list(self._split(ids))
        for shard, own, _ in groups:
            self.stores[shard].check_ids(own, evicted_too)
        return groups

    # What a pool does differently

    def place(self, worker: int) -> int:
        """The shard for this worker's next rows."""
        return 0

    def append(self, shard: int, part: Part, priorities: np.ndarray | None) -> range:
        return self.stores[0].add(part, priorities)

    def named(self, shard: int, ids: range) -> range:
        """A shard's own ids as users know them."""
        return ids

    def read(self, ids: list[np.ndarray], target: torch.device) -> tuple[Tensors, Columns]:
        """These rows of each shard."""
        return self.view.read(self.stores[0], ids[0], target)

    def _split(self, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray, Any]]:
        yield 0, ids, slice(None)

    def _draw(
        self,
        points: np.ndarray,
        scale: float,
        masses: list[float],
        target: torch.device,
        count: int,
    ) -> tuple[Tensors, Columns]:
        """The rows at `points * scale` of the cumulative mass, with their masses as `weight`."""
        ids, mass = self.stores[0].find(points, scale)
        gathered, computed = self.view.read(self.stores[0], ids, target)
        if mass is not None:
            computed[WEIGHT] = mass
        return gathered, computed
