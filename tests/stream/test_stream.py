import asyncio
import os
import threading
import time
from functools import partial
from itertools import islice

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

import pipeline as pl
from tests.helpers import digest, eventually, free_tcp
from tests.toys import LIFE, TOTAL, Counter, Sampler, Stamp, T, Trail, dawdle

SMALL = {"envs_per_worker": 2, "horizon": 4}


def test_chunks_come_in_turn_until_the_round_that_reaches_total_steps():
    with pl.Pipeline(partial(Counter, 3), workers=3, total_steps=50, **SMALL) as pipe:
        trail = Trail()
        chunks = [trail.check(chunk) for chunk in islice(pipe, 2)] + [
            trail.check(chunk) for chunk in pipe
        ]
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


class Slow(gym.Wrapper):
    def step(self, action):
        dawdle()
        return self.env.step(action)


def noise(chunk, policy):
    shape = chunk.tensors(columns=["reward"])["reward"].shape
    return {"drawn": torch.rand(shape) + np.random.rand(), "index": torch.full(shape, chunk.index)}


def test_a_seed_gives_the_same_bits_whatever_the_timing_transport_or_enrichers():
    def run(env, **options):
        policy = Sampler()
        with pl.Pipeline(
            env, policy, enrich=[pl.GAE(), noise, dawdle], total_steps=240, **SMALL, **options
        ) as pipe:
            chunks = []
            for chunk in pipe:
                chunks.append(chunk)
                policy.actor[0].weight.data += 0.01
                pipe.publish(policy)
                if options.get("enrichers") == 1 and chunk.index == 9:
                    pipe.evaluate(episodes=3)
        return chunks

    def slow():
        return Slow(gym.make("CartPole-v1"))

    first = run("CartPole-v1")
    assert (
        digest(first)
        == digest(run(slow, enrichers=3))
        == digest(run(slow, enrichers=1, endpoint=free_tcp()))
    )
    assert digest(first) != digest(run("CartPole-v1", seed=1))
    assert all((chunk.tensors()["index"] == chunk.index).all() for chunk in first)
    starts = torch.cat([chunk.tensors()["obs"][0] for chunk in first[:2]])
    actions = torch.cat(
        [torch.cat([c.tensors()["action"] for c in first[w::2]]) for w in (0, 1)], 1
    )
    assert len(starts.unique(dim=0)) == len(actions.T.unique(dim=0)) == 4


class Nested(gym.ObservationWrapper):
    """A counter in every leaf, with keys in another order at each step."""

    def __init__(self, size):
        super().__init__(Counter(2000, size=size))
        inner = gym.spaces.Tuple([self.env.observation_space, gym.spaces.Discrete(2001)])
        self.observation_space = gym.spaces.Dict(
            z=inner, a=gym.spaces.Box(0, 2000, (2,), np.float32)
        )

    def observation(self, obs):
        items = [("z", (obs, obs[T])), ("a", np.full(2, obs[T]))]
        return dict(items if obs[T] % 2 else items[::-1])


@pytest.mark.parametrize(("size", "tcp"), [(4, False), (500, False), (3000, False), (8000, True)])
def test_chunks_that_are_kept_are_never_overwritten(size, tcp):
    def vandal(obs):
        obs["z"][0].zero_()
        return torch.zeros(1, dtype=torch.int64)

    sizes = {"workers": 1, "envs_per_worker": 1, "horizon": 20, "total_steps": 1000}
    with pl.Pipeline(
        partial(Nested, size), vandal, endpoint=free_tcp() if tcp else None, **sizes
    ) as pipe:
        descriptors = next(pipe) and psutil.Process().num_fds()
        chunks = [chunk for chunk in pipe if dawdle() == {} and chunk.index % 3]
        assert psutil.Process().num_fds() <= descriptors
    for chunk in chunks:
        rows, steps = chunk.transitions(), torch.arange(20) + 20 * chunk.index
        for side, expected in (("obs", steps), ("next_obs", steps + 1)):
            (wide, narrow), small = rows[side]["z"], rows[side]["a"]
            assert all(
                (expected == leaf.T).all() for leaf in (wide[:, TOTAL:], narrow[:, None], small)
            )


def test_a_stalled_learner_stops_the_workers_and_loses_nothing(tmp_path):
    def count(env):
        with open(tmp_path / "steps", "ab") as file:
            file.write(b".")

    with pl.Pipeline(partial(Counter, on_step=count), prefetch=2, step_timeout=1, **SMALL) as pipe:
        trail = Trail()
        trail.check(next(pipe))
        eventually(lambda: (tmp_path / "steps").stat().st_size == 2 * 3 * 8)
        time.sleep(10)
        assert (tmp_path / "steps").stat().st_size == 2 * 3 * 8
        for chunk in islice(pipe, 50):
            trail.check(chunk)
            assert pipe.stats().in_flight <= 6
        assert pipe.stats().restarts == 0


def gated(path):
    """Worker 1 does not step until the file exists."""

    def wait(env):
        while pl.context().worker == 1 and not os.path.exists(path):
            time.sleep(0.01)

    return partial(Counter, on_step=wait)


def test_a_timeout_or_a_cancellation_names_the_worker_and_loses_nothing(tmp_path):
    async def main(pipe, trail):
        trail.check(pipe.next())  # blocking reads work inside a running loop too
        with pytest.raises(TimeoutError, match=r"Waited 0.3 s for worker 1"):
            pipe.next(timeout=0.3)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(pipe), 0.3)
        asyncio.get_running_loop().call_later(0.2, (tmp_path / "go").touch)
        return [trail.check(chunk).index async for chunk in pipe]

    with pl.Pipeline(gated(tmp_path / "go"), total_steps=80, **SMALL) as pipe:
        assert asyncio.run(main(pipe, Trail())) == list(range(1, 10))


def test_in_arrival_order_a_slow_worker_holds_no_one_up(tmp_path):
    with pl.Pipeline(gated(tmp_path / "go"), order="arrival", **SMALL) as pipe:
        trail = Trail()
        assert {trail.check(chunk).worker for chunk in islice(pipe, 10)} == {0}
        (tmp_path / "go").touch()
        assert trail.check(next(pipe.rollouts())).steps == 16
        eventually(lambda: trail.check(next(pipe)).worker == 1)


def test_another_thread_can_close_a_blocked_stream(tmp_path):
    pipe = pl.Pipeline(gated(tmp_path / "never"), **SMALL)
    next(pipe)
    closer = threading.Timer(0.3, pipe.close)
    closer.start()
    with pytest.raises(RuntimeError, match="closed"):
        next(pipe)
    closer.join()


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
        with pytest.raises(TypeError, match="Make the policy itself an nn"):
            pipe.publish()
        assert pipe.publish(level=1) == 1


def test_another_task_can_close_a_waiting_stream(tmp_path):
    async def main(pipe):
        await anext(pipe)
        asyncio.get_running_loop().call_later(0.3, pipe.close)
        with pytest.raises(RuntimeError, match="closed"):
            await anext(pipe)

    asyncio.run(main(pl.Pipeline(gated(tmp_path / "never"), **SMALL)))
