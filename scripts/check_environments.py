"""Streams real environments into a buffer, and replays the stored actions in plain ones.

    python scripts/check_environments.py [ENV_ID ...]

By default it takes every environment of Gymnasium's classic control, toy text and MuJoCo suites,
and one each from ALE, MiniGrid and MPE. Every stored row must equal the replay's, bit for bit.
"""

import argparse
import sys
import tempfile
import warnings
from contextlib import chdir
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import pipeline as pl

SUITES = tuple(f"gymnasium.envs.{name}." for name in ("classic_control", "toy_text", "mujoco"))
COLUMNS = ("obs", "reward", "next_obs", "terminated", "truncated")
OTHERS = ["ALE/Breakout-v5", "MiniGrid-DoorKey-5x5-v0", "simple_spread_v4"]


def make(name: str, note_seed: Path | None = None):
    warnings.simplefilter("ignore")
    if name == "simple_spread_v4":
        from mpe2 import simple_spread_v4

        env = simple_spread_v4.parallel_env()
    elif name.startswith("MiniGrid"):  # its mission is text, which has no fixed size
        env = gym.wrappers.FilterObservation(gym.make(f"minigrid:{name}"), ["image", "direction"])
    else:
        env = gym.make(f"ale_py:{name}" if name.startswith("ALE/") else name, max_episode_steps=90)
    if note_seed is None:
        return env

    def reset(seed=None, options=None, reset=env.reset):
        if seed is not None:
            note_seed.write_text(str(seed))
        return reset(seed=seed, options=options)

    if isinstance(env, gym.Env):
        env = gym.Wrapper(env)
    env.reset = reset
    return env


def replay(env, seed: int, actions):
    """Yields (obs, reward, next_obs, terminated, truncated) for each stored action."""
    obs, _ = env.reset(seed=seed)
    while True:
        if hasattr(env, "possible_agents"):
            agents = env.agents[:]
            after, *outcome, _ = env.step({agent: next(actions) for agent in agents})
            for a in agents:
                yield obs[a], outcome[0][a], after[a], outcome[1][a], outcome[2][a]
            obs = after if env.agents else env.reset()[0]
        else:
            after, reward, terminated, truncated, _ = env.step(next(actions))
            yield obs, reward, after, terminated, truncated
            obs = env.reset()[0] if terminated or truncated else after


def row(tree, i: int):
    if isinstance(tree, dict):
        return {key: row(leaf, i) for key, leaf in tree.items()}
    return tuple(row(leaf, i) for leaf in tree) if isinstance(tree, tuple) else tree[i].numpy()[()]


def check(name: str, steps: int) -> int:
    buffer, seed_file = pl.ReplayBuffer(4 * steps + 200), Path("seed").resolve()
    env = partial(make, name, seed_file)
    with pl.Pipeline(env, workers=1, envs_per_worker=1, horizon=50) as pipe:
        pipe.collect(steps=steps, into=buffer)
    stored = buffer.all()
    actions = (row(stored["action"], i) for i in range(len(buffer)))
    replayed = replay(make(name), int(seed_file.read_text()), actions)
    for i, (obs, reward, *rest) in zip(range(len(buffer)), replayed, strict=False):
        found = tuple(row(stored[column], i) for column in COLUMNS)
        np.testing.assert_equal(found, (obs, np.float32(reward), *rest), f"{name}, row {i}")
    return len(buffer)


def main() -> None:
    suites = [name for name, x in gym.registry.items() if str(x.entry_point).startswith(SUITES)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=suites + OTHERS)
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # MuJoCo leaves a log
        for name in args.names:
            try:
                make(name).close()
            except Exception as error:
                print(f"{name}: Gymnasium cannot build it: {error!r:.100}", file=sys.stderr)
            else:
                print(f"{name}: {check(name, args.steps)} rows equal", flush=True)


if __name__ == "__main__":
    main()
