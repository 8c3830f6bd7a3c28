"""Timing and transport change no bit of a chunk, before or after it is delivered."""

import os
import time
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

import pipeline as pl
from tests.helpers import PROGRAMS, digest, free_tcp
from tests.toys import SMALL, TOTAL, Counter, Sampler, T


def dawdle(*_):
    """Sleeps for up to 2 ms, whatever the seed. As an enricher, it adds nothing."""
    time.sleep(int.from_bytes(os.urandom(1)) / 255 * 0.002)
    return {}


class Slow(gym.Wrapper):
    def step(self, action):
        dawdle()
        return self.env.step(action)


def noise(chunk, policy):
    shape = chunk.tensors(columns=["reward"])["reward"].shape
    return {"drawn": torch.rand(shape) + np.random.rand(), "index": torch.full(shape, chunk.index)}


def test_a_seed_gives_the_same_bits_whatever_the_timing_transport_or_enrichers():
    def run(env, **options):
        policy, enrich = Sampler(), [pl.GAE(), noise, dawdle]
        with pl.Pipeline(env, policy, enrich=enrich, total_steps=240, **SMALL, **options) as pipe:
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
    assert digest(first) == digest(run(slow, enrichers=3))
    assert digest(first) == digest(run(slow, enrichers=1, endpoint=free_tcp()))
    assert digest(first) != digest(run("CartPole-v1", seed=1))
    assert all((chunk.tensors()["index"] == chunk.index).all() for chunk in first)
    starts = torch.cat([chunk.tensors()["obs"][0] for chunk in first[:2]])
    by_worker = [torch.cat([c.tensors()["action"] for c in first[w::2]]) for w in (0, 1)]
    actions = torch.cat(by_worker, 1)
    assert len(starts.unique(dim=0)) == len(actions.T.unique(dim=0)) == 4


def test_data_parallel_learners_have_experience_of_their_own(python, tmp_path):
    for process in [python(PROGRAMS / "rank.py", rank, tmp_path / "store") for rank in (0, 1)]:
        said = process.communicate(timeout=100)
        assert process.returncode == 0, said


class Nested(gym.ObservationWrapper):
    """A counter in every leaf, with keys in another order at each step."""

    def __init__(self, size):
        super().__init__(Counter(2000, size=size))
        inner = gym.spaces.Tuple([self.env.observation_space, gym.spaces.Discrete(2001)])
        small = gym.spaces.Box(0, 2000, (2,), np.float32)
        self.observation_space = gym.spaces.Dict(z=inner, a=small)

    def observation(self, obs):
        items = [("z", (obs, obs[T])), ("a", np.full(2, obs[T]))]
        return dict(items if obs[T] % 2 else items[::-1])


@pytest.mark.parametrize(("size", "tcp"), [(4, False), (500, False), (3000, False), (8000, True)])
def test_chunks_that_are_kept_are_never_overwritten(size, tcp):
    def vandal(obs):
        obs["z"][0].zero_()
        return torch.zeros(1, dtype=torch.int64)

    sizes = {"workers": 1, "envs_per_worker": 1, "horizon": 20, "total_steps": 1000}
    if tcp:  # an enricher keeps the worker off the socket file
        sizes |= {"endpoint": free_tcp(), "enrich": dawdle, "enrichers": 1}
    with pl.Pipeline(partial(Nested, size), vandal, **sizes) as pipe:
        next(pipe)
        descriptors, chunks = psutil.Process().num_fds(), []
        for chunk in pipe:
            dawdle()
            if chunk.index % 3:
                chunks.append(chunk)
        assert psutil.Process().num_fds() <= descriptors
    assert len(chunks) == 33
    for chunk in chunks:
        rows, steps = chunk.transitions(), torch.arange(20) + 20 * chunk.index
        for side, expected in (("obs", steps), ("next_obs", steps + 1)):
            (wide, narrow), small = rows[side]["z"], rows[side]["a"]
            for leaf in (wide[:, TOTAL:], narrow[:, None], small):
                assert (expected == leaf.T).all()
