"""Microseconds per replay call on one core, beside the peers. Every sample ends in torch tensors.

python scripts/bench/replay.py            the main table
python scripts/bench/replay.py --sweep    small and large batches, rows and buffers
"""

import argparse
import importlib.util
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle

import gymnasium as gym
import numpy as np
import torch
from timing import microseconds, show

import pipeline as pl

Calls = dict[str, Callable[[], object]]
STEPS, ENVS, EPISODE = 64, 16, 1000


@dataclass
class Case:
    rows: int = 2**20
    obs_shape: tuple[int, ...] = (17,)
    batch: int = 256
    #: Whether to set up the calls beyond uniform sampling and adding.
    everything: bool = True

    @cached_property
    def block(self) -> dict[str, np.ndarray]:
        """[T, E, ...] arrays that can follow themselves."""
        rng, image = np.random.default_rng(0), len(self.obs_shape) > 1
        obs = (rng.random((STEPS, ENVS, *self.obs_shape)) * 255).astype("u1" if image else "f4")
        flags = np.zeros((STEPS, ENVS), bool)
        return {
            "obs": obs,
            "action": rng.random((STEPS, ENVS, 6), "f4"),
            "reward": rng.random((STEPS, ENVS), "f4"),
            "next_obs": np.roll(obs, -1, axis=0),
            "terminated": flags,
            "truncated": flags,
        }

    @cached_property
    def flat(self) -> dict[str, np.ndarray]:
        """The same rows, one environment after another."""
        return {k: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]) for k, x in self.block.items()}

    @cached_property
    def errors(self) -> torch.Tensor:
        return torch.rand(self.batch) + 0.01

    @property
    def blocks(self) -> int:
        return math.ceil(self.rows / (STEPS * ENVS))

    def stepper(self, add: Callable[..., object]) -> Callable[[], object]:
        """Adds the first environment's steps one at a time, round and round."""
        steps = [{k: x[t, 0] for k, x in self.block.items()} for t in range(STEPS)]
        turn = cycle(steps)
        return lambda: add(**next(turn))

    @cached_property
    def rollout(self) -> list[np.ndarray]:
        """reward, value, next_value, terminated and truncated, each 128 x 64."""
        rng = np.random.default_rng(0)
        return [*rng.random((3, 128, 64), "f4"), *(rng.random((2, 128, 64)) < 0.01)]


