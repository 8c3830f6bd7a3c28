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
