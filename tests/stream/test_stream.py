import time
from functools import partial
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch

import pipeline as pl
from tests.helpers import episode
from tests.toys import LIFE, SMALL, Counter, Sampler, Stamp, T, Trail


def test_chunks_come_in_turn_until_the_round_that_reaches_total_steps():
    with pl.Pipeline(partial(Counter, 3), workers=3, total_steps=50, **SMALL) as pipe:
        trail = Trail()
        chunks = [trail.check(chunk) for chunk in islice(pipe, 2)]
        chunks += [trail.check(chunk) for chunk in pipe]
        stats = pipe.stats()
        assert list(pipe) == list(pipe.rollouts()) == []
    assert [(c.index, c.worker, c.steps) for c in chunks] == [(i, i % 3, 8) for i in range(9)]
    rows = chunks[0].tensors()
    assert rows["obs"][:, 0, T].tolist() == [0, 1, 2, 0]
    assert rows["next_obs"][:, 0, T].tolist() == [1, 2, 3, 1]
    assert rows["truncated"][:, 0].tolist() == [False, False, True, False]
    assert (stats.steps, stats.episodes, stats.mean_return, stats.mean_length) == (72, 24, 3, 3)
    assert stats.records[-1] == pl.Episode(total_reward=3, length=3, worker=2, env=1)
    assert len(set(stats.worker_pids)) == 3 and stats.steps_per_second > 0
    pipe.close()
    with pytest.raises(RuntimeError, match="closed"):
        pipe.publish()


def test_the_recent_episodes_of_a_rollout_are_those_of_all_workers():
    def env():
        return Counter(1 + pl.context().worker)

    with pl.Pipeline(env, envs_per_worker=2, horizon=200) as pipe:
        next(pipe.rollouts())
        stats = pipe.stats()
    assert [record.worker for record in stats.records[-6:]] == [0, 0, 0, 0, 1, 1]
    assert (stats.episodes, stats.mean_length) == (600, 1.34)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_versions_follow_the_learners_program(prefetch):
    policy = Stamp()
    with pl.Pipeline(Counter, policy, prefetch=prefetch, **SMALL) as pipe:
        for n, rollout in enumerate(islice(pipe.rollouts(), 6)):
            rows = rollout.tensors()
            assert rows["obs"][0, :, 0].tolist() == [0, 1, 2, 3]
            assert rollout.policy_version == max(0, n - prefetch)
            assert (rows["action"] == rollout.policy_version).all()
            policy.number.data.fill_(n + 1)
            assert pipe.publish(policy) == n + 1
            policy.number.data.fill_(999)  # after the snapshot, so no worker sees it
        assert pipe.stats().policy_lag == prefetch
        with pytest.raises(ValueError, match=r"policy.number is missing"):
            pipe.publish(Sampler())
        with pytest.raises(ValueError, match="only plain values"):
            pipe.publish(level=object())
        assert pipe.publish() == 7


def test_reset_starts_fresh_episodes_from_the_next_ticket():
    with pl.Pipeline(partial(Counter, 6), workers=1, prefetch=0, seed=3, **SMALL) as pipe:
        buffer = pl.ReplayBuffer(100, n_step=9, gamma=1)
        first = next(pipe)
        pipe.reset(seed=3)
        again = next(pipe)
        pipe.reset()
        other, later = next(pipe), next(pipe)
        assert pipe.stats().mean_length == 6
    for chunk in (first, again, other, later):
        buffer.add(chunk)
    assert torch.equal(first.tensors()["obs"], again.tensors()["obs"])
    assert other.tensors()["obs"][0, 0, LIFE] != first.tensors()["obs"][0, 0, LIFE]
    assert buffer.all()["reward"][::2][:9].tolist() == [4, 3, 2, 1, 4, 3, 2, 1, 6]


class Level(Counter):
    level = 0

    def configure(self, level):
        self.level = level

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.level, *rest


class Offset(Stamp):
    def configure(self, offset=0):
        self.number.data += offset


