"""Single steps of one environment, saved up until they are needed and then added as one part."""

from typing import Any

import numpy as np

from pipeline.data.arrays import part_from_arrays
from pipeline.data.part import REWARD, TERMINATED, TRUNCATED, VALID, Part
from pipeline.data.schema import Columns, Schema, as_array, conform, differences
from pipeline.data.tree import Path, flatten, rename, unflatten
from pipeline.replay.breaks import Breaks
from pipeline.replay.shards import named
from pipeline.replay.store import PRIORITY, Store
from pipeline.replay.tables import row_bytes

_MOST_STEPS, _MOST_BYTES = 256, 2**20
_OUTCOME = (REWARD, TERMINATED, TRUNCATED)


class Steps:
    """Call `flush` before anything else reads or changes the store.

    A uniform sample seldom draws one of the newest few rows. So if the steps `can_wait`, it needs
    only their `count`, and `flush_for`. A sample reads `reach` steps on from a drawn row.
    """

    def __init__(self, store: Store, first: dict[str, Any], breaks: Breaks | None) -> None:
        schema = store.schema or _schema_of(first, store)
        store.admit(schema, None)
        self._store, self._breaks, self._shard, self.count = store, breaks, 0, 0
        fitting = _MOST_BYTES // sum(row_bytes(schema).values())
        # Other processes must see each step, and what a pool drops depends on how rows are grouped.
        prompt = store.memory.shared or store.shards.in_blocks
        self._room = 1 if prompt else max(1, min(_MOST_STEPS, fitting))
        arrays = {
            p: np.ones((self._room + 1, 1, *shape), dtype) for p, (dtype, shape) in schema.items()
        }
        self._frames = {path: x for path, x in arrays.items() if path[0] == "obs"}
        self._columns = {path: x for path, x in arrays.items() if path[0] != "obs"}
        self._leaves = {
            path: leaf for path, leaf in schema.items() if path not in (*_OUTCOME, VALID)
        }
        self._plain = [(path, self._columns[path]) for path in self._leaves if path[0] != "obs"]
        self._observed = [(path, rename(path, "next_obs"), x) for path, x in self._frames.items()]
        self._leaves |= {after: schema[path] for path, after, _ in self._observed}
        self._outcome = [self._columns[path][:, 0] for path in _OUTCOME]
        self._finals: dict[int, Columns] = {}
        #: The bytes of the last `next_obs`, unless its episode has ended.
        self._expected: list[bytes] | None = None
        self._key: object = None
        #: The shard's own ids for the first step saved up, and for the next step.
        self._start = self._end = 0
        #: From this id on, all rows are steps of ours.
        self._since = 0
        self._patient = not store.tree and store.shards.count == 1
        self._flushing = False

    def add(self, step: dict[str, Any], reward: float, terminated: bool, truncated: bool) -> range:
        """The id that the step will have."""
        store, values = self._store, self._checked(step)
        if store.priority and PRIORITY in values:
            store.priority.checked(values[PRIORITY])
        if self._expected is None and store.shards.count > 1:  # a new episode chooses its shard
            self.flush()
            self._shard = store.shards.place(0, store.rng)
        if self._flushing or self.count == self._room:  # Ctrl-C has left that undone
            self.flush()
        if not self.count:
            self._start = store.shards.end[self._shard]
            if self._start != self._end:
                self._since = self._start
        self._append(values, reward, terminated, truncated)
        end = self._end = self._start + self.count
        if self.count == self._room:
            self.flush()
        return named(self._shard, end - 1, end)

    def flush(self) -> None:
        """After Ctrl-C, the next call finishes it."""
        if not self.count:
            return
        store, self._flushing = self._store, True
        store.refresh()
        try:
            if store.shards.end[self._shard] == self._start:
                store.add(self._shard, part := self._part(), store.initial_priorities(part))
        except Exception:
            self._start = -1  # or every later call would fail too
            raise
        self.count, self._finals, self._flushing = 0, {}, False

    def can_wait(self, reach: int) -> bool:
        """Only if the rows that lead to those saved up are known to be the ones just before."""
        return self._patient and self._start - reach >= self._since and not self._flushing

    def flush_for(self, ids: np.ndarray, reach: int) -> None:
        """Flushes if reading these rows would lead to a step that is saved up."""
        if self.count and ids.item(ids.argmax()) + reach >= self._start:
            self.flush()

    def _checked(self, step: dict[str, Any]) -> Columns:
        """A step's arrays, other than its reward and flags, if they fit the schema."""
        values = flatten(step)
        if values.keys() != self._leaves.keys():
            found, held = (dict.fromkeys(paths, "present") for paths in (values, self._leaves))
            raise ValueError(f"This step does not fit: {differences(found, held, 'the buffer')}.")
        for path, leaf in self._leaves.items():
            x = values[path]
            if not (type(x) is np.ndarray and x.dtype is leaf.dtype and x.shape == leaf.shape):
                values[path] = conform(x, leaf, path, "the buffer")
        return values

    def _append(self, values: Columns, reward: float, terminated: bool, truncated: bool) -> None:
        t = self.count
        follows = self._expected == [values[path].tobytes() for path in self._frames]
        if self._breaks and self._expected is not None:
            self._breaks.note(not follows, 1)
        if not follows:
            if t:
                last = {path: x[t, 0].copy() for path, x in self._frames.items()}
                self._finals.setdefault(t - 1, last)  # a call that Ctrl-C ended may have set it
            else:
                self._key = None
            self._expected = None
        if not t or self._expected is None:
            for path, frames in self._frames.items():
                frames[t] = values[path]
        expected = []
        for _, after, frames in self._observed:
            frames[t + 1] = values[after]
            expected.append(values[after].tobytes())
        for path, column in self._plain:
            column[t] = values[path]
        rewards, terminations, truncations = self._outcome
        rewards[t], terminations[t], truncations[t] = reward, terminated, truncated
        self._expected = None if terminated or truncated else expected
        self.count = t + 1

    def _part(self) -> Part:
        n = self.count
        cut = np.zeros((n, 1), np.bool_)
        finals: dict[Path, np.ndarray] = {}
        if self._finals:
            cut[list(self._finals)] = True
            finals = {
                p: np.stack([last[p] for last in self._finals.values()]) for p in self._frames
            }
        columns = {path: x[:n] for path, x in self._columns.items()}
        frames = {path: x[: n + 1] for path, x in self._frames.items()}
        follows, self._key = self._key, object()
        return Part(columns, frames, cut, finals, key=self._key, follows=follows)


def _schema_of(step: dict[str, Any], store: Store) -> Schema:
    """Of a buffer's first step. If that is refused, the buffer must stay without a schema."""
    step = step | {"reward": 0.0, "terminated": False, "truncated": False}
    rows = {path: as_array(leaf, path)[None, None] for path, leaf in flatten(step).items()}
    part = part_from_arrays(unflatten(rows))
    store.initial_priorities(part)
    return part.schema
