import random
from itertools import count

import pytest
import torch

import pipeline as pl
from pipeline.data.rows import Rows
from pipeline.data.tree import flatten, unflatten
from tests.helpers import assert_same, episode
from tests.replay.model import Model, Source


def by(worker, rewards, **extras):
    chunk = episode(rewards, **extras)
    chunk.worker = worker
    return chunk


def test_a_fast_worker_cannot_evict_a_slow_ones_rows(device):
    pool = pl.Pool(11, shards=2, device=device)
    slow = pool.add(by(1, [7, 7]))
    for _ in range(9):
        pool.add(by(0, [1] * 4))
    assert pool.all()["reward"].tolist() == [1] * 6 + [7, 7]
    assert pool.all()["id"].tolist() == list(pool.ids)
    share = (pool.sample(40_000)["reward"] == 7).float().mean().item()
    assert share == pytest.approx(2 / 8, abs=0.01)
    assert pool.total_reward(pool.repeat(slow)) == 14
    pool.drop_oldest(5)
    assert pool.all()["reward"].tolist() == [1] * 3 + [7, 7]
    pool.clear()
    assert len(pool) == len(pool.all()["obs"]) == 0


@pytest.mark.parametrize("n", [1, 2, 5, 400])
def test_small_drops_add_up_to_each_shards_share(n):
    pool = pl.Pool(4000, shards=4)
    for worker, rows in enumerate([80, 160, 160, 400]):
        pool.add(by(worker, [worker] * rows))
    for _ in range(400 // n):
        pool.drop_oldest(n)
    left = pool.all()["reward"].long().bincount().tolist()
    assert len(pool) == 400 and left == pytest.approx([40, 80, 80, 200], abs=4)


def test_draws_follow_the_mass_and_weights_are_normalized_over_all_shards(tmp_path):
    pool = pl.Pool(12, shards=4, priority=pl.Prioritized(alpha=1, beta=1, eps=0))
    pool.update_priorities([*pool.add(by(0, [0, 1])), *pool.add(by(2, [2]))], [1, 2, 5])
    batch = pool.sample(80)
    assert batch["reward"].long().bincount().tolist() == [10, 20, 50]
    torch.testing.assert_close(batch["weight"].double(), 1 / pool.priorities(batch["id"]))
    pool.save(tmp_path / "pool")
    assert_same(pl.Pool.load(tmp_path / "pool").sample(5), pool.sample(5))
    with pytest.raises(ValueError, match="holds a 'Pool'"):
        pl.ReplayBuffer.load(tmp_path / "pool")
    with pytest.raises(ValueError, match="do not fit"):
        pool.add(by(1, [0], extra=[0]))


def test_each_shard_matches_a_model_of_its_own(place, tmp_path):
    """The shards take their frames from one stock, which must never mix them up."""
    for rng in map(random.Random, range(25)):
        stack, counter = rng.choice([None, 3]), count()
        priority = rng.choice([None, pl.Prioritized()])
        view = {"gamma": 0.5, "n_step": rng.choice([1, 4]), "window": rng.choice([None, (2, 1)])}
        pool = pl.Pool(41, shards=3, device=place, priority=priority, **view)
        models = [Model(share, stack=stack, **view) for share in (14, 14, 13)]
        sources = [Source(rng, stack, counter) for _ in models]
        for step in range(30):
            shard, change = rng.randrange(3), rng.random() if step else 1
            if change < 0.1:
                pool.save(tmp_path / "saved")
                pool = pl.Pool.load(tmp_path / "saved", place)
                for source in sources:
                    source.last = [None] * source.width
            elif change < 0.2:
                own = list(models[shard].rows)[:5]
                pool.repeat([(shard << 48) + id for id in own])
                models[shard].repeat(own)
            else:
                chunk, rows = sources[shard].chunk()
                chunk.worker = shard
                pool.add(chunk)
                models[shard].add(rows)
            assert list(pool.ids) == [(i << 48) + id for i in range(3) for id in models[i].rows]
            for batch in (pool.all("cpu"), pool.sample(20, "cpu")):
                shards, batch["id"] = batch["id"] >> 48, batch["id"] % 2**48
                for i, model in enumerate(models):
                    (own,) = (shards == i).nonzero(as_tuple=True)
                    model.compare(unflatten(Rows(flatten(batch)).select(own)))


def test_stray_ids_are_explained():
    pool = pl.Pool(4, shards=2)
    held = pool.add(by(1, [1, 2, 3]))[1:]
    for id, cause in [(held[0] - 1, "evicted. Shard 1"), (held.stop, "never"), (0, "never")]:
        with pytest.raises(LookupError, match=f"The id {id} .*{cause}"):
            pool.total_reward([held[0], id])
    for id in (-1, 2 << 48):
        with pytest.raises(LookupError, match=f"The id {id} was never"):
            pool.repeat([id])


def test_balanced_placement_favours_the_shorter_shard():
    def second_gets_it(seed):
        pool = pl.Pool(100, shards=2, placement="balanced", seed=seed)
        pool.add(episode([0] * 3))
        short = pool.add(episode([0]))
        return pool.add(episode([0])).start == short.stop

    assert sum(map(second_gets_it, range(600))) / 600 == pytest.approx(3 / 4, abs=0.06)


def test_single_steps_keep_an_episode_in_one_shard():
    pool = pl.Pool(100, shards=3, placement="balanced", n_step=9, gamma=1)
    step = {"action": 0, "reward": 1, "truncated": False}
    ids = [
        pool.add_step(obs=t, next_obs=t + 1, terminated=t == 2, **step)[0] for t in [0, 1, 2] * 4
    ]
    assert sorted(ids) == list(pool.ids)
    assert pool.all()["reward"].tolist() == [3, 2, 1] * 4


def test_rows_are_evicted_and_dropped_in_blocks():
    def sizes(pool):
        return [pool.add(episode([0] * 3)) and len(pool) for _ in range(6)]

    assert sizes(pl.Pool(10, shards=1, evict_block=4)) == [3, 6, 9, 8, 7, 10]
    assert sizes(pl.Pool(99, shards=1, drop_block=2, drop_every=5)) == [3, 4, 7, 8, 9, 12]
    pool = pl.Pool(10, shards=1, drop_block=1, drop_every=3)
    for t in range(60):
        pool.add_step(obs=t, action=0, reward=0, next_obs=t + 1, terminated=False, truncated=False)
    assert len(pool) == 9


def test_shards_act_as_one_buffer():
    pool = pl.Pool(8, shards=2, priority=pl.Prioritized())
    (first,), (second,) = pool.add(by(0, [1])), pool.add(by(1, [2]))
    pool.update_priorities([first], [50])
    with pytest.raises(ValueError, match="room for 4"):
        pool.repeat([first] + [second] * 5)
    assert len(pool) == 2
    again = pool.repeat([second, first])
    assert [pool.total_reward([id]) for id in again] == [2, 1]
    assert pool.priorities(again).tolist() == [50, 50]
