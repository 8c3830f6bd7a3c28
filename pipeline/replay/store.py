"""One ring of transitions: its links, frames, bulk columns and priorities, kept in step."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch

from pipeline.data.part import REWARD, TERMINATED, TRUNCATED, VALID, Part
from pipeline.data.schema import DTYPE_NAMES, DTYPES, Columns, Leaf, Schema, differences
from pipeline.data.tensors import CPU
from pipeline.data.tree import Path, rename
from pipeline.replay import links
from pipeline.replay.device import DeviceTable, free_memory
from pipeline.replay.links import END, FIRST, FRAME, FRAMES, ROW
from pipeline.replay.memory import Memory, check_room
from pipeline.replay.priorities import Prioritized, SumTree
from pipeline.replay.tables import HostTable, Names, Table, row_bytes

#: More counters: whether a change is half done, and the length of the shared `Form`.
_DIRTY, _FORM, _COUNTERS = range(FRAMES + 1, FRAMES + 4)
_FORM_BYTES = 2**20
_MAX_FRAMES = 2**31 - 2
_MAX_OPEN_PARTS = 2**14
_IN_ROWS = (REWARD, TERMINATED, TRUNCATED, VALID)
PRIORITY: Path = ("priority",)


@dataclass(frozen=True)
class Form:
    """A schema as plain values, for shared memory and for files."""

    columns: tuple[tuple[Path, str, tuple[int, ...]], ...]
    frame_stack: int | None

    @classmethod
    def of(cls, schema: Schema, frame_stack: int | None) -> "Form":
        return cls(
            tuple((p, DTYPE_NAMES[x.dtype], x.shape) for p, x in schema.items()), frame_stack
        )

    def schema(self) -> Schema:
        return {path: Leaf(DTYPES[dtype], shape) for path, dtype, shape in self.columns}


class Store:
    """Before any use, lock its memory and `refresh` it."""

    def __init__(
        self,
        capacity: int,
        device: torch.device,
        priority: Prioritized | None,
        memory: Memory,
        largest: np.ndarray,
    ) -> None:
        self.capacity, self.device, self.priority, self.memory = capacity, device, priority, memory
        self.counters = memory.array((_COUNTERS,), np.int64)
        self._cells = memoryview(self.counters)
        self._form = memory.array((_FORM_BYTES,), np.uint8) if memory.shared else None
        self.rows = memory.array((capacity,), ROW)
        self.tree = SumTree(capacity, priority, memory, largest) if priority else None
        self.schema: Schema | None = None
        self.frame_stack: int | None = None
        #: Each environment's latest id, by the key of a part that may yet be continued.
        self._open: OrderedDict[Hashable, np.ndarray] = OrderedDict()

    def refresh(self) -> None:
        """Catches up with other processes, and mends what a kill or an interrupt left half done."""
        if self.schema is None and self._form is not None and self._cells[_FORM]:
            form = msgspec.json.decode(self._form[: self._cells[_FORM]].tobytes(), type=Form)
            self._allocate(form.schema(), form.frame_stack)
        if self._cells[_DIRTY]:
            self.rebuild()

    @property
    def ids(self) -> range:
        return range(self._cells[FIRST], self._cells[END])

    @property
    def end(self) -> int:
        """The next id."""
        return self._cells[END]

    @property
    def nbytes(self) -> int:
        total = self.rows.nbytes + (self.tree.nbytes if self.tree else 0)
        if self.schema is None:
            return total
        frames = max(self.capacity, self._cells[FRAMES])
        return total + frames * FRAME.itemsize + self.table.nbytes(frames)

    def admit(self, schema: Schema, frame_stack: int | None, stores: int = 1) -> None:
        """Takes on the first schema, if that many such `stores` would fit, and refuses others."""
        if self.schema is None:
            self._check_first(schema, frame_stack, stores)
            self._allocate(schema, frame_stack)
            if self._form is not None:
                form = msgspec.json.encode(Form.of(schema, frame_stack))
                self._form[: len(form)] = np.frombuffer(form, np.uint8)
                self._cells[_FORM] = len(form)
        elif schema != self.schema or frame_stack != self.frame_stack:
            found: dict[Any, Any] = {("frame_stack",): frame_stack, **schema}
            held: dict[Any, Any] = {("frame_stack",): self.frame_stack, **self.schema}
            raise ValueError(f"These rows do not fit: {differences(found, held, 'the buffer')}.")

    def initial_priorities(self, part: Part) -> np.ndarray | None:
        """The checked values of a part's `priority` column, if it has one that counts."""
        if self.priority is None or PRIORITY not in part.columns:
            return None
        return self.priority.checked(part.columns[PRIORITY][part.columns[VALID]])

    def add(self, part: Part, priorities: np.ndarray | None) -> range:
        """Appends a part whose schema has been admitted."""
        start, columns, width = self._cells[END], part.columns, part.cut.shape[1]
        last = self._open.pop(part.follows, None)
        if last is None or len(last) != width:
            last = np.empty(width, np.int64)
            last.fill(-1)
        elif part.restarted is not None:
            last[part.restarted] = -1

        self._cells[_DIRTY] = 1
        flags = columns[TERMINATED], columns[TRUNCATED], columns[VALID], part.cut
        copies = links.append(
            self.rows,
            self.frames,
            self.counters,
            part.steps,
            columns[REWARD],
            *flags,
            part.stacks,
            last,
        )
        kept = min(part.steps, self.capacity)
        self.table.write(copies[kept:], part.frames, part.finals)
        self.table.write(copies[:kept], columns)
        ids = self._commit(start, part.steps, priorities)

        if part.key is not None:
            self._open[part.key] = last
            if len(self._open) > _MAX_OPEN_PARTS:
                self._open.popitem(last=False)
        return ids

    def repeat(self, ids: np.ndarray) -> range:
        """Appends live rows again. They share their frames with the originals."""
        start = self._cells[END]
        if not len(ids):
            return range(start, start)
        values = self.read(ids % self.capacity, self.column_paths)
        self._cells[_DIRTY] = 1
        links.append_again(self.rows, self.frames, self.counters, self.depth, ids)
        order = np.arange(len(ids))
        self.table.write(np.column_stack([(start + order) % self.capacity, order]), values)
        return self._commit(start, len(ids), None)

    def drop_oldest(self, n: int) -> None:
        if ids := self.ids[:n]:
            self._cells[_DIRTY] = 1
            links.evict(self.rows, self.frames, self.counters, self.depth, ids.stop)
            if self.tree:
                self.tree.set(np.arange(ids.start, ids.stop), np.full(len(ids), -1.0), 0)
            self._cells[_DIRTY] = 0

    def check_ids(self, ids: np.ndarray, evicted_too: bool = False) -> None:
        stray = links.first_outside(ids, 0 if evicted_too else self._cells[FIRST], self._cells[END])
        if stray >= 0:
            fate = "has been evicted" if 0 <= ids[stray] < self.end else "was never given out"
            raise LookupError(f"The id {ids[stray]} {fate}. The buffer holds {self.ids}.")

    def mass(self) -> float:
        """Of all rows. Without priorities, each has 1."""
        return self.tree.total if self.tree else float(self._cells[END] - self._cells[FIRST])

    def find(self, points: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray | None]:
        """The ids at `points * scale` of the cumulative mass and, if prioritized, their masses."""
        if self.tree:
            return self.tree.find(points, scale, self._cells[FIRST])
        return links.ids_at(points, scale, self._cells[FIRST], self._cells[END]), None

    def rewards(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self.rows["reward"][ids % self.capacity])

    def priorities(self, ids: np.ndarray) -> np.ndarray:
        assert self.tree is not None
        return np.asarray(self.tree.values[ids % self.capacity])

    def prioritize(self, ids: np.ndarray, values: np.ndarray) -> None:
        assert self.tree is not None
        self._cells[_DIRTY] = 1
        self.tree.set(ids, values, self._cells[FIRST])
        self._cells[_DIRTY] = 0

    def rebuild(self) -> None:
        links.rebuild(self.rows, self.frames, self.counters, self.depth)
        if self.tree:
            self.tree.rebuild(np.arange(self.ids.start, self.ids.stop))
        self._cells[_DIRTY] = 0

    def forget_open_parts(self) -> None:
        """So that two processes never both continue one episode."""
        self._open.clear()

    def read(self, rows: np.ndarray, paths: list[Path]) -> Columns:
        tensors = self.table.gather([(rows, rows.shape, [(path, path) for path in paths])], CPU)
        return {path: x.numpy() for path, x in tensors.items()}

    def _commit(self, start: int, count: int, priorities: np.ndarray | None) -> range:
        if self.tree:
            values = np.full(count, self.tree.largest) if priorities is None else priorities
            self.tree.set(np.arange(start, start + count), values, self._cells[FIRST])
        self._cells[END] = start + count
        self._cells[_DIRTY] = 0
        return range(start, start + count)

    def _check_first(self, schema: Schema, frame_stack: int | None, stores: int) -> None:
        if self.capacity * ((frame_stack or 1) + 1) > _MAX_FRAMES:
            raise ValueError(f"capacity * (frame_stack + 1) must be at most {_MAX_FRAMES:,}.")
        if self.priority and PRIORITY in schema and np.prod(schema[PRIORITY].shape) != 1:
            raise ValueError(f"priority must be one number a row, not {schema[PRIORITY]}.")
        bulk = stores * self.capacity * sum(row_bytes(schema).values())
        small = stores * (self.nbytes + self.capacity * FRAME.itemsize)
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
