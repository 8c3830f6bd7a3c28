"""One PPO with two ways of collecting, to show what moving to `Pipeline` changes.

python scripts/examples/ppo_from_vector_env.py vector
python scripts/examples/ppo_from_vector_env.py pipeline
"""

import argparse
import time
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import pipeline as pl

ENV, ENVS, HORIZON, GAMMA, LAM = "CartPole-v1", 16, 64, 0.98, 0.8


def network(outputs: int) -> nn.Module:
    hidden = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = network(2), network(1)

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, dict]:
        choice = Categorical(logits=self.actor(obs))
        action = choice.sample()
        return action, {"log_prob": choice.log_prob(action)}

    def value(self, obs: torch.Tensor) -> torch.Tensor:
        return self.critic(obs).squeeze(-1)


def before(agent: Agent, steps: int) -> Iterator[tuple[dict, float]]:
    """Rollouts, and the recent return, from a Gymnasium vector env."""
    envs = gym.make_vec(ENV, ENVS, "sync", vector_kwargs={"autoreset_mode": "SameStep"})
    obs, returns, running = torch.tensor(envs.reset(seed=0)[0]), [], np.zeros(ENVS)
    for _ in range(0, steps, ENVS * HORIZON):
        rows = []
        with torch.no_grad():
            for _ in range(HORIZON):
                action, extras = agent(obs)
                after, reward, terminated, truncated, info = envs.step(action.numpy())
                done, last = terminated | truncated, after.copy()
                running += reward
                for e in done.nonzero()[0]:
                    last[e] = info["final_obs"][e]
                    returns.append(running[e])
                    running[e] = 0
                future = agent.value(torch.tensor(last)) * torch.tensor(~terminated)
                delta = torch.tensor(reward).float() + GAMMA * future - agent.value(obs)
                row = {"obs": obs, "action": action, "advantage": delta, "done": torch.tensor(done)}
                rows.append(row | extras)
                obs = torch.tensor(after)
            for row, later in zip(rows[-2::-1], rows[:0:-1], strict=True):
                row["advantage"] += GAMMA * LAM * later["advantage"] * ~row["done"]
            batch = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
            batch["value_target"] = batch["advantage"] + agent.value(batch["obs"])
        yield batch, np.mean(returns[-100:])


def after(agent: Agent, steps: int) -> Iterator[tuple[dict, float]]:
    """The same from a Pipeline. With prefetch=0 it is exactly on-policy, as before."""
    sizes = {"workers": 2, "envs_per_worker": ENVS // 2, "horizon": HORIZON, "total_steps": steps}
    with pl.Pipeline(ENV, agent, enrich=pl.GAE(GAMMA, LAM), prefetch=0, **sizes) as pipe:
        for rollout in pipe.rollouts():
            yield rollout.transitions(), pipe.stats().mean_return
            pipe.publish(agent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=["vector", "pipeline"])
    parser.add_argument("--steps", type=int, default=80_000)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)

    agent, started = Agent(), time.perf_counter()
    optimizer = torch.optim.Adam(agent.parameters(), 1e-3)
    for batch, score in (before if args.source == "vector" else after)(agent, args.steps):  # noqa: B007
        for rows in torch.cat([torch.randperm(ENVS * HORIZON) for _ in range(8)]).split(256):
            obs, advantage = batch["obs"][rows], batch["advantage"][rows]
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            log_prob = Categorical(logits=agent.actor(obs)).log_prob(batch["action"][rows])
            ratio = (log_prob - batch["log_prob"][rows]).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            optimizer.zero_grad()
            (0.5 * (agent.value(obs) - batch["value_target"][rows]) ** 2 - gain).mean().backward()
            optimizer.step()
    print(f"return {score:.1f} after {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