@pytest.mark.parametrize("vector", [None, gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_settings_stay_in_force_and_reach_whoever_takes_them(vector, caplog):
    def wrapped():
        return gym.wrappers.RecordEpisodeStatistics(Level(100))

    env = (lambda: vector([wrapped] * 2)) if vector else wrapped
    with pl.Pipeline(env, Offset(), workers=1, prefetch=0, **SMALL) as pipe:

        def seen():
            rows = next(pipe).transitions()
            return rows["reward"].unique().item(), rows["action"].unique().item()

        assert seen() == (0, 0)
        pipe.publish(level=np.float32(2))
        assert seen() == (2, 0)
        pipe.publish(Offset(10), offset=5)
        assert pipe.evaluate(episodes=2, level=7).mean_return == 700
        assert seen() == (2, 15)
        assert "no effect" not in caplog.text
        pipe.evaluate(episodes=1, levle=7)
        assert "'levle' has no effect" in caplog.text


def test_environments_are_not_configured_again_for_a_setting_of_the_policy():
    class Counting(Level):
        calls = 0

        def configure(self, level):
            self.calls += 1
            super().configure(level * self.calls)

    with pl.Pipeline(Counting, Offset(), workers=1, prefetch=0, **SMALL) as pipe:
        for level, offset, reward in [(1, 0, 1), (1, 1, 1), (1, 2, 1), (5, 2, 10)]:
            pipe.publish(level=level, offset=offset)
            rows = next(pipe).transitions()
            assert (rows["reward"] == reward).all() and (rows["action"] == offset).all()
        batches = pipe.batches(pl.ReplayBuffer(9), 2, columns=iter(["reward"]))
        assert next(batches).keys() == next(batches).keys() == {"reward"}


def test_batches_draw_exactly_the_asked_rows_per_row_added():
    with pl.Pipeline(Counter, total_steps=160, **SMALL) as pipe:
        with pytest.raises(ValueError, match="min_size is 11, but the buffer's capacity is 10"):
            pipe.batches(pl.ReplayBuffer(10), 4, min_size=11)
        buffer, drawn = pl.ReplayBuffer(50), 0
        calls = (pipe.batches(buffer, 7, samples_per_insert=2.5, min_size=20) for _ in range(40))
        for batch in (batch for call in calls for batch in islice(call, 2)):
            drawn += len(batch["obs"])
            assert 2.5 * (buffer.ids.stop - 28) - 7 < drawn <= 2.5 * (buffer.ids.stop - 20)
        assert drawn == 350
        assert pipe.stats().ids == range(160)


def test_batches_warm_up_again_only_after_rows_are_dropped(caplog):
    with pl.Pipeline(Counter, **SMALL) as pipe:
        pool, steps = pl.Pool(32, shards=4), []  # two workers fill only half of it
        for call in range(4):
            if call == 3:
                pool.clear()
            next(pipe.batches(pool, 8, min_size=24))
            steps.append(pipe.stats().steps)
    assert steps == [32, 40, 48, 80]
    assert caplog.text.count("2 of its 4 shards have had none") == 1


@pytest.mark.parametrize("order", ["strict", "arrival"])
def test_a_chunk_that_a_buffer_refuses_stays_in_the_stream(order):
    other, trail = pl.ReplayBuffer(10), Trail()
    other.add(episode([1.0]))
    with pl.Pipeline(Counter, order=order, total_steps=64, **SMALL) as pipe:
        for index in range(8):
            with pytest.raises(ValueError, match="do not fit"):
                pipe.collect(steps=1, into=other) if index % 2 else next(pipe.batches(other, 8))
            assert pipe.stats().steps == 8 * index
            chunk = trail.check(next(pipe))
            assert chunk.index == index and (order == "arrival" or chunk.worker == index % 2)
    assert len(other) == 1


def test_collect_takes_whole_chunks():
    with pl.Pipeline(partial(Counter, 8), **SMALL) as pipe:
        buffer, pool = pl.ReplayBuffer(100), pl.Pool(100, shards=2)
        stats = pipe.collect(steps=9, into=buffer)
        assert (stats.steps, stats.episodes, stats.ids) == (16, 0, range(16))
        stats = pipe.collect(episodes=3, into=pool)
        assert (stats.steps, stats.episodes, stats.mean_return, stats.mean_length) == (16, 4, 8, 8)
        assert pool.total_reward(stats.ids) == 16
        assert stats.steps_per_second == pytest.approx(4 * stats.episodes_per_second)
        with pytest.raises(ValueError, match="either steps= or episodes="):
            pipe.collect()


@pytest.mark.parametrize("slow", ["environment", "policy", "enricher", "learner"])
def test_stats_name_the_bottleneck(slow):
    def pause(name):
        time.sleep(0.05 if name == slow else 0)

    def policy(obs):
        pause("policy")
        return obs[:, 0]

    def enrich(chunk, policy):
        pause("enricher")
        return {}

    env = partial(Counter, on_step=lambda env: pause("environment"))
    with pl.Pipeline(env, policy, enrich=enrich, enrichers=1, envs_per_worker=1, horizon=1) as pipe:
        assert pipe.stats().bottleneck is None
        for _ in islice(pipe, 24):
            pause("learner")
        assert pipe.stats().bottleneck == slow


def test_a_network_hidden_in_a_function_cannot_be_published():
    network = Stamp()
    with pl.Pipeline(Counter, lambda obs: network(obs)) as pipe:
        network.number.data += 1
        with pytest.raises(TypeError, match="Make the policy itself an nn"):
            pipe.publish()
        assert pipe.publish(level=1) == 1
