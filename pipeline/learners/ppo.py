"""Proximal policy optimization (Schulman et al., 2017, arXiv:1707.06347)."""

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
    Settings,
    Task,
    changed,
    is_continuous,
    setting,
)
from pipeline.learners.descent import Descent
from pipeline.learners.encoders import encoder
from pipeline.learners.mlp import MLP, trace


@dataclass(frozen=True)
class PPOSettings(Settings):
    horizon: int = changed("horizon", 128)
    prefetch: int = changed("prefetch", 0)
    lr: float = changed("lr", 6e-4)
    batch_size: int = changed("batch_size", 128)
    epochs: int = setting(10, "Passes over each rollout.", 1)
    lam: float = setting(0.95, "GAE's lambda.", 0, 1)
    clip: float = setting(0.2, "How far the probability ratio may move from 1.")
    value_weight: float = setting(0.5, "The weight of the critic's loss.")
    entropy_weight: float = setting(0.0, "The weight of the entropy bonus.")
    max_grad_norm: float = setting(0.5, "Gradients are scaled down to this norm.", 1e-9)
    normalize: bool = setting(True, "Keep running statistics of observations and rewards.")


class ActorCritic(nn.Module):
    def __init__(self, task: Task, settings: PPOSettings) -> None:
        super().__init__()
        if not (isinstance(task.actions, spaces.Discrete) or is_continuous(task.actions)):
            raise ValueError(f"PPO needs Discrete or float Box actions, not {task.actions}.")
        self.shape, self.greedy = task.actions.shape or (), False
        self.first = int(task.actions.start) if isinstance(task.actions, spaces.Discrete) else None
        outputs = spaces.flatdim(task.actions)
        self.encoder = encoder(task.observations, settings.normalize)
        sizes = self.encoder.width, settings.hidden, settings.hidden
        self.actor = _orthogonal(MLP(*sizes, outputs, activation=nn.Tanh), last_gain=0.01)
        self.critic = _orthogonal(MLP(*sizes, 1, activation=nn.Tanh), last_gain=1.0)
        if self.first is None:
            self.log_std = nn.Parameter(torch.zeros(outputs))
        if settings.normalize:
            self.scale_reward = pl.RewardScaler(settings.gamma)

    def configure(self, greedy: bool) -> None:
        self.greedy = greedy

    def forward(self, obs: Any) -> Tensor:
        out: Tensor = self.actor(self.encoder(obs))
        if self.first is None:
            action = out if self.greedy else out + self.log_std.exp() * torch.randn_like(out)
            return action.reshape(-1, *self.shape)
        noisy = out if self.greedy else out - torch.empty_like(out).exponential_().log()  # Gumbel
        return noisy.argmax(1) + self.first

    def value(self, obs: Any) -> Any:
        return self.critic(self.encoder(obs))[:, 0]

    def score(self, out: Tensor, action: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
        """The log-probabilities of actions under the actor's `out`, up to a constant.

        Its backward pass takes a `pull` for each row and an entropy `bonus`, and gives the slope of
        `-pull @ log_prob - bonus * entropy` with respect to `out`. It also sets `log_std.grad`.
        """
        if self.first is None:
            std = self.log_std.exp()
            z = (action.reshape(out.shape).float() - out) / std

            def gaussian(pull: Tensor, bonus: float) -> Tensor:
                self.log_std.grad = pull @ (1 - z.square()) - bonus
                return z / -std * pull.unsqueeze(1)

            return -0.5 * z.square().sum(1) - self.log_std.sum(), gaussian

        logits, taken = out.log_softmax(1), (action.long() - self.first).unsqueeze(1)

        def categorical(pull: Tensor, bonus: float) -> Tensor:
            chances, pull = logits.exp(), pull.unsqueeze(1)
            slope = (chances * pull).scatter_add_(1, taken, -pull)
            if bonus:
                surprise = logits - (chances * logits).sum(1, keepdim=True)
                slope.addcmul_(chances, surprise, value=bonus / len(out))
            return slope

        return logits.gather(1, taken).squeeze(1), categorical


def _orthogonal(network: MLP, last_gain: float) -> MLP:
    for layer in network:
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, last_gain if layer is network[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
    return network


def log_probabilities(chunk: pl.Chunk, policy: ActorCritic) -> dict[str, Tensor]:
    """An enricher: one call for the whole chunk is cheaper than a little in every step."""
    rows = chunk.transitions(policy.actor.tensors()[0].device, ["obs", "action"])
    steps = chunk.tensors(columns=["valid"])["valid"]
    log_prob, _ = policy.score(policy.actor(policy.encoder(rows["obs"])), rows["action"])
    return {"log_prob": torch.zeros(steps.shape).masked_scatter(steps, log_prob.cpu())}


class PPO(Learner):
    settings_type = PPOSettings
    policy: ActorCritic

    def __init__(self, task: Task, settings: PPOSettings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.policy = ActorCritic(task, settings).to(device)
        self.enrich = [pl.GAE(settings.gamma, settings.lam), log_probabilities]
        self.optimizer = Descent(
            self.policy.parameters(), settings.lr, settings.max_grad_norm, 1e-5
        )

    def train(self, pipe: pl.Stream, steps: Callable[[], int]) -> Iterator[Metrics]:
        settings, policy = self.settings, self.policy
        columns = ["obs", "action", "log_prob", "advantage", "value_target"]
        for rollout in pipe.rollouts():
            remaining = 1 - (steps() - rollout.steps) / settings.steps
            self.optimizer.lr = settings.lr * remaining
            for _ in range(settings.epochs):
                for batch in rollout.minibatches(settings.batch_size, self.device, columns):
                    metrics = self.update(batch)
            if settings.normalize:
                policy.encoder.observe(rollout.transitions(columns=["obs"])["obs"])
                policy.scale_reward.update(rollout)
            pipe.publish(policy)
            yield metrics

    def update(self, batch: dict[str, Any]) -> Metrics:
        settings, policy = self.settings, self.policy
        features = policy.encoder(batch["obs"])
        with torch.inference_mode():
            (out, value), backward = trace(features, policy.actor, policy.critic)
            log_prob, slope_of = policy.score(out, batch["action"])
            advantage = nn.functional.layer_norm(batch["advantage"], log_prob.shape, eps=1e-16)
            # The clipped objective's gradient is advantage * ratio * grad(log_prob), or 0 for a row
            # whose ratio has already moved past the clip in its advantage's direction.
            ratio = (log_prob - batch["log_prob"]).exp_()
            free = (ratio - 1) * advantage.sign() <= settings.clip
            pull = advantage * ratio * free / len(ratio)
            error = value - batch["value_target"].unsqueeze(1)
            of_value = error * (2 * settings.value_weight / len(error))
            backward(slope_of(pull, settings.entropy_weight), of_value)
        self.optimizer.step()
        return {"value_loss": error.square(), "unclipped": free}