def ours(case: Case) -> Calls:
    def filled(kind: Callable = pl.ReplayBuffer, **options: object) -> pl.ReplayBuffer:
        buffer, chunk = kind(case.rows, **options), None
        for i in range(case.blocks):
            after = chunk if i % (EPISODE // STEPS) else None
            buffer.add(chunk := pl.Chunk.from_arrays(**case.block, after=after))
        return buffer

    plain, chunk = filled(), pl.Chunk.from_arrays(**case.block)
    calls: Calls = {"uniform": lambda: plain.sample(case.batch), "add": lambda: plain.add(chunk)}
    if not case.everything:
        return calls
    n_step, windows = filled(n_step=3), filled(window=(39, 40))
    prioritized, stepped = filled(priority=pl.Prioritized()), filled()
    sharded = partial(pl.Pool, shards=8, placement="balanced")
    pool, prioritized_pool = filled(sharded), filled(sharded, priority=pl.Prioritized())
    rollout, step = list(map(torch.from_numpy, case.rollout)), case.stepper(stepped.add_step)

    def draw_and_update(buffer: pl.ReplayBuffer) -> None:
        buffer.update_priorities(buffer.sample(case.batch)["id"], case.errors)

    return calls | {
        "n-step": lambda: n_step.sample(case.batch),
        "prioritized": partial(draw_and_update, prioritized),
        "pool": lambda: pool.sample(case.batch),
        "prioritized pool": partial(draw_and_update, prioritized_pool),
        "windows": lambda: windows.sample(64),
        "add arrays": lambda: plain.add(pl.Chunk.from_arrays(**case.block)),
        "step": step,
        "step and sample": lambda: (step(), stepped.sample(32)),
        "gae": lambda: pl.gae(*rollout),
    }


def cpprb(case: Case) -> Calls:
    import cpprb

    rows = {k: x for k, x in case.flat.items() if k != "truncated"}
    columns = {k: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for k, x in rows.items()}

    def filled(kind: type) -> cpprb.ReplayBuffer:
        buffer = kind(case.rows, columns)
        for _ in range(case.blocks):
            buffer.add(**rows)
        return buffer

    def tensors(batch: dict) -> dict:
        return {k: torch.from_numpy(x) for k, x in batch.items()}

    plain = filled(cpprb.ReplayBuffer)
    calls: Calls = {
        "uniform": lambda: tensors(plain.sample(case.batch)),
        "add": lambda: plain.add(**rows),
    }
    if not case.everything:
        return calls
    prioritized, step = filled(cpprb.PrioritizedReplayBuffer), case.stepper(plain.add)

    def draw_and_update() -> None:
        batch = tensors(prioritized.sample(case.batch))
        prioritized.update_priorities(batch["indexes"].numpy(), case.errors.numpy())

    return calls | {
        "prioritized": draw_and_update,
        "add arrays": calls["add"],
        "step": step,
        "step and sample": lambda: (step(), tensors(plain.sample(32))),
    }


def tianshou(case: Case) -> Calls:
    from tianshou.algorithm.algorithm_base import _gae
    from tianshou.data import Batch, PrioritizedReplayBuffer

    if not case.everything:
        return {}
    names = {"action": "act", "reward": "rew", "next_obs": "obs_next"}
    rows = {
        names.get(k, k): np.concatenate([x] * case.blocks)[: case.rows]
        for k, x in case.flat.items()
    }
    buffer = PrioritizedReplayBuffer(case.rows, alpha=0.6, beta=0.4)
    buffer.set_batch(Batch(**rows, done=rows["terminated"]))
    buffer._size = case.rows
    buffer.init_weight(np.arange(case.rows))

    def draw_and_update() -> None:
        batch, ids = buffer.sample(case.batch)
        batch.to_torch_()
        buffer.update_weight(ids, case.errors)

    reward, value, next_value, terminated, truncated = (x.T.ravel() for x in case.rollout)
    ended = terminated | truncated
    return {
        "prioritized": draw_and_update,
        # Its bare kernel, on arrays already in its layout: no checks, masking or targets.
        "gae": lambda: torch.from_numpy(_gae(value, next_value, reward, ended, 0.99, 0.95)),
    }


def torchrl(case: Case) -> Calls:
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, SliceSampler
    from torchrl.objectives.value.functional import vec_generalized_advantage_estimate

    rows = TensorDict({k: torch.from_numpy(x) for k, x in case.flat.items()}, [STEPS * ENVS])

    def filled(sampler: object = None) -> ReplayBuffer:
        buffer = ReplayBuffer(storage=LazyTensorStorage(case.rows), sampler=sampler)
        for i in range(case.blocks):
            episode = (
                {"episode": torch.full(rows.shape, i)} if isinstance(sampler, SliceSampler) else {}
            )
            buffer.extend(rows.clone(recurse=False).update(episode))
        return buffer

    plain = filled()
    calls: Calls = {"uniform": lambda: plain.sample(case.batch), "add": lambda: plain.extend(rows)}
    if not case.everything:
        return calls
    windows = filled(SliceSampler(slice_len=80, traj_key="episode", cache_values=True))
    reward, value, after, terminated, truncated = (
        torch.from_numpy(x.T.copy())[..., None] for x in case.rollout
    )
    done = terminated | truncated
    calls["windows"], calls["add arrays"] = lambda: windows.sample(64 * 80), calls["add"]
    calls["gae"] = lambda: vec_generalized_advantage_estimate(
        0.99, 0.95, value, after, reward, done, terminated
    )
    with suppress(RuntimeError):  # its C++ tree loads only with the torch that it was built for
        prioritized = filled(PrioritizedSampler(case.rows, alpha=0.6, beta=0.4))
        calls["prioritized"] = lambda: prioritized.update_priority(
            prioritized.sample(case.batch, return_info=True)[1]["index"], case.errors
        )
    return calls


def sb3(case: Case) -> Calls:
    from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer, RolloutBuffer

    spaces = (
        gym.spaces.Box(0, 255, case.obs_shape, case.block["obs"].dtype),
        gym.spaces.Box(0, 1, (6,)),
    )

    def filled(kind: type, **options: object) -> ReplayBuffer:
        buffer = kind(case.rows, *spaces, "cpu", n_envs=ENVS, **options)
        for t in range(case.rows // ENVS + 1):
            names = ("obs", "next_obs", "action", "reward", "terminated")
            buffer.add(*(case.block[k][t % STEPS] for k in names), [{}] * ENVS)
        return buffer

    plain = filled(ReplayBuffer)
    calls: Calls = {"uniform": lambda: plain.sample(case.batch)}
    if not case.everything:
        return calls
    n_step = filled(NStepReplayBuffer, n_steps=3)
    rollout = RolloutBuffer(128, *spaces, "cpu", n_envs=64)
    last = torch.zeros(64), np.zeros(64, bool)
    return calls | {
        "n-step": lambda: n_step.sample(case.batch),
        "gae": lambda: rollout.compute_returns_and_advantage(*last),
    }


def plain_copy(case: Case, in_cache: bool = True) -> Calls:
    """The bytes of each call in one piece: the same each time, or the next of a buffer's worth."""
    row = sum(x[0].nbytes for x in case.flat.values())
    stored = row - case.flat["obs"][0].nbytes

    def copier(size: int, inwards: bool) -> Callable[[], None]:
        pieces = 1 if in_cache else max(1, min(case.rows * stored, 2**30) // size)
        near, far = np.ones(size, "u1"), cycle(np.ones((pieces, size), "u1"))
        return lambda: np.copyto(next(far), near) if inwards else np.copyto(near, next(far))

    return {"uniform": copier(row * case.batch, False), "add": copier(stored * STEPS * ENVS, True)}


PEERS = {"cpprb": cpprb, "Tianshou": tianshou, "TorchRL": torchrl, "Stable-Baselines3": sb3}
LABELS = {
    "uniform": "Uniform sample of 256",
    "n-step": "3-step sample of 256",
    "prioritized": "Prioritized sample of 256, and update",
    "pool": "Uniform sample of 256 from a pool of 8 shards",
    "prioritized pool": "The same prioritized, and update",
    "windows": "64 windows of 80",
    "add": "Add a chunk of 1,024 rows",
    "add arrays": "Add 1,024 rows through `from_arrays`",
    "step": "Add one step",
    "step and sample": "Add one step, then sample 32",
    "gae": "GAE over 128 x 64",
}


def race(case: Case, contestants: dict, seconds: float) -> dict[str, dict[str, float]]:
    calls = {name: setup(case) for name, setup in contestants.items()}
    return {
        call: microseconds({name: own[call] for name, own in calls.items() if call in own}, seconds)
        for call in LABELS
        if call in calls["ours"]
    }


def lead(times: dict[str, float]) -> float | None:
    peers = [time for name, time in times.items() if name in PEERS]
    return min(peers) / times["ours"] if peers else None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--rows", type=int, default=2**20, help="in the main table")
    parser.add_argument("--seconds", type=float, default=1, help="for each figure")
    args = parser.parse_args()
    torch.set_num_threads(1)
    contestants = {"ours": ours} | ({} if args.no_peers else PEERS)
    if "cpprb" in contestants and not importlib.util.find_spec("cpprb"):
        print("cpprb, often the fastest peer, is left out. It needs Python 3.12.")
        del contestants["cpprb"]

    if not args.sweep:
        results = race(Case(args.rows), contestants, args.seconds)
        rows = [
            [LABELS[k], *map(times.get, contestants), lead(times)] for k, times in results.items()
        ]
        return show("Microseconds", ["Call", *contestants, "Lead"], rows)

    rows = []
    copies = {"Of a hot copy": plain_copy, "Of a cold one": partial(plain_copy, in_cache=False)}
    for size, shape, batch in [
        *((10**4, (4,), 32), (10**4, (400,), 256), (10**6, (4,), 8192), (10**6, (400,), 32)),
        *((10**6, (400,), 8192), (10**6, (17,), 100), (10**7, (4,), 256), (10**7, (17,), 8192)),
        *((2 * 10**4, (4, 84, 84), 32), (2 * 10**4, (4, 84, 84), 512)),
    ]:
        results = race(Case(size, shape, batch, False), contestants | copies, args.seconds)
        rows.append([f"{size:,}", " x ".join(map(str, shape)), str(batch)])
        for times in results.values():
            rows[-1] += [times["ours"], lead(times), *(times[x] / times["ours"] for x in copies)]
    ratios = ["Lead", *copies]
    header = ["Rows", "Observation", "Batch", "Sample", *ratios, "Add 1,024", *ratios]
    show("Microseconds", header, rows)


if __name__ == "__main__":
    main()
