"""Ape-X (Horgan et al., 2018): an epsilon per worker, workers' priorities, n-step double DQN.

python scripts/recipes/ape_x.py
python scripts/recipes/ape_x.py --pong --steps 1000000 --device cuda
"""

import argparse
import copy

import gymnasium as gym
import torch
from torch import nn

import pipeline as pl


def pong() -> gym.Env:
    """No reward clipping and no ends on a lost life, so returns are true game scores."""
    game = gym.make("ale_py:ALE/Pong-v5", frameskip=1, repeat_action_probability=0)
    return gym.wrappers.AtariPreprocessing(game)


class Q(nn.Module):
    def __init__(self, images: bool) -> None:
        super().__init__()
        self.scale, self.greedy = 255 if images else 1, False
        if images:
            layers = [nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()]
            layers += [nn.Flatten(), nn.Linear(2592, 256), nn.ReLU(), nn.Linear(256, 6)]
        else:
            layers = [nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
            layers += [nn.Linear(128, 2)]
        self.net = nn.Sequential(*layers)

    def configure(self, greedy: bool) -> None:
        self.greedy = greedy

    def q_values(self, obs: torch.Tensor) -> torch.Tensor:
        return self.net(obs / self.scale)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        here, q = pl.context(), self.q_values(obs)
        epsilon = 0 if self.greedy else 0.4 ** (1 + 4 * here.worker / max(1, here.workers - 1))
        return torch.where(torch.rand(len(q), 1) < epsilon, torch.rand_like(q), q).argmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pong", action="store_true")
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    q = Q(args.pong).to(args.device)
    target, returns = copy.deepcopy(q), {"gamma": 0.99, "n_step": 5}
    optimizer = torch.optim.Adam(q.parameters(), lr := 2.5e-4 if args.pong else 1e-3, fused=True)
    priority = pl.Prioritized()
    buffer = pl.ReplayBuffer(200_000, args.device, priority=priority, seed=args.seed, **returns)
    env, stack = (pong, 4) if args.pong else ("CartPole-v1", None)
    options = {"workers": 4, "envs_per_worker": 2, "horizon": 32, "frame_stack": stack}
    options |= {"enrich": pl.TDPriority(**returns), "total_steps": args.steps, "seed": args.seed}

    with pl.Pipeline(env, q, **options) as pipe:
        batches = pipe.batches(buffer, 64, samples_per_insert=4 if args.pong else 8, min_size=1000)
        for update, batch in enumerate(batches, 1):
            with torch.no_grad():
                best = q.q_values(batch["next_obs"]).argmax(1, keepdim=True)
                future = target.q_values(batch["next_obs"]).gather(1, best)[:, 0]
            taken = q.q_values(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
            goal = batch["reward"] + batch["discount"] * future
            losses = nn.functional.huber_loss(taken, goal, reduction="none")
            optimizer.zero_grad()
            (batch["weight"] * losses).mean().backward()
            optimizer.step()
            buffer.update_priorities(batch["id"], (goal - taken).abs())
            if update % 8 == 0:
                pipe.publish(q)
            if update % 250 == 0:
                target.load_state_dict(q.state_dict())
                optimizer.param_groups[0]["lr"] = lr * max(0, 1 - pipe.stats().steps / args.steps)
            if update % 5000 == 0:
                stats = pipe.stats()
                print(f"{stats.steps:,} steps: return {stats.mean_return:.1f}", flush=True)
        episodes = 2 if args.pong and args.steps < 10_000 else 10
        print(f"greedy return {pipe.evaluate(q, episodes, greedy=True).mean_return:.1f}")


if __name__ == "__main__":
    main()
