"""Every kind of sample against a list of rows, over random episodes, capacities and operations."""

import random
from itertools import count

import numpy as np
import torch

import pipeline as pl
from pipeline.data.transfer import upload_columns
from tests.helpers import episode
from tests.replay.model import Model, Source

OPERATIONS = ["add"] * 6 + ["restart", "drop", "repeat", "update", "update", "reload"]


def test_every_sample_matches_the_model(place, tmp_path):
    for seed in range(120):
        play(random.Random(seed), place, tmp_path / "saved")


def play(rng, device, path):
    capacity = rng.choice([1, 2, 5, 16, 17, 70])
    stack, counter = rng.choice([None, None, 1, 3]), count()
    view = {
        "gamma": 0.5,
        "n_step": rng.choice([1, 2, 5]),
        "window": rng.choice([None, (0, 3), (2, 1), (4, 0)]),
    }
    priority = rng.choice([None, pl.Prioritized(alpha=0.5, beta=0.7, eps=0.25)])
    buffer = pl.ReplayBuffer(capacity, device, priority=priority, **view)
    model = Model(capacity, stack=stack, **view)
    sources = [Source(rng, stack, counter) for _ in range(2)]

    for step in range(30):
        operation = rng.choice(OPERATIONS)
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
            chosen, values = (torch.tensor(x, device=device) for x in zip(*updates, strict=True))
            buffer.update_priorities(chosen, values)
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
            priorities = [row.priority for row in model.rows.values()]
            assert buffer.priorities(buffer.ids).tolist() == priorities
            mass = {id: (row.priority + 0.25) ** 0.5 for id, row in model.rows.items()}
            drawn = batch["id"].tolist()
            weight = np.array([mass[id] ** -0.7 for id in drawn])
            np.testing.assert_allclose(batch["weight"].cpu(), weight / weight.max(), rtol=1e-6)
            total = sum(mass.values())
            assert all(abs(drawn.count(id) - 40 * m / total) < 2 for id, m in mass.items())


def test_columns_are_independent_of_each_other_and_of_inference_mode(place):
    buffer, weight = pl.ReplayBuffer(4, place), torch.ones((), device=place, requires_grad=True)
    with torch.inference_mode():
        buffer.add(episode([1, 2]))
    buffer.add(episode([3, 4]))
    columns = {(name,): np.ones(2, "f4") for name in ("reward", "discount")}
    reward, discount = upload_columns(columns, torch.device(place)).values()
    loss = (weight * discount).sum() + (weight * buffer.all()["reward"]).sum()
    reward.zero_()
    loss.backward()
    assert weight.grad == 12
