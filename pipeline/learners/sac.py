"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, arXiv:1812.05905)."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import pipeline as pl
from pipeline.learners.common import (
    Learner,
    Metrics,
    OffPolicySettings,
    Task,
    changed,
    is_continuous,
    setting,
)
from pipeline.learners.descent import Descent, flatten
from pipeline.learners.encoders import encoder
from pipeline.learners.mlp import MLP, lowest, trace

_PUBLISH_EVERY = 16  # gradient steps
_LOG_STD = (-5.0, 2.0)
_EPS = 1e-6  # keeps the log-probability of a saturated action finite


@dataclass(frozen=True)
class SACSettings(OffPolicySettings):
    envs_per_worker: int = changed("envs_per_worker", 1)
    horizon: int = changed("horizon", 32)
    hidden: int = changed("hidden", 256)
    samples_per_insert: float = changed("samples_per_insert", 256.0)
    tau: float = setting(0.005, "How far the targets move towards the critics in a step.", 0, 1)


class Actor(nn.Module):
    """A squashed Gaussian. The networks see actions scaled to [-1, 1]."""

    centre: Tensor
    reach: Tensor

    def __init__(self, task: Task, hidden: int) -> None:
        super().__init__()
        space = task.actions
        if not (is_continuous(space) and space.is_bounded()):
            raise ValueError(f"SAC needs bounded float Box actions, not {space}. Try PPO or DQN.")
        high, low = torch.tensor(space.high), torch.tensor(space.low)
        self.register_buffer("centre", ((high + low) / 2).float())
        self.register_buffer("reach", ((high - low) / 2).float().clamp(1e-8))
        self.encoder = encoder(task.observations)
        self.head = MLP(self.encoder.width, hidden, hidden, 2 * low.numel(), activation=nn.ReLU)
        self.warming_up, self.greedy = True, False

    def configure(self, warming_up: bool = False, greedy: bool = False) -> None:
        self.warming_up, self.greedy = warming_up and not greedy, greedy

    def forward(self, obs: Any) -> Tensor:
        action = self.draw(self.head(self.encoder(obs))).action
        if self.warming_up:
            action.uniform_(-1, 1)
        return self.centre + self.reach * action.reshape(-1, *self.centre.shape)

    def draw(self, out: Tensor) -> "Draw":
        mean, log_std = out.chunk(2, dim=1)
        return Draw(
            mean, log_std, torch.zeros_like(mean) if self.greedy else torch.randn_like(mean)
        )


class Draw:
    """Scaled actions, as a function of the actor's outputs and of fixed noise."""

    def __init__(self, mean: Tensor, log_std: Tensor, noise: Tensor) -> None:
        self._unclamped, self._log_std, self._noise = log_std, log_std.clamp(*_LOG_STD), noise
        self._offset = self._log_std.exp() * noise
        self.action = (mean + self._offset).tanh()

    def log_prob(self) -> Tensor:
        density = -0.5 * (self._noise.square() + math.log(2 * math.pi))
        return (density - self._log_std - (1 - self.action.square() + _EPS).log()).sum(1)

    def slope(self, of_action: Tensor, of_log_prob: Tensor) -> Tensor:
        """Turns a loss's slopes with respect to those two into that with respect to the outputs."""
        squash = 1 - self.action.square()
        of_mean = (of_action + 2 * of_log_prob * self.action / (squash + _EPS)) * squash
        of_log_std = (of_mean * self._offset - of_log_prob) * (self._log_std == self._unclamped)
        return torch.cat([of_mean, of_log_std], 1)


class Critics(nn.Module):
    def __init__(self, task: Task, hidden: int) -> None:
        super().__init__()
        self.encoder = encoder(task.observations)
        inputs = self.encoder.width + spaces.flatdim(task.actions)
        self.twins: Any = nn.ModuleList(
            MLP(inputs, hidden, hidden, 1, activation=nn.ReLU) for _ in range(2)
        )

    def inputs(self, obs: Any, action: Tensor) -> Tensor:
        return torch.cat([self.encoder(obs), action], 1)


class SAC(Learner):
    settings_type = SACSettings
    policy: Actor
    buffer: pl.ReplayBuffer

    def __init__(self, task: Task, settings: SACSettings, device: torch.device) -> None:
        self.settings, self.target_entropy = settings, -spaces.flatdim(task.actions)
        self.policy = Actor(task, settings.hidden).to(device)
        self.critics = Critics(task, settings.hidden).to(device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.temperature = nn.ParameterDict({"log": torch.zeros(())}).to(device)
        self.target_weights = flatten(self.targets.parameters())
        self.critic_optimizer = Descent(self.critics.parameters(), settings.lr)
        self.actor_optimizer = Descent(
            [*self.policy.parameters(), self.temperature["log"]], settings.lr
        )
        self.buffer = settings.buffer(device)

    def train(self, pipe: pl.Stream, steps: Callable[[], int]) -> Iterator[Metrics]:
        pipe.publish(self.policy, warming_up=len(self.buffer) < self.settings.min_size)
        yield from self.settings.warm_up(pipe, self.buffer)
        for update, batch in enumerate(self.settings.batches(pipe, self.buffer), 1):
            metrics = self.update(batch)
            if update % _PUBLISH_EVERY == 0:
                pipe.publish(self.policy, warming_up=False)
                yield metrics

    def update(self, batch: dict[str, Any]) -> Metrics:
        alpha = self.temperature["log"].detach().exp()
        critic_loss = self.update_critics(batch, alpha)
        actor_loss = self.update_actor(batch["obs"], alpha)
        return {"critic_loss": critic_loss, "actor_loss": actor_loss, "temperature": alpha}

    def update_critics(self, batch: dict[str, Any], alpha: Tensor) -> Tensor:
        policy, after = self.policy, batch["next_obs"]
        taken = (batch["action"].float() - policy.centre) / policy.reach
        inputs = self.critics.inputs(batch["obs"], taken.reshape(len(taken), -1))
        with torch.inference_mode():
            draw = policy.draw(policy.head(policy.encoder(after)))
            later = self.targets.inputs(after, draw.action)
            worth = torch.minimum(*(twin(later) for twin in self.targets.twins)).squeeze(1)
            future = worth - alpha * draw.log_prob()
            target = torch.addcmul(batch["reward"], batch["discount"], future)
            values, backward = trace(inputs, *self.critics.twins)
            errors = torch.stack(values) - target.unsqueeze(1)
            backward(*errors / len(target))  # of their mean square
        self.critic_optimizer.step()
        self.target_weights.lerp_(self.critic_optimizer.weights, self.settings.tau)
        return errors.square().mean()

    def update_actor(self, obs: Any, alpha: Tensor) -> Tensor:
        """Descends the mean of `alpha * log_prob - worth`, and tunes alpha."""
        features = self.policy.encoder(obs)
        with torch.inference_mode():
            (out,), backward = trace(features, self.policy.head)
            draw = self.policy.draw(out)
            worth, slope = lowest(self.critics.inputs(obs, draw.action), *self.critics.twins)
            backward(draw.slope(-slope[:, self.critics.encoder.width :], alpha) / len(out))
            entropy = -draw.log_prob().mean()
            self.temperature["log"].grad = entropy - self.target_entropy
        self.actor_optimizer.step()
        return -worth.mean() - alpha * entropy
