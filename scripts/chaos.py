"""Kills and freezes a Pipeline's processes at random, and checks every row that arrives.

    python scripts/chaos.py --seconds 600

It fails on a wrong, missing, repeated or spliced row, and if memory or descriptors grow.
"""

import argparse
import logging
import random
import signal
import threading
import time
from collections import Counter
from contextlib import suppress

import gymnasium as gym
import numpy as np
import psutil
import torch
from torch import nn

import pipeline as pl

LIFE, STEP, ACTION = range(3)


class Witness(gym.Env):
    """Observes a name for its seed, its steps so far and the last action, then the steps again."""

    action_space = gym.spaces.Discrete(2**24)

    def __init__(self, size: int) -> None:
        self.observation_space = gym.spaces.Box(0, 2**62, (size,), np.int64)
        self.obs = np.zeros(size, np.int64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.obs[LIFE] = self.np_random.integers(2**62)
        return self.obs, {}

    def step(self, action):
        self.obs[STEP:] = self.obs[STEP] + 1
        self.obs[ACTION] = action
        return self.obs, 1.0, self.obs[STEP] % 37 == 0, False, {}


class Version(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("number", torch.tensor(0))

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.number.expand(len(obs))


def stamp(chunk: pl.Chunk, policy: Version) -> dict:
    return {"stamp": chunk.tensors(columns=["obs"])["obs"][..., STEP] + policy.number}


class Audit:
    def __init__(self) -> None:
        self.latest: dict[tuple[int, int], tuple[int, int]] = {}
        self.lives: set[int] = set()
        self.buffer = pl.ReplayBuffer(500, n_step=20, gamma=1)

    def check(self, chunk: pl.Chunk, workers: int) -> None:
        rows = {name: column.numpy() for name, column in chunk.tensors().items()}
        obs, after = rows["obs"], rows["next_obs"]
        steps = obs[0, :, STEP] + np.arange(len(obs))[:, None]
        assert chunk.worker == chunk.index % workers, "out of order"
        assert (obs[..., LIFE] == obs[0, :, LIFE]).all()
        assert (after[..., LIFE] == obs[..., LIFE]).all()
        assert (obs[..., STEP] == steps).all()
        assert (after[..., ACTION + 1 :] == steps[..., None] + 1).all()
        assert (rows["action"] == chunk.policy_version).all()
        assert (after[..., ACTION] == rows["action"]).all()
        assert (rows["stamp"] == steps + chunk.policy_version).all(), "enriched wrongly"
        assert (rows["terminated"] == ((steps + 1) % 37 == 0)).all() and not rows["truncated"].any()
        for env, (life, first) in enumerate(obs[0, :, :ACTION].tolist()):
            if self.latest.get((chunk.worker, env)) != (life, first):
                assert first == 0 and life not in self.lives, "a gap or a repeat"
                self.lives.add(life)
            self.latest[chunk.worker, env] = (life, first + len(obs))
        self.buffer.add(chunk)
        sample = self.buffer.sample(64)
        moved = sample["next_obs"][:, :ACTION] - sample["obs"][:, :ACTION]
        assert (moved[:, LIFE] == 0).all() and (moved[:, STEP] == sample["reward"]).all(), "spliced"


def torment(seed: int, interval: float, done: threading.Event, dealt: Counter, usage: list) -> None:
    """Signals only this process's own descendants. A third of the frozen are never woken."""
    rng, me = random.Random(seed), psutil.Process()
    while not done.wait(rng.uniform(0, 2 * interval)):
        with suppress(psutil.Error, IndexError):
            family = [me, *me.children(recursive=True)]
            memory = sum(process.memory_full_info().pss for process in family)
            usage.append((memory, sum(process.num_fds() for process in family)))
            if rng.random() < 0.02:
                family[1].kill()
                dealt["supervisor SIGKILL"] += 1
                continue
            victim, blow = rng.choice(family[2:]), rng.choice([signal.SIGKILL, signal.SIGSTOP])
            victim.send_signal(blow)
            dealt[blow.name] += 1
            if blow == signal.SIGSTOP and rng.random() < 2 / 3:
                time.sleep(rng.uniform(0, interval))
                victim.resume()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--interval", type=float, default=0.5, help="mean seconds between signals")
    parser.add_argument("--size", type=int, default=1024, help="of obs; 1024 uses shared memory")
    parser.add_argument("--endpoint")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("pipeline").setLevel(logging.ERROR)
    torch.set_num_threads(1)

    policy, audit, done, dealt, usage = Version(), Audit(), threading.Event(), Counter(), []
    options = {"workers": 3, "envs_per_worker": 4, "horizon": 16, "enrich": stamp, "enrichers": 2}
    options |= {"max_restarts": 10**6, "step_timeout": 1, "endpoint": args.endpoint}
    with pl.Pipeline(lambda: Witness(args.size), policy, **options) as pipe:
        audit.check(pipe.next(), pipe.spec.workers)
        plan = (args.seed, args.interval, done, dealt, usage)
        tormentor = threading.Thread(target=torment, args=plan)
        tormentor.start()
        deadline = time.monotonic() + args.seconds
        try:
            # On a busy machine, a short run goes on until it has had ten signals.
            while time.monotonic() < deadline or (dealt.total() < 10 and tormentor.is_alive()):
                audit.check(pipe.next(timeout=60), pipe.spec.workers)
                policy.number += 1
                pipe.publish(policy)
        finally:
            done.set()
            tormentor.join()
        stats = pipe.stats()

    print(
        f"{stats.steps:,} rows checked under {dealt.total()} signals {dict(dealt)}; "
        f"{stats.restarts} restarts."
    )
    quarter = len(usage) // 4
    for i, name in enumerate(["bytes of memory", "descriptors"]):
        early, late = (np.median(usage[k * quarter :][:quarter], axis=0)[i] for k in (1, 3))
        print(f"Median {name}: {early:,.0f} in the second quarter, {late:,.0f} in the last.")
        assert quarter < 20 or late < 1.1 * early, f"{name} grew"
    assert not psutil.Process().children(), "processes were left behind"


if __name__ == "__main__":
    main()
