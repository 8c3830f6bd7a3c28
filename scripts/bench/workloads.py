"""The environments and the networks that every contestant in a collection race uses."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn


class Screens(gym.Env):
    """Atari-sized observations that cost nothing to make, so a race measures moving them."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def __init__(self) -> None:
        self.screens = np.random.default_rng(0).integers(0, 256, (8, 4, 84, 84), np.uint8)
        self.clock = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self.clock = 0
        return self.screens[0], {}

    def step(self, action: int) -> tuple:
        self.clock += 1
        return self.screens[self.clock % 8], 1.0, self.clock == 500, False, {}


class Halves(gym.ObservationWrapper):
    """CartPole's observation as a Dict."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1", disable_env_checker=True))
        half = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.observation_space = gym.spaces.Dict(cart=half, pole=half)

    def observation(self, obs: np.ndarray) -> dict:
        return {"cart": obs[:2], "pole": obs[2:]}


class Network(nn.Module):
    """A 64-64 tanh network that samples an action. Of an image it reads 64 pixels."""

    def __init__(self, observations: gym.Space, actions: gym.Space) -> None:
        super().__init__()
        self.discrete = isinstance(actions, gym.spaces.Discrete)
        self.inputs = min(64, gym.spaces.flatdim(observations))
        self.body = nn.Sequential(
            nn.Linear(self.inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
        )
        self.head = nn.Linear(64, gym.spaces.flatdim(actions))

    def features(self, obs: Any) -> torch.Tensor:
        flat = torch.cat([obs["cart"], obs["pole"]], 1) if isinstance(obs, dict) else obs.flatten(1)
        return flat[:, : self.inputs].float()

    def choose(self, hidden: torch.Tensor) -> torch.Tensor:
        out = self.head(hidden)
        if self.discrete:
            return (out - torch.empty_like(out).exponential_().log()).argmax(-1)
        return (out + torch.randn_like(out)).clamp(-1, 1)

    def forward(self, obs: Any) -> torch.Tensor:
        return self.choose(self.body(self.features(obs)))

    def q_values(self, obs: Any) -> torch.Tensor:
        return self.head(self.body(self.features(obs)))

    def value(self, obs: Any) -> torch.Tensor:
        return self.q_values(obs)[:, 0]


class Recurrent(Network):
    """The same with a GRU cell of 64 as its body."""

    def __init__(self, observations: gym.Space, actions: gym.Space) -> None:
        super().__init__(observations, actions)
        self.body = nn.GRUCell(self.inputs, 64)

    def initial_state(self, n: int) -> torch.Tensor:
        return torch.zeros(n, 64)

    def forward(self, obs: Any, state: torch.Tensor) -> tuple:
        state = self.body(self.features(obs), state)
        return self.choose(state), {}, state


@dataclass(frozen=True)
class Workload:
    #: A Gymnasium id, "Screens", "Halves", "NativeCartPole" or "Pong".
    env: str
    envs: int
    horizon: int = 64
    recurrent: bool = False

    @property
    def native(self) -> bool:
        """Whether `make_env` gives a vector env that fills a core."""
        return self.env in ("NativeCartPole", "Pong")

    def make_env(self, width: int = 1, stack: int = 1) -> Any:
        if self.env == "NativeCartPole":
            return gym.make_vec("CartPole-v1", width, vectorization_mode="vector_entry_point")
        if self.env == "Pong":
            import ale_py

            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
            return ale_py.AtariVectorEnv("pong", width, stack_num=stack, num_threads=1)
        own = {"Screens": Screens, "Halves": Halves}
        return own[self.env]() if self.env in own else gym.make(self.env, disable_env_checker=True)

    def make_policy(self) -> Network:
        env, prefix = self.make_env(), "single_" if self.native else ""
        spaces = (getattr(env, f"{prefix}{kind}_space") for kind in ("observation", "action"))
        return (Recurrent if self.recurrent else Network)(*spaces)
