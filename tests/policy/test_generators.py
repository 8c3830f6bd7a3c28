"""Generators that user code holds, or makes without a seed, follow the run's seed."""

import copy
import gc
import random
import sys
from random import random as uniform

import gymnasium as gym
import numpy as np
import pytest
import torch

import pipeline as pl
from pipeline.policy.generators import Generators
from tests.helpers import digest
from tests.toys import SMALL, Counter, Sampler

UNIT = gym.spaces.Box(0, 1, (), np.float64)


class Noisy:
    """Holds each kind of generator, and gives a column of each one's numbers."""

    def __init__(self):
        self.torch, self.space = torch.Generator(), copy.deepcopy(UNIT)
        self.others = [np.random.default_rng(), np.random.default_rng(0), random.Random(0)]
        self.others += [np.random.RandomState(0), np.random.RandomState(np.random.PCG64(0))]
        self.imported = uniform

    def __call__(self, obs):
        return obs[:, 0], {"noise": np.tile(self.draw(), (len(obs), 1))}

    def draw(self):
        numbers = [torch.rand((), generator=self.torch, dtype=torch.float64).item()]
        numbers += [self.space.sample(), self.imported(), np.random.default_rng().random()]
        numbers.append(self.others[0].spawn(1)[0].random())
        return numbers + [each.random() for each in self.others]

    def enrich(self, chunk, policy):
        return {"more": np.tile([self.draw(), policy.draw()], (4, 2, 1, 1))}


def all_different(values):
    return values.unique().numel() == values.numel()


def run(env, policy=None, evaluating=False, **options):
    with pl.Pipeline(env, policy, total_steps=64, **SMALL, **options) as pipe:
        chunks = []
        for chunk in pipe:
            chunks.append(chunk)
            if evaluating:
                pipe.evaluate(episodes=2)
    return chunks


def test_those_of_a_policy_and_an_enricher():
    first = run(Counter, Noisy(), enrich=Noisy().enrich)
    again = run(Counter, Noisy(), evaluating=True, enrich=Noisy().enrich, enrichers=2)
    assert digest(first) == digest(again)
    rows = [chunk.tensors() for chunk in first]
    assert all_different(torch.cat([x[k][0, 0].ravel() for x in rows for k in ("noise", "more")]))


def test_a_seed_or_a_bound_that_configure_sets_holds_for_its_evaluation_only():
    class Configured(Noisy):
        def configure(self, seed):
            self.torch.manual_seed(seed)
            self.space.high[...] = 0

    with pl.Pipeline(Counter, Configured(), prefetch=0, **SMALL) as pipe:
        pipe.evaluate(episodes=1, into=(played := pl.ReplayBuffer(9)), seed=7)
        assert next(pipe).tensors()["noise"][..., 1].all()
    expected = torch.rand((), generator=torch.Generator().manual_seed(7), dtype=torch.float64)
    assert played.all()["noise"][0, :2].tolist() == [expected, 0]


def test_a_configure_that_seeds_a_global_generator_does_not_make_workers_alike():
    class Levelled(Sampler):
        def configure(self, level):
            np.random.seed(level), random.seed(level)

    with pl.Pipeline("CartPole-v1", Levelled(), **SMALL) as pipe:
        pipe.publish(level=3)
        assert all_different(next(pipe.rollouts()).tensors()["noise"])


def test_a_generator_that_only_some_processes_have_shifts_no_other():
    def drawn(**more):
        scope = {**more, "rng": np.random.default_rng()}
        Generators([], scope, torch.device("cpu")).seed(0)
        return scope["rng"].random()

    with Generators([], None, torch.device("cpu")).seeded(0):
        assert drawn() == drawn(of_learner=np.random.default_rng())


def test_generators_in_a_tuple_that_the_garbage_collector_has_stopped_tracking():
    scope = {"pair": (torch.Generator(), torch.Generator())}
    gc.collect()
    with Generators([], scope, torch.device("cpu")).seeded(0):
        assert all_different(torch.stack([torch.rand(3, generator=x) for x in scope["pair"]]))


def goals():
    """An environment as a script would have it: its class is pickled by value."""
    shared = np.random.default_rng()

    class Goals(gym.Env):
        observation_space = gym.spaces.Box(0, 1, (5,), np.float64)
        action_space, of_class = gym.spaces.Discrete(2), copy.deepcopy(UNIT)

        def __init__(self):
            self.built, self.own = shared.random(), np.random.default_rng()
            self.space = copy.deepcopy(UNIT)

        def reset(self, *, seed=None, options=None):
            drawn = shared.random(), self.own.random(), self.space.sample(), self.of_class.sample()
            return np.array([self.built, *drawn]), {}

        def step(self, action):
            return self.reset()[0], 0.0, True, False, {}

    Goals().reset()
    return Goals


@pytest.mark.parametrize("registered", [False, True])
def test_those_of_an_environment(registered, monkeypatch):
    def env():
        if not registered:
            return goals()
        monkeypatch.setitem(gym.registry, "Goals", gym.envs.registration.EnvSpec("Goals", goals()))
        return "Goals"

    first = run(env())
    assert digest(first) == digest(run(env(), evaluating=True))
    starts = [chunk.tensors()["obs"][0] for chunk in first[:2] + run(env(), seed=1)[:2]]
    assert all_different(torch.cat(starts))


def test_that_of_a_module_which_only_building_imports(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text(
        "import numpy as np, gymnasium as gym\n"
        "rng = np.random.default_rng(0)\n"
        "def make():\n"
        "    return gym.wrappers.TransformReward(gym.make('CartPole-v1'), lambda _: rng.random())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    chunks = run(lambda: __import__("late").make())
    assert "late" not in sys.modules
    assert all_different(torch.cat([chunk.tensors()["reward"] for chunk in chunks]))


def test_forked_environments_do_not_share_what_stands_in_for_entropy():
    def env():
        def noise(_):
            return np.random.default_rng().random()

        makers = [lambda: gym.wrappers.TransformReward(Counter(), noise)] * 2
        return gym.vector.AsyncVectorEnv(makers, context="fork")

    assert all_different(run(env, workers=1)[0].tensors()["reward"])
