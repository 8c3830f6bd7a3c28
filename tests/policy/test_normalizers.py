import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from torch import nn

import pipeline as pl
from tests.helpers import episode
from tests.toys import Counter, Critic


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.normalizer = pl.ObsNormalizer(())

    def forward(self, obs):
        moments = torch.stack([self.normalizer.count, self.normalizer.mean, self.normalizer.var])
        return obs * 0, {"moments": moments.expand(len(obs), 3), "input": self.normalizer(obs)}


def test_statistics_are_the_same_everywhere_and_rows_stay_raw():
    def make():
        offset = 10 * pl.context().worker
        space = spaces.Discrete(99)
        return wrappers.TransformObservation(Counter(2), lambda obs: offset + 2 * obs[3], space)

    policy, buffer = Normalized(), pl.ReplayBuffer(99)
    with pl.Pipeline(make, policy, envs_per_worker=1, horizon=2, prefetch=0) as pipe:
        for chunk in (next(pipe), next(pipe)):
            policy.normalizer.update(chunk.transitions()["obs"])
        reloaded = Normalized()
        reloaded.load_state_dict(policy.state_dict())
        pipe.publish(reloaded)
        pipe.evaluate(episodes=2, into=buffer)
        next(pipe)  # asked for before the publish
        buffer.add(next(pipe.rollouts()))
    rows = buffer.all()
    assert rows["moments"].unique(dim=0).tolist() == [[4, 6, 26]]
    assert rows["obs"].unique().tolist() == [0, 2, 10, 12]
    torch.testing.assert_close(rows["input"], (rows["obs"] - 6) / 26**0.5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_to_16_bits_narrows_the_output_but_not_the_statistics(dtype):
    obs, normalize = torch.tensor([[1.0, -301], [1, 301]]), pl.ObsNormalizer(2)
    normalize.update(obs)
    normalize.register_buffer("mask", torch.ones(2, dtype=torch.bool))
    scaled = nn.Sequential(normalize).to(dtype).cpu()(obs)
    assert (scaled.dtype, scaled.tolist()) == (dtype, [[0, -1], [0, 1]])
    assert normalize.mask.dtype == torch.bool
    assert normalize.var.tolist() == [0, 301**2] and normalize.double()(obs).dtype == torch.float64


def test_rewards_are_scaled_by_the_deviation_of_the_discounted_return():
    scaler, first = pl.RewardScaler(gamma=0.5), episode([4, 4])
    for chunk in (first, episode([4, 4], "terminated", 2, after=first), episode([4])):
        scaler.update(chunk)
    deviation = np.std([4, 6, 7, 7.5, 4])
    critic = Critic()
    critic.scale_reward = scaler
    target = pl.GAE()(episode([3], "terminated"), critic)["value_target"]
    assert target.item() == pytest.approx(3 / deviation)
    with pytest.raises(ValueError, match="NaN"):
        pl.ObsNormalizer(1).update(torch.tensor([[np.nan]]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8, torch.bool])
def test_statistics_are_those_of_all_rows_in_any_dtype_and_layout(dtype, device):
    generator, normalizer = torch.Generator().manual_seed(0), pl.ObsNormalizer((2, 3)).to(device)
    rows = (
        (torch.rand(3, 2, 50, generator=generator) * 99).long().to(device, dtype).permute(2, 1, 0)
    )
    for piece in (rows[0], rows[:0], rows[1:].unflatten(0, (7, 7))):
        normalizer.update(piece)
    for value in (torch.inf, 1e30):
        with pytest.raises(ValueError, match="infinity, or are too large"):
            normalizer.update(torch.full((2, 3), value))
    var, mean = torch.var_mean(rows.float(), 0, correction=0)
    torch.testing.assert_close((normalizer.mean, normalizer.var), (mean, var))
    assert normalizer.count == 50


def test_gradients_pass_through_the_normalizer_up_to_its_clip():
    normalizer, obs = pl.ObsNormalizer((), clip=1), torch.tensor([1.0, 9], requires_grad=True)
    normalizer.update(obs[0] * torch.tensor([-2, 2]))
    normalizer(obs).sum().backward()
    assert (obs.tolist(), obs.grad.tolist()) == ([1, 9], [0.5, 0])


def test_returns_leave_out_invalid_rows_and_start_afresh_after_them():
    scaler = pl.RewardScaler(gamma=1)
    scaler.update(episode([1, 2, 50, 4], valid=[True, True, False, True]))
    assert (scaler.count, scaler.mean) == (3, pytest.approx((1 + 3 + 4) / 3))


def test_returns_start_afresh_where_observations_do_not_follow_on():
    scaler, first, ones = pl.RewardScaler(gamma=1), episode([1, 1]), np.ones((2, 1))
    flags = {"terminated": 0 * ones, "truncated": 0 * ones}
    apart = pl.Chunk.from_arrays(obs=ones, action=ones, reward=ones, next_obs=2 * ones, **flags)
    for chunk in (first, episode([1], start=9, after=first), apart):
        scaler.update(chunk)
    assert scaler.mean == pytest.approx((1 + 2 + 1 + 1 + 1) / 5)


def test_updates_name_what_they_take():
    (normalizer := pl.ObsNormalizer(1)).update(np.array([[1], [3]]))
    assert normalizer.mean == 2
    for each in (normalizer, pl.RewardScaler()):
        with pytest.raises(TypeError, match=r"update takes .* not a dict"):
            each.update({})
