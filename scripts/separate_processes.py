"""Starts a collector, workers and an enricher as separate processes, and learns from them.

    python scripts/separate_processes.py [ENDPOINT]

Each could as well be started by hand, in any order and on any machine. The stream has the same
bits as `Pipeline`'s, which this script checks.
"""

import hashlib
import subprocess
import sys
import tempfile

import torch
from torch import nn

import pipeline as pl


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.logits, self.value = nn.Linear(4, 2), nn.Linear(4, 1)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return torch.distributions.Categorical(logits=self.logits(obs)).sample()


# Each process builds its own copy. The weights that count are the learner's.
spec = pl.Spec("CartPole-v1", Policy(), enrich=pl.GAE(), enrichers=1, total_steps=20_000)


def learn(pipe: pl.Stream) -> str:
    """A policy gradient. Returns a hash of all the experience."""
    policy, digest = Policy(), hashlib.sha256()
    policy.load_state_dict(spec.policy.state_dict())
    optimizer = torch.optim.Adam(policy.parameters(), 0.1)
    for rollout in pipe.rollouts():
        batch = rollout.transitions()
        for column in batch.values():
            digest.update(column.numpy().tobytes())
        surprise = nn.functional.cross_entropy(
            policy.logits(batch["obs"]), batch["action"], reduction="none"
        )
        error = policy.value(batch["obs"])[:, 0] - batch["value_target"]
        optimizer.zero_grad()
        (surprise * batch["advantage"] + error**2).mean().backward()
        optimizer.step()
        pipe.publish(policy)
    print(f"return {pipe.stats().mean_return:.0f}, hash {digest.hexdigest()[:16]}")
    return digest.hexdigest()


def main(endpoint: str) -> None:
    roles = ["worker"] * spec.workers + ["enricher"] * spec.enrichers + ["collector"]
    program, where = [sys.executable, "-m", "pipeline"], ["--endpoint", endpoint]
    processes = [subprocess.Popen([*program, role, f"{__file__}:spec", *where]) for role in roles]
    try:
        with pl.connect(spec, endpoint) as pipe:
            separate = learn(pipe)
        statuses = [process.wait(30) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    with pl.Pipeline(spec) as pipe:
        together = learn(pipe)
    if any(statuses) or separate != together:
        sys.exit(f"The streams differ, or a process failed: {statuses}")
    print("The same bits, and every process exited with status 0.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else f"ipc://{folder}/collector")
