"""A replay buffer as a plain list of rows, and a source of random chunks to fill it."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

import pipeline as pl
from pipeline.data.part import Part


@dataclass(eq=False)
class Row:
    obs: list
    next_obs: list
    reward: float
    terminated: bool
    truncated: bool
    name: int
    priority: float = 0
    id: int = -1
    behind: "Row | None" = None
    ahead: "Row | None" = None


class Source:
    """A worker's chunks, with ends, invalid rows and restarts, and the same as a list of rows."""

    def __init__(self, rng, stack, counter):
        self.rng, self.stack, self.counter = rng, stack, counter
        self.width, self.end_chance = rng.randint(1, 3), rng.choice([0.02, 0.3, 1])
        self.restart()

    def restart(self):
        self.stacks = [self.fresh() for _ in range(self.width)]
        self.last, self.resetting, self.key = [None] * self.width, [False] * self.width, None

    def fresh(self):
        return [next(self.counter)] * (self.stack or 1)

    def chunk(self):
        steps, rng = self.rng.randint(1, 9), self.rng
        frames, finals, rows, valid, cut = [*zip(*self.stacks, strict=True)], [], [], [], []
        for _ in range(steps):
            for e, stack in enumerate(self.stacks):
                over = rng.random() < self.end_chance
                flags = rng.choice([(1, 0), (0, 1), (1, 1)]) if over else (0, 0)
                after = [*stack[1:], next(self.counter)]
                row = Row(stack, after, rng.randint(-9, 9), *map(bool, flags), next(self.counter))
                rows.append(row)
                valid.append(not self.resetting[e])
                cut.append(valid[-1] and over and rng.random() < 0.5)
                finals += after[-1:] if cut[-1] else []
                self.stacks[e] = self.fresh() if cut[-1] or not valid[-1] else after
                self.resetting[e] = valid[-1] and over and not cut[-1]
                row.behind = self.last[e]
                self.last[e] = row if valid[-1] and not over else None
            frames.append([stack[-1] for stack in self.stacks])

        def as_obs(values):
            return {("obs", "x"): np.array(values, "u4")[..., None].repeat(3, -1)}

        def column(values, dtype):
            return np.array(values, dtype).reshape(steps, self.width)

        kinds = {"reward": "f4", "terminated": "?", "truncated": "?"}
        columns = {
            (k,): column([getattr(row, k) for row in rows], dtype) for k, dtype in kinds.items()
        }
        names = column([row.name for row in rows], "i8")
        columns |= {("action",): names, ("state",): names + 1, ("next_state",): names + 2}
        columns[("valid",)] = column(valid, "?")
        frames, finals = as_obs(frames), as_obs(finals)
        follows, self.key = self.key, object()
        part = Part(columns, frames, column(cut, "?"), finals, self.stack, 0, self.key, follows)
        return pl.Chunk([part]), [row for row, real in zip(rows, valid, strict=True) if real]


class Model:
    def __init__(self, capacity, gamma, n_step, window, stack):
        self.capacity, self.stack = capacity, stack
        self.gamma, self.n_step, self.window = gamma, n_step, window
        self.rows, self.end, self.largest = {}, 0, 1.0

    def add(self, rows):
        for row in rows:
            row.id, row.priority, self.rows[self.end] = self.end, self.largest, row
            self.end += 1
            if row.behind:
                row.behind.ahead = row
        self.drop(len(self.rows) - self.capacity)
        return range(self.end - len(rows), self.end)

    def repeat(self, ids):
        copies = {}
        for id in ids:
            row = self.rows[id]
            copies[row] = replace(row, behind=copies.get(row.behind), ahead=None)
        return self.add(list(copies.values()))

    def drop(self, n):
        for id in list(self.rows)[: max(0, n)]:
            del self.rows[id]

    def walk(self, row, way, most):
        found = []
        while len(found) < most and (row := getattr(row, way)) and row.id in self.rows:
            found.append(row)
        return found

    def transition(self, row):
        steps = [row, *self.walk(row, "ahead", self.n_step - 1)]
        last = steps[-1]
        return {
            "obs": row.obs if self.stack else row.obs[0],
            "next_obs": last.next_obs if self.stack else last.next_obs[0],
            "reward": sum(self.gamma**k * step.reward for k, step in enumerate(steps)),
            "discount": 0 if last.terminated else self.gamma ** len(steps),
            "terminated": last.terminated,
            "truncated": last.truncated,
            "action": row.name,
            "state": row.name + 1,
            "next_state": last.name + 2,
        }

    def read(self, id):
        row = self.rows[id]
        if not self.window:
            return self.transition(row)
        before = self.walk(row, "behind", self.window[0])[::-1]
        after = self.walk(row, "ahead", self.window[1])
        steps = [self.transition(each) for each in (*before, row, *after)]
        missing = sum(self.window) + 1 - len(steps)
        zeros = {k: [0] * len(v) if isinstance(v, list) else 0 for k, v in steps[0].items()}
        read = {k: [step[k] for step in steps] + [zero] * missing for k, zero in zeros.items()}
        mask = [1] * len(steps) + [0] * missing
        return read | {"state": steps[0]["state"], "anchor": len(before), "mask": mask}

    def compare(self, batch):
        batch = batch | {side: batch[side]["x"][..., 2] for side in ("obs", "next_obs")}
        found = {name: column.cpu().numpy().tolist() for name, column in batch.items()}
        read = cache(self.read)
        for i, id in enumerate(found["id"]):
            assert {k: v[i] for k, v in found.items() if k not in ("id", "weight")} == read(id)
