"""Environments and policies whose every row can be predicted."""

import random

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import pipeline as pl

ENV, LIFE, TOTAL, T = range(4)
SMALL = {"envs_per_worker": 2, "horizon": 4}


class Counter(gym.Env):
    """Observes its env_index, a name for its seed, and its steps in all and in the episode."""

    action_space = spaces.Discrete(1000)

    def __init__(self, length=5, on_step=None, size=4):
        self.observation_space = spaces.Box(0, 2**40, (size,), np.int64)
        self.length, self.on_step = length, on_step
        self.state = np.zeros(size, np.int64)  # one array, reused, as many environments do

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.state[:3] = pl.context().env_index, self.np_random.integers(2**40), 0
        self.state[T:] = 0
        return self.state, {}

    def step(self, action):
        if self.on_step:
            self.on_step(self)
        self.state[TOTAL:] += 1
        truncated = self.state[T] == self.length
        return self.state, 1.0, False, truncated, {}

    @property
    def total(self):
        return self.state[TOTAL]


class Trail:
    """Checks that Counter's rows arrive whole, once and in order, breaking only at a new life."""

    def __init__(self):
        self.next_total, self.lives = {}, {}

    def check(self, chunk):
        rows = chunk.tensors()
        obs, next_obs = rows["obs"], rows["next_obs"]
        assert (next_obs[..., TOTAL:] == obs[..., TOTAL:] + 1).all()
        assert (obs[..., :TOTAL] == obs[0, :, :TOTAL]).all()
        assert (obs[1:, :, TOTAL] == obs[:-1, :, TOTAL] + 1).all()
        for env, life, total in obs[0, :, :T].tolist():
            lives = self.lives.setdefault(env, [])
            if life not in lives:
                lives.append(life)
            assert life == lives[-1]
            assert total == self.next_total.get(life, 0)
            self.next_total[life] = total + len(obs)
        return chunk


class Stamp(nn.Module):
    """Takes its one weight as the action and the value, which shows the version that acted."""

    def __init__(self, number=0):
        super().__init__()
        self.number = nn.Parameter(torch.tensor(float(number)))

    def forward(self, obs):
        return self.value(obs).long()

    def value(self, obs):
        return self.number.expand(len(obs))


class Sampler(nn.Module):
    """A CartPole policy that draws from all three global generators."""

    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Dropout(), nn.Linear(32, 2))
        self.critic = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.2, generator=generator)

    def forward(self, obs):
        choice = torch.distributions.Categorical(logits=self.actor(obs))
        action, noise = choice.sample(), np.random.rand(len(obs)) + random.random()
        return action, {"log_prob": choice.log_prob(action), "noise": noise}

    def value(self, obs):
        return self.critic(obs)


class Tally(nn.Module):
    """Recurrent: its state counts the episode's steps, from 10."""

    def initial_state(self, n):
        return {"count": torch.full((n,), 10.0), "pair": (torch.zeros(n, 2, dtype=torch.float16),)}

    def forward(self, obs, state):
        state["count"] += 1  # in place, which must not change what was stored
        return torch.zeros(len(obs), dtype=torch.int64), {}, state

    def value(self, obs, state):
        return state["count"]


class Critic:
    """Looks up the values of the observations 0 to 4, and counts its calls."""

    calls = 0

    def value(self, obs):
        self.calls += 1
        return torch.tensor([2.0, 4, 10, 100, 100])[obs.long()]
