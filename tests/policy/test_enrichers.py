from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import pipeline as pl
from tests.helpers import assert_same, episode
from tests.toys import Counter, Critic, Sampler, Stamp


@pytest.mark.parametrize(
    ("flag", "expected"), [("truncated", [1.5, 2]), ("terminated", [0.25, -3])]
)
def test_gae_bootstraps_from_the_true_last_observation_in_one_call(flag, expected):
    flags = {"terminated": np.zeros((3, 1)), "truncated": np.zeros((3, 1)), flag: [[0], [1], [0]]}
    steps = {"obs": [[0], [1], [3]], "next_obs": [[1], [2], [4]], "reward": [[1], [1], [1000]]}
    critic = Critic()
    chunk = pl.Chunk.from_arrays(action=np.zeros((3, 1)), **steps, **flags)
    added = pl.GAE(0.5, 0.5)(chunk, critic)
    assert added["advantage"][:2, 0].tolist() == expected
    assert critic.calls == 1


def test_gae_in_a_pipeline_equals_gae_of_the_delivered_rows():
    policy = Sampler()
    with pl.Pipeline("CartPole-v1", policy, enrich=pl.GAE(0.9, 0.8), enrichers=1) as pipe:
        rows = next(pipe.rollouts()).tensors()
    values = (policy.value(rows[side])[..., 0] for side in ("obs", "next_obs"))
    expected = pl.gae(rows["reward"], *values, rows["terminated"], rows["truncated"], 0.9, 0.8)
    torch.testing.assert_close((rows["advantage"], rows["value_target"]), expected)


def test_a_state_keeps_its_named_tuples():
    Memory = namedtuple("Memory", "steps rest")

    class Named:
        def initial_state(self, n):
            return Memory(torch.zeros(n), {"inner": Memory(torch.ones(n), (torch.ones(n),))})

        def __call__(self, obs, state):
            later = state._replace(steps=self.value(obs, state))
            return torch.zeros(len(obs), dtype=torch.int64), {}, later

        def value(self, obs, state):
            return state.steps + state.rest["inner"].steps

    with pl.Pipeline("CartPole-v1", Named(), horizon=3, enrich=pl.GAE(1, 0)) as pipe:
        rows = next(pipe).tensors()
    assert rows["state"][0][:, 0].tolist() == [0, 1, 2]
    assert rows["value_target"][:, 0].tolist() == [3, 4, 5]


def test_gae_finds_the_device_of_a_policy_that_is_not_a_module(device):
    class Holder:
        def __init__(self):
            self.critic = nn.Linear(1, 1, device=device).requires_grad_(False)
            self.critic.weight.fill_(1), self.critic.bias.zero_()

        def value(self, obs):
            return self.critic(obs[:, None])

    added = pl.GAE(0.5, 0)(episode([1, 1]), Holder())
    assert added["value_target"][:, 0].tolist() == [1.5, 2]


class Q(nn.Module):
    def q_values(self, obs):
        return torch.stack([obs * 2, 1 - obs, obs * 0, obs * 0, obs * 0], 1)


@pytest.mark.parametrize("end", [None, "terminated", "truncated"])
def test_td_priority_is_the_n_step_error(end):
    chunk, buffer = episode([1, 2, 4, 8, 16], end), pl.ReplayBuffer(5, gamma=0.5, n_step=3)
    buffer.add(chunk)
    rows = buffer.all()
    target = rows["reward"] + rows["discount"] * Q().q_values(rows["next_obs"]).amax(1)
    error = target - Q().q_values(rows["obs"]).gather(1, rows["action"][:, None])[:, 0]
    assert_same(pl.TDPriority(0.5, 3)(chunk, Q())["priority"][:, 0], error.abs())


def test_enrichers_run_in_turn_with_the_weights_that_made_the_chunk():
    def first(chunk, policy):
        return {"version": torch.full((2, 1), policy.number.item())}

    def second(chunk, policy):
        version = chunk.tensors()["version"]
        return {"version": version * 10, "worker": np.full((2, 1), pl.context().worker)}

    sizes = {"envs_per_worker": 1, "horizon": 2, "total_steps": 40}
    with pl.Pipeline(Counter, Stamp(), enrich=[first, second], enrichers=2, **sizes) as pipe:
        for chunk in pipe:
            assert (chunk.tensors()["version"] == 10 * chunk.policy_version).all()
            assert (chunk.tensors()["worker"] == chunk.worker).all()
            pipe.publish(Stamp(chunk.index + 1))


@pytest.mark.parametrize(
    ("enrich", "message"),
    [
        (pl.GAE(), "calls policy.value"),
        (
            lambda chunk, policy: {"x": np.zeros(3)},
            r"x with shape \(3,\), but it must start with \[T, E\]",
        ),
        (lambda chunk, policy: chunk.tensors(columns=["reward"]), "that name is taken"),
    ],
)
def test_a_bad_enricher_is_explained(enrich, message):
    with pl.Pipeline(Counter, enrich=enrich) as pipe, pytest.raises(pl.WorkerError, match=message):
        next(pipe)


@pytest.mark.parametrize("enrichers", [0, 1])
def test_an_enricher_can_replace_an_extra_in_shared_memory(enrichers):
    def policy(obs):
        return obs[:, 0], {"x": torch.ones(len(obs))}

    def enrich(chunk, policy):
        return {"x": chunk.tensors(columns=["x"])["x"] * 5}

    options = {"enrich": enrich, "enrichers": enrichers, "total_steps": 3000}
    with pl.Pipeline(lambda: Counter(size=100), policy, **options) as pipe:
        assert {x for chunk in pipe for x in chunk.tensors()["x"].unique().tolist()} == {5}
