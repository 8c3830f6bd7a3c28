"""Recurrent agents that talk, trained on prioritized look-back windows from the stored state.

Three agents stand in a corridor. At the first step one of them, the scout, sees which end hides the
prize. Then the sign is gone, and after six steps the team is paid the share of agents that stand at
the right end. Agents hear each other only while they are at most one cell apart, and the scout
starts out of earshot of one of them.

    python scripts/recipes/communicating_agents.py [--no-memory] [--no-talk]
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import pipeline as pl

AGENTS, CELLS, STEPS, HIDDEN = 3, 5, 6, 64


class Corridor(gym.Env):
    """Observations are [agents, cells + 2] booleans: where each agent is, and the scout's sign."""

    observation_space = gym.spaces.Box(0, 1, (AGENTS, CELLS + 2), np.bool_)
    action_space = gym.spaces.MultiDiscrete([3] * AGENTS)  # left, stay, right

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.side, self.cells = 0, self.np_random.integers(2), np.array([1, 2, 3])
        obs = self.observe()
        obs[self.np_random.choice([0, 2]), CELLS + self.side] = True
        return obs, {}

    def step(self, action):
        self.t, self.cells = self.t + 1, np.clip(self.cells + action - 1, 0, CELLS - 1)
        over = self.t == STEPS
        reward = over * np.mean(self.cells == self.side * (CELLS - 1))
        return self.observe(), reward, over, False, {}

    def observe(self):
        return np.eye(CELLS + 2, dtype=bool)[self.cells]


class Team(nn.Module):
    """One network for all agents. The team's Q is the sum of theirs."""

    def __init__(self, memory: bool, talk: bool) -> None:
        super().__init__()
        self.memory, self.talk, self.epsilon = memory, talk, 1.0
        self.see = nn.Linear(CELLS + 2, HIDDEN)
        self.think = nn.GRUCell(2 * HIDDEN, HIDDEN)
        self.q = nn.Linear(HIDDEN, 3)

    def configure(self, epsilon: float) -> None:
        self.epsilon = epsilon

    def initial_state(self, n: int) -> torch.Tensor:
        return torch.zeros(n, AGENTS, HIDDEN, dtype=torch.float16)

    def in_earshot(self, obs: torch.Tensor) -> torch.Tensor:
        cells = obs[..., :CELLS].byte().argmax(-1)
        return ((cells[:, None] - cells[..., None]).abs() <= 1) & self.talk

    def step(self, obs, hears, state) -> tuple[torch.Tensor, torch.Tensor]:
        state, seen = state * self.memory, self.see(obs.float()).relu()
        heard = hears.float() @ (seen + state) / AGENTS
        inputs = torch.cat([seen, heard], -1)
        state = self.think(inputs.flatten(0, 1), state.flatten(0, 1)).view_as(state)
        return self.q(state), state

    def forward(self, obs, state):
        hears = self.in_earshot(obs)
        q, state = self.step(obs, hears, state.float())
        q = torch.where(torch.rand_like(q[..., :1]) < self.epsilon, torch.rand_like(q), q)
        return q.argmax(-1), {"hears": hears}, state.half()

    def look_back(self, batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
        """Q at the drawn row, and at its `next_obs`, replaying the window from its first state."""
        state, rows = batch["state"].float(), torch.arange(len(batch["id"]))
        outputs = []
        for t in range(batch["obs"].shape[1]):
            q, state = self.step(batch["obs"][:, t], batch["hears"][:, t], state)
            outputs.append((q, state))
        drawn = rows, batch["anchor"]
        q, state = (torch.stack(each, 1)[drawn] for each in zip(*outputs, strict=True))
        after = batch["next_obs"][drawn]
        return q, self.step(after, self.in_earshot(after), state)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--talk", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    team = Team(args.memory, args.talk)
    target, optimizer = copy.deepcopy(team), torch.optim.Adam(team.parameters(), 2e-3, fused=True)
    priority = pl.Prioritized()
    buffer = pl.ReplayBuffer(10_000, gamma=0.95, window=(3, 0), priority=priority, seed=args.seed)
    with pl.Pipeline(Corridor, team, horizon=16, total_steps=args.steps, seed=args.seed) as pipe:
        batches = pipe.batches(buffer, 64, samples_per_insert=4, min_size=500)
        for update, batch in enumerate(batches):
            anchors = torch.arange(64), batch["anchor"]
            drawn = {name: batch[name][anchors] for name in ("action", "reward", "discount")}
            q, next_q = team.look_back(batch)
            with torch.no_grad():
                best = next_q.argmax(-1, keepdim=True)
                future = target.look_back(batch)[1].gather(-1, best).sum((1, 2))
            taken = q.gather(-1, drawn["action"][..., None]).sum((1, 2))
            error = drawn["reward"] + drawn["discount"] * future - taken
            optimizer.zero_grad()
            (batch["weight"] * error**2).mean().backward()
            optimizer.step()
            buffer.update_priorities(batch["id"], error.abs())
            if update % 25 == 0:
                target.load_state_dict(team.state_dict())
                pipe.publish(team, epsilon=max(0.05, 1 - 2 * pipe.stats().steps / args.steps))
        print(f"greedy return {pipe.evaluate(team, 1000, epsilon=0).mean_return:.2f} of 1")


if __name__ == "__main__":
    main()
