"""Each way of getting steps from environments, through a policy, into storage.

A contestant is a context manager that yields `advance`, which collects a little and says how much.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from workloads import Workload

import pipeline as pl

CORES = len(os.sched_getaffinity(0))
CAPACITY = 20_000
Advance = Iterator[Callable[[], int]]


class Acting:
    """Calls the policy on arrays, and keeps a recurrent policy's state."""

    def __init__(self, work: Workload, width: int) -> None:
        self.policy = work.make_policy()
        self.state = self.policy.initial_state(width) if work.recurrent else None

    def __call__(self, obs: Any) -> np.ndarray:
        nested = not isinstance(obs, np.ndarray)
        obs = {k: torch.from_numpy(x) for k, x in obs.items()} if nested else torch.from_numpy(obs)
        with torch.inference_mode():
            if self.state is None:
                return self.policy(obs).numpy()
            action, _, self.state = self.policy(obs, self.state)
        return action.numpy()

    def forget(self, ended: Any) -> None:
        if self.state is not None:
            self.state.numpy()[ended] = 0


@contextmanager
def bare_loop(work: Workload) -> Advance:
    """One core's share of the ceiling: no checks, and nothing is stored."""
    width = work.envs // CORES
    act = Acting(work, width)
    if work.native:
        vector = work.make_env(width, stack=4)
        latest = [vector.reset(seed=0)[0]]

        def advance_vector() -> int:
            latest[0], _, terminated, truncated, _ = vector.step(act(latest[0]))
            return width - np.count_nonzero(terminated | truncated)  # each end costs a reset step

        yield advance_vector
        return

    envs = [work.make_env() for _ in range(width)]
    space, first = envs[0].observation_space, [env.reset(seed=i)[0] for i, env in enumerate(envs)]
    obs = gym.vector.utils.concatenate(
        space, first, gym.vector.utils.create_empty_array(space, width)
    )
    nested = isinstance(obs, dict)

    def advance() -> int:
        for i, action in enumerate(act(obs)):
            after, _, terminated, truncated, _ = envs[i].step(action)
            if terminated or truncated:
                after = envs[i].reset()[0]
                act.forget(i)
            if nested:
                obs["cart"][i], obs["pole"][i] = after["cart"], after["pole"]
            else:
                obs[i] = after
        return width

    yield advance


@contextmanager
def ours(work: Workload, workers: int = CORES, device: Any = "cpu", **options: Any) -> Advance:
    width = work.envs // workers
    buffer = pl.ReplayBuffer(max(CAPACITY, 4 * work.envs * work.horizon), device)
    options = {"frame_stack": 4 if work.env == "Pong" else None, **options}
    sizes = {"workers": workers, "envs_per_worker": width, "horizon": work.horizon}
    with pl.Pipeline(partial(work.make_env, width), work.make_policy(), **sizes, **options) as pipe:
        yield lambda: len(buffer.add(next(pipe)))


@contextmanager
def sb3(work: Workload, subprocesses: bool = False) -> Advance:
    from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    makers = [work.make_env] * work.envs
    with closing(SubprocVecEnv(makers, "fork") if subprocesses else DummyVecEnv(makers)) as envs:
        kind = DictReplayBuffer if work.env == "Halves" else ReplayBuffer
        buffer = kind(CAPACITY, envs.observation_space, envs.action_space, "cpu", n_envs=work.envs)
        act, latest = Acting(work, work.envs), [envs.reset()]

        def advance() -> int:
            obs, action = latest[0], act(latest[0])
            latest[0], reward, done, infos = envs.step(action)
            buffer.add(obs, latest[0], action, reward, done, infos)
            act.forget(done)
            return work.envs

        yield advance


@contextmanager
def tianshou(work: Workload) -> Advance:
    from tianshou.algorithm.algorithm_base import Policy
    from tianshou.data import Batch, Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv

    act = Acting(work, work.envs)

    class Adapter(Policy):
        def forward(self, batch: Batch, state: None = None) -> Batch:
            obs = batch.obs
            if getattr(obs, "dtype", None) == np.dtype(object):
                obs = Batch.stack(list(obs))
            return Batch(act=act(obs), state=None)

    collector = Collector(
        Adapter(work.make_env().action_space, action_bound_method=None),
        DummyVectorEnv([work.make_env] * work.envs),
        VectorReplayBuffer(CAPACITY, work.envs),
    )
    collector.reset()
    yield lambda: collector.collect(n_step=work.envs * work.horizon).n_collected_steps


def torchrl_env(work: Workload) -> Any:
    from torchrl.envs import GymWrapper

    makers = [work.make_env] * (work.envs // CORES)
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    return GymWrapper(envs, categorical_action_encoding=True)


@contextmanager
def torchrl(work: Workload) -> Advance:
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import MultiAsyncCollector
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    collector = MultiAsyncCollector(
        [partial(torchrl_env, work)] * CORES,
        TensorDictModule(work.make_policy(), ["observation"], ["action"]),
        frames_per_batch=work.envs // CORES * work.horizon,
    )
    buffer, batches = ReplayBuffer(storage=LazyTensorStorage(CAPACITY)), iter(collector)
    try:
        yield lambda: len(buffer.extend(next(batches).reshape(-1)))
    finally:
        collector.shutdown()


PEERS = {
    "Stable-Baselines3": sb3,
    "SB3, subprocesses": partial(sb3, subprocesses=True),
    "TorchRL": torchrl,
    "Tianshou": tianshou,
}


def can_run(peer: str, work: Workload) -> bool:
    """Native vector envs race only their bare loop. The TorchRL set-up is for flat inputs."""
    if peer == "TorchRL" and (work.recurrent or work.env == "Halves"):
        return False
    return not work.native
