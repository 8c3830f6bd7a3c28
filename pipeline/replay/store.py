"""A buffer's transitions: their ids, links, frames, bulk columns and priorities, kept in step."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import msgspec
import numpy as np
import torch

from pipeline.data.ids import id_array
from pipeline.data.part import REWARD, TERMINATED, TRUNCATED, VALID, Part
from pipeline.data.schema import Columns, Schema, differences
from pipeline.data.tensors import CPU
from pipeline.data.tree import Path, rename
from pipeline.replay import links
from pipeline.replay.device import DeviceTable, free_memory
from pipeline.replay.form import Form
from pipeline.replay.links import FRAME, FRAMES, ROW
from pipeline.replay.memory import Memory, check_room
from pipeline.replay.priorities import Prioritized, SumTree
from pipeline.replay.shards import Rules, Shards, ids_at, ids_in, length, named
from pipeline.replay.tables import HostTable, Names, Table, row_bytes

#: Counters after the stock's: whether a change is half done, the length of the shared `Form`, and
#: how many unpickled handles have used the store.
_DIRTY, _FORM, _GUESTS, _COUNTERS = range(FRAMES + 1, FRAMES + 5)
_FORM_BYTES = 2**20
_MAX_FRAMES = 2**31 - 2
_MAX_OPEN_PARTS = 2**14
_NO_IDS = np.empty(0, np.int64)
_IN_ROWS = (REWARD, TERMINATED, TRUNCATED, VALID)
PRIORITY: Path = ("priority",)


class Store:
    """Before any use, lock its memory and `refresh` it. No column may have a `reserved` name."""

    def __init__(
        self,
        capacity: int,
        rules: Rules,
        device: torch.device,
        priority: Prioritized | None,
        reserved: list[str],
        memory: Memory,
        seed: int,
    ) -> None:
        self.capacity, self.device, self.priority, self.memory = capacity, device, priority, memory
        self._reserved, self.rng = reserved, np.random.default_rng(seed)
        #: The process that this handle belongs to. It is 0 in one that has just been unpickled.
        self.pid = memory.pid
        self.counters = memory.array((_COUNTERS,), np.int64)
        self._cells = memoryview(self.counters)
        self._form = memory.array((_FORM_BYTES,), np.uint8) if memory.shared else None
        self.shards, self.rows = Shards(capacity, rules, memory), memory.array((capacity,), ROW)
        #: What the kernels in `links` take of each shard.
        self._rings = list(
            zip(np.split(self.rows, self.shards.start[1:]), self.shards.rings, strict=True)
        )
        self.tree = SumTree(capacity, priority, memory) if priority else None
        self.schema: Schema | None = None
        self.frame_stack: int | None = None
        #: By the key of a part that may be continued: its shard, the shard's end after it, and
        #: each environment's last id.
        self._open: OrderedDict[Hashable, tuple[int, int, np.ndarray]] = OrderedDict()

    def refresh(self) -> None:
        """Catches up with other processes, and mends what a kill or an interrupt left half done."""
        if self.pid != self.memory.pid:  # each draws its own rows
            guest = 0
            if not self.pid:
                guest = self._cells[_GUESTS] = self._cells[_GUESTS] + 1
            if self.memory.shared:
                self._open.clear()  # those episodes are another process's
            sequence = np.random.SeedSequence(self.seed, spawn_key=(guest, *self.memory.lineage))
            self.rng = np.random.default_rng(sequence)
            self.pid = self.memory.pid
        if self._form is not None and self.schema is None and self._cells[_FORM]:
            form = msgspec.json.decode(self._form[: self._cells[_FORM]].tobytes(), type=Form)
            self._allocate(form.schema(), form.frame_stack)
        if self._cells[_DIRTY]:
            self.rebuild()

    @property
    def seed(self) -> int:
        """For another process's draws. It follows this one's, also through a save and a load."""
        return int(self.rng.bit_generator.state["state"]["state"])

    @property
    def nbytes(self) -> int:
        total = self.rows.nbytes + (self.tree.nbytes if self.tree else 0)
        if self.schema is None:
            return total
        frames = max(self.capacity, self._cells[FRAMES])
        return total + frames * FRAME.itemsize + self.table.nbytes(frames)

    def admit(self, schema: Schema, frame_stack: int | None) -> None:
        """Takes on the first schema, if it would fit, and refuses others."""
        if self.schema is None:
            self._check_first(schema, frame_stack)
            self._allocate(schema, frame_stack)
            if self._form is not None:
                form = msgspec.json.encode(Form.of(schema, frame_stack))
                self._form[: len(form)] = np.frombuffer(form, np.uint8)
                self._cells[_FORM] = len(form)
        elif schema != self.schema or frame_stack != self.frame_stack:
            found: dict[Any, Any] = {("frame_stack",): frame_stack, **schema}
            held: dict[Any, Any] = {("frame_stack",): self.frame_stack, **self.schema}
            why = differences(found, held, "the buffer")
            if frame_stack != self.frame_stack:
                why += ". For stacks of your own, give Chunk.from_arrays the run's frame_stack"
            raise ValueError(f"These rows do not fit: {why}.")

    def initial_priorities(self, part: Part) -> np.ndarray | None:
        """The checked values of a part's `priority` column, if it has one that counts."""
        if self.priority is None or PRIORITY not in part.columns:
            return None
        return self.priority.checked(part.columns[PRIORITY][part.columns[VALID]])

    def add(self, shard: int, part: Part, priorities: np.ndarray | None) -> range:
        """Appends a part whose schema has been admitted."""
        shards, columns, width = self.shards, part.columns, part.cut.shape[1]
        earlier_shard, _, last = self._open.pop(part.follows, (-1, 0, _NO_IDS))
        if earlier_shard != shard or len(last) != width:
            last = np.empty(width, np.int64)
            last.fill(-1)
        elif part.restarted is not None:
            last[part.restarted] = -1

        (rows, ring), first, start = self._rings[shard], shards.first[shard], shards.end[shard]
        self._cells[_DIRTY] = 1
        outcome = columns[REWARD], columns[TERMINATED], columns[TRUNCATED], columns[VALID], part.cut
        copies = links.append(
            rows, ring, self.frames, self.counters, part.steps, *outcome, part.stacks, last
        )
        kept = min(part.steps, len(rows))
        self.table.write(copies[kept:], part.frames, part.finals)
        self.table.write(copies[:kept], columns)
        if self.tree:
            self.tree.enter(copies[:kept, 0].copy(), priorities)
        ids = self._commit(shard, part.steps)

        if part.key is not None:
            self._open[part.key] = shard, start + part.steps, last
            self._forget_old_parts()
        if shards.in_blocks:
            added = range(start, start + part.steps)
            self.drop_oldest(shard, shards.surplus(added, shards.first[shard] - first))
        return ids

    def repeat(self, shard: int, own: np.ndarray) -> range:
        """Appends live rows again, by a shard's own ids. They share the originals' frames."""
        values = self.read(self.shards.ring_slots(shard, own), self.column_paths)
        order = np.arange(len(own))
        slots = self.shards.ring_slots(shard, self.shards.end[shard] + order)
        self._cells[_DIRTY] = 1
        links.append_again(*self._rings[shard], self.frames, self.counters, self.depth, own)
        self.table.write(np.column_stack([slots, order]), values)
        if self.tree:
            self.tree.enter(slots, None)
        return self._commit(shard, len(own))

    def drop_oldest(self, shard: int, n: int) -> None:
        if own := range(self.shards.first[shard], self.shards.end[shard])[:n]:
            self._cells[_DIRTY] = 1
            links.evict(*self._rings[shard], self.frames, self.counters, self.depth, own.stop)
            if self.tree:
                self.tree.set(self.shards.ring_slots(shard, id_array(own)), np.full(len(own), -1.0))
            self._cells[_DIRTY] = 0

    def draw(self, rings: np.ndarray, n: int, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The ids of `count` samples of `n` rows. With priorities, one sample and its weights."""
        if not (self.tree.total if self.tree else length(rings)):
            why = "every priority is 0, and so is eps" if length(rings) else "the buffer is empty"
            raise ValueError(f"Cannot sample: {why}.")
        points = self.rng.random(count * n)
        if self.tree is None:
            return ids_at(rings, points), None
        slots, weights = self.tree.draw(points)
        return ids_in(rings, slots), weights

    def prioritize(self, ids: np.ndarray, values: np.ndarray) -> None:
        assert self.tree is not None
        slots = self.shards.slots(ids, evicted_too=True)
        self._cells[_DIRTY] = 1
        self.tree.set(slots, values)
        self._cells[_DIRTY] = 0

    def rebuild(self) -> None:
        links.rebuild(self.rows, self.shards.rings, self.frames, self.counters, self.depth)
        if self.tree:
            self.tree.rebuild(map(self.shards.live_slots, range(self.shards.count)))
        self._cells[_DIRTY] = 0

    def read(self, rows: np.ndarray, paths: list[Path]) -> Columns:
        tensors = self.table.gather([(rows, rows.shape, [(path, path) for path in paths])], CPU)
        return {path: x.numpy() for path, x in tensors.items()}

    def _commit(self, shard: int, count: int) -> range:
        start = self.shards.end[shard]
        self.shards.end[shard] = start + count
        self._cells[_DIRTY] = 0
        return named(shard, start, start + count)

    def _forget_old_parts(self) -> None:
        """Those whose rows have all been evicted, and any past the limit."""
        while self._open:
            shard, end, _ = next(iter(self._open.values()))
            if end > self.shards.first[shard] and len(self._open) <= _MAX_OPEN_PARTS:
                return
            self._open.popitem(last=False)

    def _check_first(self, schema: Schema, frame_stack: int | None) -> None:
        for name, *_ in schema:
            if name in self._reserved:
                raise ValueError(f"Samples have a column {name!r} of their own. Rename yours.")
        if self.capacity * ((frame_stack or 1) + 1) > _MAX_FRAMES:
            raise ValueError(f"capacity * (frame_stack + 1) must be at most {_MAX_FRAMES:,}.")
        if self.priority and PRIORITY in schema and np.prod(schema[PRIORITY].shape) != 1:
            raise ValueError(f"priority must be one number a row, not {schema[PRIORITY]}.")
        bulk = self.capacity * sum(row_bytes(schema).values())
        small = self.nbytes + self.capacity * FRAME.itemsize
        check_room(small + bulk if self.device.type == "cpu" else small)
        if self.device.type == "cuda":
            check_room(bulk, free_memory(self.device), f"{self.device}'s memory")

    def _allocate(self, schema: Schema, frame_stack: int | None) -> None:
        self.depth = frame_stack or 1
        most_frames = self.capacity * (self.depth + 1)
        obs = {path: leaf for path, leaf in schema.items() if path[0] == "obs"}
        rest = {
            path: leaf for path, leaf in schema.items() if path not in obs and path not in _IN_ROWS
        }
        most = dict.fromkeys(obs, most_frames) | dict.fromkeys(rest, self.capacity)
        with self.memory.all_or_nothing():
            self.frames = self.memory.array((most_frames,), FRAME)
            self.table = self._table(obs | rest, most)
        self.column_paths = list(rest)
        #: What a batch gathers, by the rows that it comes from. "row" is the drawn row itself.
        self.names: dict[str, Names] = {"state": [], "next_state": [], "row": []}
        for path in rest:
            self.names.get(str(path[0]), self.names["row"]).append((path, path))
        for side in ("obs", "next_obs"):
            self.names[side] = [(path, rename(path, side)) for path in obs]
        self.schema, self.frame_stack = schema, frame_stack

    def _table(self, schema: Schema, most: dict[Path, int]) -> Table:
        if self.device.type == "cpu":
            return HostTable(schema, most, self.memory)
        return DeviceTable(schema, most, self.device)
