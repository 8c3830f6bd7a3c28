"""After IMPALA (Espeholt et al., 2018): learning from chunks as they arrive, corrected by V-trace.

python scripts/recipes/impala.py
"""

import argparse

import torch
from torch import nn
from torch.distributions import Categorical

import pipeline as pl


def network(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.logits, self.critic = network(2), network(1)

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, dict]:
        choice = Categorical(logits=self.logits(obs), validate_args=False)
        action = choice.sample()
        return action, {"log_prob": choice.log_prob(action)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), fused=True)
    options = {"workers": 4, "horizon": 32, "total_steps": args.steps, "seed": args.seed}
    with pl.Pipeline("CartPole-v1", policy, order="arrival", **options) as pipe:
        for chunk in pipe:
            rows = chunk.tensors()
            choice = Categorical(logits=policy.logits(rows["obs"]))
            log_prob = choice.log_prob(rows["action"])
            value, next_value = (policy.critic(rows[side])[..., 0] for side in ("obs", "next_obs"))
            flags, log_ratio = (rows["terminated"], rows["truncated"]), log_prob - rows["log_prob"]
            advantage, target = pl.vtrace(rows["reward"] / 20, value, next_value, *flags, log_ratio)
            loss = -log_prob * advantage + 0.5 * (value - target) ** 2 - 0.001 * choice.entropy()
            optimizer.param_groups[0]["lr"] = 1e-3 * max(0, 1 - pipe.stats().steps / args.steps)
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(policy.parameters(), 0.5)
            optimizer.step()
            pipe.publish(policy)
        print(f"return {pipe.stats().mean_return:.1f}, policy lag {pipe.stats().policy_lag:.1f}")


if __name__ == "__main__":
    main()
