"""Whole training runs, beside Stable-Baselines3 at the same settings.

Both are timed from after their imports to the end of training, so ours includes starting its
processes. Each gets the better of one and two torch threads. Returns are greedy. "At most" is the
lead that we would have if nothing but our gradient steps took any time.
"""

import argparse
import io
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import torch
from timing import show

from pipeline.cli.main import main as command
from pipeline.learners import LEARNERS


class Race(NamedTuple):
    env: str
    steps: int
    flags: str
    envs: int
    options: dict


SMALL = Race(
    "CartPole-v1",
    100_000,
    "--envs-per-worker 4 --horizon 32 --batch-size 256 --epochs 20 "
    "--gamma 0.98 --lam 0.8 --lr 1e-3 --no-normalize",
    8,
    {
        "n_steps": 32,
        "batch_size": 256,
        "n_epochs": 20,
        "gamma": 0.98,
        "gae_lambda": 0.8,
        "learning_rate": lambda left: 1e-3 * left,
    },
)
WIDE = Race(
    "CartPole-v1",
    1_000_000,
    "--envs-per-worker 32 --horizon 64 --batch-size 1024 --epochs 4 --lr 1e-3 --no-normalize",
    64,
    {"n_steps": 64, "batch_size": 1024, "n_epochs": 4, "learning_rate": lambda left: 1e-3 * left},
)
RACES = {
    "ppo-small": SMALL._replace(flags=f"{SMALL.flags} --prefetch 1"),
    "ppo-small-on-policy": SMALL,
    "ppo-wide": WIDE._replace(flags=f"{WIDE.flags} --prefetch 1"),
    "ppo-wide-on-policy": WIDE,
    # Its tuned CartPole settings: 128 gradient steps of 64 rows for every 256 steps.
    "dqn": Race(
        "CartPole-v1",
        50_000,
        "--algo dqn --hidden 256 --batch-size 64 --samples-per-insert 32",
        1,
        {
            "batch_size": 64,
            "train_freq": 256,
            "gradient_steps": 128,
            "learning_starts": 1000,
            "learning_rate": 2.3e-3,
            "target_update_interval": 10,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
    ),
    "sac": Race(
        "Pendulum-v1", 5_000, "--algo sac", 1, {"learning_starts": 1000, "learning_rate": 1e-3}
    ),
}


def ours(name: str, threads: int) -> tuple[float, float, float]:
    """Its seconds, its return, and the seconds of its gradient steps."""
    race, learner, spent = RACES[name], LEARNERS[name[:3]], []
    update = learner.update

    def timed(self, batch):
        started = time.perf_counter()
        metrics = update(self, batch)
        spent.append(time.perf_counter() - started)
        return metrics

    learner.update = timed
    flags = f"{race.env} --steps {race.steps} {race.flags} --threads {threads}".split()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        command(["train", *flags, "--out", folder], standalone_mode=False)
        result = json.loads(Path(folder, "result.json").read_text())
    return result["seconds"], result["eval_return"], sum(spent)


def peer(name: str, threads: int) -> tuple[float, float]:
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(threads)
    race, started = RACES[name], time.perf_counter()
    envs = make_vec_env(race.env, race.envs, seed=0)
    model = getattr(sb3, name[:3].upper())("MlpPolicy", envs, seed=0, device="cpu", **race.options)
    model.learn(race.steps)
    return time.perf_counter() - started, evaluate_policy(model, make_vec_env(race.env), 20)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", default=list(RACES), help=" ".join(RACES))
    rows, spawn = [], multiprocessing.get_context("spawn")
    for name in parser.parse_args().races:
        with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
            runs = [pool.submit(side, name, n) for n in (1, 2) for side in (ours, peer)]
            own, its = (min(run.result() for run in runs[i::2]) for i in (0, 1))
        rows.append([name, RACES[name].steps, *own, *its, its[0] / own[0], its[0] / own[2]])
    header = ["Race", "Steps", "Our seconds", "Return", "In gradient steps"]
    header += ["Its seconds", "Return", "Lead", "At most"]
    show("Training", header, rows)


if __name__ == "__main__":
    main()
