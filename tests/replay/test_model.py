"""Every kind of sample against a list of rows, over random episodes, capacities and operations."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import pipeline as pl
from pipeline.data.part import Part
from pipeline.replay import store
from pipeline.replay.device import DeviceTable, Uploader
from tests.helpers import episode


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
                rows.append(
                    Row(stack, after, rng.randint(-9, 9), *map(bool, flags), next(self.counter))
                )
                valid.append(not self.resetting[e])
                cut.append(valid[-1] and over and rng.random() < 0.5)
                finals += after[-1:] if cut[-1] else []
                self.stacks[e] = self.fresh() if cut[-1] or not valid[-1] else after
                self.resetting[e] = valid[-1] and over and not cut[-1]
                rows[-1].behind, self.last[e] = (
                    self.last[e],
                    rows[-1] if valid[-1] and not over else None,
                )
            frames.append([stack[-1] for stack in self.stacks])

        def column(values, dtype):
            return np.array(values, dtype).reshape(steps, self.width)

        kinds = {"reward": "f4", "terminated": "?", "truncated": "?"}
        columns = {
            (k,): column([getattr(row, k) for row in rows], dtype) for k, dtype in kinds.items()
        }
        names = column([row.name for row in rows], "i8")
        columns |= {("action",): names, ("state",): names + 1, ("next_state",): names + 2}
        columns[("valid",)] = column(valid, "?")
        frames, finals = (
            {("obs", "x"): np.array(x, "u4")[..., None].repeat(3, -1)} for x in (frames, finals)
        )
        follows, self.key = self.key, object()
        part = Part(columns, frames, column(cut, "?"), finals, self.stack, 0, self.key, follows)
        return pl.Chunk([part]), [row for row, real in zip(rows, valid, strict=True) if real]


class Model:
    def __init__(self, capacity, gamma, n_step, window, stack):
        self.capacity, self.gamma, self.n_step, self.window, self.stack = (
            capacity,
            gamma,
            n_step,
            window,
            stack,
        )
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
        steps = [
            self.transition(r) for r in (*before, row, *self.walk(row, "ahead", self.window[1]))
        ]
        missing = sum(self.window) + 1 - len(steps)
        read = {
            k: [step[k] for step in steps] + [np.zeros_like(v).tolist()] * missing
            for k, v in steps[0].items()
        }
        return read | {
            "state": steps[0]["state"],
            "anchor": len(before),
            "mask": [1] * len(steps) + [0] * missing,
        }

    def compare(self, batch):
        batch = batch | {side: batch[side]["x"][..., 2] for side in ("obs", "next_obs")}
        found = {name: column.cpu().numpy().tolist() for name, column in batch.items()}
        for i, id in enumerate(found["id"]):
            assert {k: v[i] for k, v in found.items() if k not in ("id", "weight")} == self.read(id)


@pytest.fixture(params=["cpu", "cuda", "device tables on the cpu"])
def place(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param in ("cpu", "cuda"):
        return request.param
    uploader = Uploader(torch.device("cpu"))
    monkeypatch.setattr(
        store.Store, "_table", lambda s, schema, _: DeviceTable(schema, s.capacity, uploader)
    )
    return "cpu"


def test_every_sample_matches_the_model(place, tmp_path):
    for seed in range(120):
        play(random.Random(seed), place, tmp_path / "saved")


def play(rng, device, path):
    capacity, stack, counter = (
        rng.choice([1, 2, 5, 16, 17, 70]),
        rng.choice([None, None, 1, 3]),
        iter(range(10**9)),
    )
    view = {
        "gamma": 0.5,
        "n_step": rng.choice([1, 2, 5]),
        "window": rng.choice([None, (0, 3), (2, 1), (4, 0)]),
    }
    priority = rng.choice([None, pl.Prioritized(alpha=0.5, beta=0.7, eps=0.25)])
    buffer = pl.ReplayBuffer(capacity, device, priority=priority, **view)
    model, sources = (
        Model(capacity, stack=stack, **view),
        [Source(rng, stack, counter) for _ in range(2)],
    )

    for step in range(30):
        operation = rng.choice(
            ["add"] * 6 + ["restart", "drop", "repeat", "update", "update", "reload"]
        )
        ids = list(model.rows)
        if operation == "add" or not step:
            chunk, rows = rng.choice(sources).chunk()
            assert buffer.add(chunk) == model.add(rows)
        elif operation == "restart":
            rng.choice(sources).restart()
        elif operation == "drop":
            n = rng.randint(0, len(ids) + 1)
            buffer.drop_oldest(n)
            model.drop(n)
        elif operation == "repeat" and ids:
            start = rng.choice(ids)
            some = range(start, rng.randint(start, ids[-1]) + 1)
            assert buffer.total_reward(some) == sum(model.rows[id].reward for id in some)
            assert buffer.repeat(some) == model.repeat(some)
        elif operation == "update" and priority:
            updates = [(rng.randrange(model.end), rng.choice([0, 0.5, 3, 40])) for _ in range(6)]
            buffer.update_priorities(
                *(torch.tensor(x, device=device) for x in zip(*updates, strict=True))
            )
            for id, value in updates:
                if id in model.rows:
                    model.rows[id].priority, model.largest = value, max(model.largest, value)
        elif operation == "reload":
            buffer.save(path)
            buffer = pl.ReplayBuffer.load(path, device)
            for source in sources:
                source.last = [None] * source.width

        assert list(buffer.ids) == buffer.all()["id"].tolist() == list(model.rows)
        model.compare(buffer.all())
        if model.rows:
            batch = buffer.sample(40)
            model.compare(batch)
            assert batch["reward"].device.type == batch["obs"]["x"].device.type == device
        if model.rows and priority:
            assert buffer.priorities(buffer.ids).tolist() == [
                row.priority for row in model.rows.values()
            ]
            mass = {id: (row.priority + 0.25) ** 0.5 for id, row in model.rows.items()}
            drawn = batch["id"].tolist()
            weight = np.array([mass[id] ** -0.7 for id in drawn])
            np.testing.assert_allclose(batch["weight"].cpu(), weight / weight.max(), rtol=1e-6)
            assert all(
                abs(drawn.count(id) - 40 * m / sum(mass.values())) < 2 for id, m in mass.items()
            )


def test_columns_are_independent_of_each_other_and_of_inference_mode(place):
    buffer, weight = pl.ReplayBuffer(4, place), torch.ones((), device=place, requires_grad=True)
    with torch.inference_mode():
        buffer.add(episode([1, 2]))
    buffer.add(episode([3, 4]))
    reward, discount = Uploader(torch.device(place)).upload([np.ones(2, "f4"), np.ones(2, "f4")])
    loss = (weight * discount).sum() + (weight * buffer.all()["reward"]).sum()
    reward.zero_()
    loss.backward()
    assert weight.grad == 12
