"""What each feature costs: steps per second into a replay buffer, with it and without.

The base run is CartPole on 2 workers x 32 environments x 64 steps, with a 64-64 policy.
"""

import argparse
import asyncio
import multiprocessing
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice

import gymnasium as gym
import torch
from contestants import CAPACITY, Advance
from timing import show, take_turns, turn_of_processes
from torch import nn
from workloads import Network, Workload

import pipeline as pl

CARTPOLE = Workload("CartPole-v1", 64)


class Normalized(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(pl.ObsNormalizer(4), CARTPOLE.make_policy())


class Stacked(Network):
    def __init__(self) -> None:
        super().__init__(gym.spaces.Box(0, 1, (16,)), gym.spaces.Discrete(2))


def vector(mode: str) -> gym.vector.VectorEnv:
    return gym.vector.SyncVectorEnv([CARTPOLE.make_env] * 32, autoreset_mode=mode)


def agents():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


@contextmanager
def over_tcp(insecure: bool = False, learner_too: bool = False, **options: object) -> Iterator:
    """Separate processes, with the workers connected as if from other machines."""
    spec, spawn = pl.Spec(**options), multiprocessing.get_context("spawn").Process
    with socket.create_server(("127.0.0.1", 0)) as probe:
        far = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        near = f"ipc://{folder}/collector"
        workers = [pl.Worker(spec, far, insecure=insecure)] * spec.workers
        for component in (pl.Collector(spec, far, near, insecure=insecure), *workers):
            (process := spawn(target=component.run)).start()
            stack.callback(process.join)
            stack.callback(process.kill)
        with pl.connect(spec, far if learner_too else near, insecure=insecure) as pipe:
            yield pipe


def of(work: Workload, **options: object) -> dict:
    return {"env": work.make_env, "policy": work.make_policy(), **options}


def features() -> dict[str, tuple[dict, dict]]:
    """Each as the options with it, and without."""
    images, tcp = of(Workload("Screens", 32), envs_per_worker=16), {"start": over_tcp}
    wrapped = {
        "env": lambda: gym.wrappers.FrameStackObservation(CARTPOLE.make_env(), 4),
        "policy": Stacked(),
    }
    return {
        "`GAE` in the workers": ({"enrich": pl.GAE()}, {}),
        "`GAE` in 1 enricher": ({"enrich": pl.GAE(), "enrichers": 1}, {}),
        "`GAE` in 2 enrichers": ({"enrich": pl.GAE(), "enrichers": 2}, {}),
        "`TDPriority`, 3 steps": ({"enrich": pl.TDPriority(n_step=3)}, {}),
        "Dict observations": (of(Workload("Halves", 64)), {}),
        "A GRU and its stored state": (of(Workload("CartPole-v1", 64, recurrent=True)), {}),
        "`frame_stack=4`": ({"frame_stack": 4, "policy": Stacked()}, {}),
        "`frame_stack=4`, against the wrapper": ({"frame_stack": 4, "policy": Stacked()}, wrapped),
        "One `info` column": ({"info": {"score": 0.0}}, {}),
        "`ObsNormalizer`": ({"policy": Normalized()}, {}),
        "`publish` with a setting, every chunk": ({"read": publishing}, {}),
        "`SyncVectorEnv`, next-step": ({"env": partial(vector, "NextStep")}, {}),
        "`SyncVectorEnv`, same-step": ({"env": partial(vector, "SameStep")}, {}),
        "`SyncVectorEnv`, no autoreset": ({"env": partial(vector, "Disabled")}, {}),
        "`collect`": ({"read": collecting}, {}),
        "`evaluate`, 2,000 episodes a call": ({"read": evaluating}, {}),
        "`async for`": ({"read": awaiting}, {}),
        "`batches`, 1 row drawn per row": ({"read": sampling}, {}),
        "`tensors`, no buffer": ({"read": tensors}, {}),
        "`tensors`, no buffer, images": (images | {"read": tensors}, images),
        "`minibatches` of rollouts": ({"read": minibatches}, {}),
        "`minibatches` of rollouts, images": (images | {"read": minibatches}, images),
        "A `Pool`": ({"buffer": pl.Pool}, {}),
        "A shared buffer": ({"buffer": partial(pl.ReplayBuffer, shared=True)}, {}),
        '`order="arrival"`': ({"order": "arrival"}, {}),
        "`prefetch=0`": ({"prefetch": 0}, {}),
        "Fault recovery": ({}, {"max_restarts": 0, "step_timeout": None}),
        "Workers on tcp": (tcp, {}),
        "Workers on tcp, images": (images | tcp, images),
        "The learner on tcp too, images": (images | tcp | {"learner_too": True}, images | tcp),
        "`insecure` tcp, against secure": (tcp | {"insecure": True}, tcp),
        "`insecure` tcp, against secure, images": (images | tcp | {"insecure": True}, images | tcp),
    }


def into(buffer: pl.ReplayBuffer, pipe: pl.Stream) -> int:
    return len(buffer.add(next(pipe)))


def publishing(buffer: pl.ReplayBuffer, pipe: pl.Stream) -> int:
    pipe.publish(pipe.spec.policy, level=1)
    return into(buffer, pipe)


def awaiting(buffer: pl.ReplayBuffer, pipe: pl.Stream) -> int:
    async def some() -> int:
        return sum([len(buffer.add(await anext(pipe))) for _ in range(20)])

    return asyncio.run(some())


def collecting(buffer: pl.ReplayBuffer, pipe: pl.Stream) -> int:
    return pipe.collect(steps=10_000, into=buffer).steps


def evaluating(buffer: pl.ReplayBuffer, pipe: pl.Stream) -> int:
    return pipe.evaluate(episodes=2000, into=buffer).steps


def sampling(buffer: pl.ReplayBuffer, pipe: pl.Stream) -> int:
    return sum(len(batch["id"]) for batch in islice(pipe.batches(buffer, 256), 64))


def tensors(_: pl.ReplayBuffer, pipe: pl.Stream) -> int:
    return next(pipe).tensors()["reward"].numel()


def minibatches(_: pl.ReplayBuffer, pipe: pl.Stream) -> int:
    return sum(len(batch["reward"]) for batch in next(pipe.rollouts()).minibatches(256))


@contextmanager
def running(read=into, buffer=pl.ReplayBuffer, start=pl.Pipeline, **options: object) -> Advance:
    with start(**of(CARTPOLE, envs_per_worker=32) | options) as pipe:
        advance = partial(read, buffer(CAPACITY), pipe)
        while pipe.stats().steps < CAPACITY and read is not evaluating:
            advance()  # the first lap faults pages in
        yield advance


@contextmanager
def agents_alone() -> Advance:
    """One bare loop, which counts agent steps."""
    env = agents()
    env.reset(seed=0)

    def advance() -> int:
        rewards = env.step(dict.fromkeys(env.agents, 1))[1]
        if not env.agents:
            env.reset()
        return len(rewards)

    yield advance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="features whose names hold this")
    parser.add_argument("--seconds", type=float, default=0.25, help="of a turn")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.setdefault("PIPELINE_KEY", secrets.token_hex(32))

    races = {name: [partial(running, **side) for side in pair] for name, pair in features().items()}
    one_worker = partial(running, env=agents, policy=None, workers=1, envs_per_worker=4)
    races["PettingZoo (MPE), 1 worker, against a bare loop"] = [one_worker, agents_alone]
    rows = []
    for name, (feature, plain) in races.items():
        if args.only in name:
            with feature() as one, plain() as other:
                sides = {"with": one, "without": other}
                turns = {k: partial(turn_of_processes, x, args.seconds) for k, x in sides.items()}
                rates = take_turns(turns, args.rounds)
            rows.append([name, *rates.values(), rates["with"] / rates["without"]])
    show("Steps per second", ["Feature", "With", "Without", "Ratio"], rows)


if __name__ == "__main__":
    main()
