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
from pipeline.learners.common import Learner, Metrics, OffPolicySettings, Task, changed, setting
from pipeline.learners.descent import Descent, flatten
from pipeline.learners.encoders import encoder
from pipeline.learners.mlp import MLP

_PUBLISH_EVERY = 16  # gradient steps
_LOG_STD = (-5.0, 2.0)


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
        if not (isinstance(space, spaces.Box) and space.is_bounded()):
            raise ValueError(f"SAC needs bounded Box actions, not {space}. Try PPO or DQN.")
        high, low = torch.tensor(space.high), torch.tensor(space.low)
        self.register_buffer("centre", ((high + low) / 2).float())
        self.register_buffer("reach", ((high - low) / 2).float().clamp(1e-8))
        self.encoder = encoder(task.observations)
        self.head = MLP(self.encoder.width, hidden, hidden, 2 * low.numel(), activation=nn.ReLU)
        self.warming_up, self.greedy = True, False

    def configure(self, warming_up: bool = False, greedy: bool = False) -> None:
        self.warming_up, self.greedy = warming_up and not greedy, greedy

    def forward(self, obs: Any) -> Tensor:
        action, _ = self.sample(obs)
        if self.warming_up:
            action.uniform_(-1, 1)
        return self.centre + self.reach * action.reshape(-1, *self.centre.shape)

    def sample(self, obs: Any) -> tuple[Tensor, Tensor]:
        """Scaled actions and their log-probabilities."""
        mean, log_std = self.head(self.encoder(obs)).chunk(2, dim=1)
        log_std = log_std.clamp(*_LOG_STD)
        noise = torch.zeros_like(mean) if self.greedy else torch.randn_like(mean)
        action = torch.addcmul(mean, log_std.exp(), noise).tanh()
        density = -0.5 * (noise.square() + math.log(2 * math.pi))
        return action, (density - log_std - (1 + 1e-6 - action.square()).log()).sum(1)


class Critics(nn.Module):
    def __init__(self, task: Task, hidden: int) -> None:
        super().__init__()
        self.encoder = encoder(task.observations)
        inputs = self.encoder.width + spaces.flatdim(task.actions)
        self.twins = nn.ModuleList(
            MLP(inputs, hidden, hidden, 1, activation=nn.ReLU) for _ in range(2)
        )

    def forward(self, obs: Any, action: Tensor, frozen: bool = False) -> Tensor:
        """[batch, 2]."""
        inputs = torch.cat([self.encoder(obs), action], 1)
        return torch.cat([critic(inputs, frozen) for critic in self.twins], 1)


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
        for update, batch in enumerate(self.settings.batches(pipe, self.buffer), 1):
            metrics = self.update(batch)
            if update % _PUBLISH_EVERY == 0:
                pipe.publish(self.policy, warming_up=False)
                yield metrics

    def update(self, batch: dict[str, Any]) -> Metrics:
        policy, log_alpha = self.policy, self.temperature["log"]
        with torch.no_grad():
            alpha = log_alpha.exp()
            action, log_prob = policy.sample(batch["next_obs"])
            future = self.targets(batch["next_obs"], action).amin(1) - alpha * log_prob
            target = torch.addcmul(batch["reward"], batch["discount"], future)
            taken = ((batch["action"].float() - policy.centre) / policy.reach).reshape(action.shape)
        critic_loss = (self.critics(batch["obs"], taken) - target[:, None]).square().mean()
        critic_loss.backward()
        self.critic_optimizer.step()
        self.target_weights.lerp_(self.critic_optimizer.weights, self.settings.tau)

        action, log_prob = policy.sample(batch["obs"])
        entropy = -log_prob.mean()
        worth = self.critics(batch["obs"], action, frozen=True).amin(1).mean()
        actor_loss = -worth - alpha * entropy
        temperature_loss = log_alpha * (entropy.detach() - self.target_entropy)
        # Without `inputs`, this loss would leave a gradient in the critics' image encoder.
        (actor_loss + temperature_loss).backward(inputs=self.actor_optimizer.inputs)
        self.actor_optimizer.step()
        return {"critic_loss": critic_loss, "actor_loss": actor_loss, "temperature": alpha}
