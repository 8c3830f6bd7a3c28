"""Double DQN with n-step returns and prioritized replay (Hessel et al., 2018, arXiv:1710.02298)."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import pipeline as pl
from pipeline.learners.common import Learner, Metrics, OffPolicySettings, Task, changed, setting
from pipeline.learners.descent import Descent
from pipeline.learners.encoders import encoder
from pipeline.learners.mlp import MLP, trace

_PUBLISH_EVERY = 16  # gradient steps


@dataclass(frozen=True)
class DQNSettings(OffPolicySettings):
    envs_per_worker: int = changed("envs_per_worker", 4)
    horizon: int = changed("horizon", 32)
    batch_size: int = changed("batch_size", 128)
    hidden: int = changed("hidden", 128)
    samples_per_insert: float = changed("samples_per_insert", 32.0)
    n_step: int = changed("n_step", 8)
    gamma: float = changed("gamma", 0.995)
    lr: float = changed("lr", 5e-4)
    target_every: int = setting(128, "Gradient steps between copies to the target network.", 1)
    epsilon: float = setting(0.05, "The chance of a random action, once exploration is over.", 0, 1)
    exploration: float = setting(0.2, "The share of the run in which epsilon falls.", 1e-9, 1)
    alpha: float = setting(0.6, "How strongly priorities shape the draws.", 0, 1)
    beta: float = setting(0.4, "The first exponent of the importance weights. It rises to 1.", 0, 1)


class QNetwork(nn.Module):
    def __init__(self, task: Task, hidden: int) -> None:
        super().__init__()
        if not isinstance(task.actions, spaces.Discrete):
            raise ValueError(f"DQN needs Discrete actions, not {task.actions}. Try PPO or SAC.")
        self.first, self.epsilon = int(task.actions.start), 1.0
        self.encoder = encoder(task.observations)
        self.head = MLP(self.encoder.width, hidden, hidden, int(task.actions.n), activation=nn.ReLU)

    def configure(self, epsilon: float = 0.0, greedy: bool = False) -> None:
        self.epsilon = 0.0 if greedy else epsilon

    def q_values(self, obs: Any) -> Any:
        return self.head(self.encoder(obs))

    def forward(self, obs: Any) -> Tensor:
        q = self.q_values(obs)
        exploring = torch.rand_like(q[:, :1]) < self.epsilon
        return torch.where(exploring, torch.rand_like(q), q).argmax(1) + self.first


class DQN(Learner):
    settings_type = DQNSettings
    policy: QNetwork
    buffer: pl.ReplayBuffer

    def __init__(self, task: Task, settings: DQNSettings, device: torch.device) -> None:
        self.settings = settings
        self.policy = QNetwork(task, settings.hidden).to(device)
        self.target = copy.deepcopy(self.policy).requires_grad_(False)
        self.optimizer = Descent(self.policy.parameters(), settings.lr)
        self.buffer = settings.buffer(device, pl.Prioritized(settings.alpha, settings.beta))

    def train(self, pipe: pl.Stream, steps: Callable[[], int]) -> Iterator[Metrics]:
        self.schedule(pipe, steps())
        yield from self.settings.warm_up(pipe, self.buffer)
        for update, batch in enumerate(self.settings.batches(pipe, self.buffer), 1):
            metrics = self.update(batch)
            if update % self.settings.target_every == 0:
                self.target.load_state_dict(self.policy.state_dict())
            if update % _PUBLISH_EVERY == 0:
                self.schedule(pipe, steps())
                yield metrics

    def schedule(self, pipe: pl.Stream, steps: int) -> None:
        settings, done = self.settings, min(1.0, steps / self.settings.steps)
        self.optimizer.lr = settings.lr * (1 - done)
        self.buffer.beta = settings.beta + (1 - settings.beta) * done
        pipe.publish(self.policy, epsilon=max(settings.epsilon, 1 - done / settings.exploration))

    def update(self, batch: dict[str, Any]) -> Metrics:
        features = self.policy.encoder(batch["obs"])
        with torch.inference_mode():
            (q,), backward = trace(features, self.policy.head)
            taken = (batch["action"].long() - self.policy.first).unsqueeze(1)
            best = self.policy.q_values(batch["next_obs"]).argmax(1, keepdim=True)
            future = self.target.q_values(batch["next_obs"]).gather(1, best).squeeze(1)
            target = torch.addcmul(batch["reward"], batch["discount"], future)
            error = q.gather(1, taken).squeeze(1) - target
            slope = error.clamp(-1, 1) * batch["weight"] / len(q)  # of the weighted Huber loss
            backward(torch.zeros_like(q).scatter_(1, taken, slope.unsqueeze(1)))
        self.optimizer.step()
        self.buffer.update_priorities(batch["id"], error := error.abs())
        return {"td_error": error}
