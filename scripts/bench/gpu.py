"""Everything that needs a GPU or many cores, in under eight minutes. It also runs on a CPU.

Runs the CUDA tests, then measures uploads, sampling, a learner's waiting, and scaling with workers.
"""

import argparse
import importlib.util
import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice, repeat
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from collect import entered
from contestants import CORES, bare_loop, ours
from timing import microseconds, rate, show, take_turns
from torch import nn
from workloads import Screens, Workload

import pipeline as pl


class Frames(gym.ObservationWrapper):
    def __init__(self) -> None:
        super().__init__(Screens())
        self.observation_space = gym.spaces.Box(0, 255, (84, 84), np.uint8)

    def observation(self, obs: np.ndarray) -> np.ndarray:
        return obs[0]


def vectors() -> gym.Env:
    space = gym.spaces.Box(0, 1, (17,))
    return gym.wrappers.TransformObservation(Screens(), lambda _: space.high, space)


def cnn(device: torch.device, third_layer: bool) -> nn.Module:
    """With the third layer, that of Mnih et al., 2015."""
    layers = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
    layers += [nn.Conv2d(64, 64, 3), nn.ReLU()] if third_layer else []
    head = nn.Linear(3136 if third_layer else 5184, 512), nn.ReLU(), nn.Linear(512, 6)
    return nn.Sequential(*layers, nn.Flatten(), *head).to(device)


def regression(device: torch.device) -> Callable[[dict], None]:
    network = cnn(device, third_layer=False)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def update(batch: dict) -> None:
        optimizer.zero_grad()
        (network(batch["obs"] / 255)[:, 0] - batch["reward"]).square().mean().backward()
        optimizer.step()

    return update


def double_dqn(device: torch.device) -> Callable[[dict], None]:
    network, target = cnn(device, third_layer=True), cnn(device, third_layer=True)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def update(batch: dict) -> None:
        with torch.no_grad():
            after = batch["next_obs"] / 255
            future = target(after).gather(1, network(after).argmax(1, keepdim=True))[:, 0]
        q = network(batch["obs"] / 255).gather(1, batch["action"][:, None])[:, 0]
        optimizer.zero_grad()
        nn.functional.huber_loss(q, batch["reward"] + batch["discount"] * future).backward()
        optimizer.step()

    return update


class Bench:
    def __init__(self, device: str, seconds: float, rows: int) -> None:
        self.device, self.seconds, self.rows = torch.device(device), seconds, rows
        cuda = self.device.type == "cuda"
        #: Uploads have a stream of their own, but this one waits for them.
        self.sync = torch.cuda.current_stream(self.device).synchronize if cuda else lambda: None

    def time(self, calls: dict[str, Callable[[], object]]) -> dict[str, float]:
        """Microseconds per call, in bursts of ten that end when the device has finished."""
        bursts = {
            name: lambda call=call: ([call() for _ in range(10)], self.sync())
            for name, call in calls.items()
        }
        return {name: value / 10 for name, value in microseconds(bursts, self.seconds).items()}

    def upload(self) -> None:
        """A worker's chunk, which a GPU reads in place once its memory has come round again."""
        buffer = pl.ReplayBuffer(4096, self.device)
        with pl.Pipeline(Screens, workers=1, envs_per_worker=16) as pipe:
            for _ in range(8):
                buffer.add(chunk := next(pipe))
            own, size = pl.Chunk.from_arrays(**chunk.tensors()), chunk.steps * 4 * 84 * 84
            pinned = torch.ones(size, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
            there = torch.empty_like(pinned, device=self.device)
            calls = {
                "A pinned copy": lambda: there.copy_(pinned, non_blocking=True),
                "`add`": lambda: buffer.add(chunk),
                "`tensors`": lambda: chunk.tensors(self.device),
                "`minibatches`": lambda: list(pl.Chunk(chunk.parts).minibatches(256, self.device)),
                "`add`, of your own arrays": lambda: buffer.add(own),
            }
            times = self.time(calls)
        rows = [[name, size / t / 1e3, times["A pinned copy"] / t] for name, t in times.items()]
        show("Upload", ["1,024 images", "GB/s", "Of a pinned copy (target 0.8)"], rows)

    def sampling(self) -> None:
        table, few = [], self.rows // 32
        plain = {
            "Uniform": pl.ReplayBuffer(self.rows, self.device),
            "Prioritized, and update": pl.ReplayBuffer(
                self.rows, self.device, priority=pl.Prioritized()
            ),
        }
        stacked = {
            "Stacks of 4 frames": pl.ReplayBuffer(few, self.device),
            "Stacks, from a buffer on the host": pl.ReplayBuffer(few),
        }
        for env, stack, rows, buffers in [
            (vectors, None, self.rows, plain),
            (Frames, 4, few, stacked),
        ]:
            with pl.Pipeline(env, frame_stack=stack, envs_per_worker=32, total_steps=rows) as pipe:
                for chunk in pipe:
                    for buffer in buffers.values():
                        buffer.add(chunk)
        for name, buffer in (plain | stacked).items():
            times = self.time(self.samplers(buffer))
            peers = [times.get(each) for each in ("indexing", "TorchRL")]
            for label, ours_took in (
                (name, times["ours"]),
                (f"{name}, singly", times.get("singly")),
            ):
                if ours_took:
                    table.append([label, ours_took, *peers, *(x and x / ours_took for x in peers)])
        header = ["256 rows", "ours", "Plain indexing", "TorchRL"]
        header += ["Lead on indexing", "On TorchRL (target 2)"]
        show("Sampling, microseconds", header, table)

    def samplers(self, buffer: pl.ReplayBuffer) -> dict[str, Callable[[], object]]:
        columns = {
            name: column for name, column in buffer.all().items() if name not in ("id", "weight")
        }
        size, errors = len(buffer), torch.rand(256, device=self.device)
        away = buffer.device.type != self.device.type
        target = self.device if away else None

        def sample() -> None:
            batch = buffer.sample(256, target)
            if buffer.priority:
                buffer.update_priorities(batch["id"], errors)

        def indexing() -> dict:
            rows = torch.randint(size, (256,), device=buffer.device)
            if away:
                return {name: x.index_select(0, rows).to(target) for name, x in columns.items()}
            return {name: column[rows] for name, column in columns.items()}

        calls = {"ours": sample, "indexing": indexing}
        if not (buffer.priority or away):  # a new size, like an `add`, stops it drawing ahead
            sizes = cycle([255, 257])
            calls["singly"] = lambda: buffer.sample(next(sizes))
        if not importlib.util.find_spec("torchrl"):
            return calls
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer

        try:
            sampler = buffer.priority and PrioritizedSampler(size, 0.6, 0.4)
        except RuntimeError:  # its C++ tree loads only with the torch that it was built for
            return calls
        theirs = ReplayBuffer(
            storage=LazyTensorStorage(size, device=buffer.device), sampler=sampler
        )
        theirs.extend(TensorDict(columns, [size]))

        def torchrl() -> None:
            batch, info = theirs.sample(256, return_info=True)
            if away:
                batch.to(target)
            if sampler:
                theirs.update_priority(info["index"], errors)

        return calls | {"TorchRL": torchrl}

    def waiting(self) -> None:
        """On frame stacks, with 8 rows drawn per row added. The device finishes each part."""
        table, workers = [], max(2, min(8, CORES - 2))
        learners = {"A small CNN's regression": regression, "Double DQN": double_dqn}
        with pl.Pipeline(Frames, frame_stack=4, workers=workers) as pipe:
            for name, learner in learners.items():
                update, inside = learner(self.device), []
                batches = pipe.batches(pl.ReplayBuffer(self.rows // 16, self.device), 256, 8)

                def advance(batches=batches, update=update, inside=inside) -> int:
                    started = time.perf_counter()
                    batch = next(batches)
                    self.sync()
                    fetched = time.perf_counter()
                    update(batch)
                    self.sync()
                    inside.append((fetched - started, time.perf_counter() - started))
                    return 1

                rate(advance, 5 * self.seconds)
                turns = {"fed": batches, "alone": repeat(next(batches))}
                turns = {k: partial(self.updates, update, each) for k, each in turns.items()}
                fed, alone = take_turns(turns, math.ceil(10 * self.seconds)).values()
                waited, total = np.mean(inside[len(inside) // 3 :], axis=0)
                table.append([name, 1e6 * waited, 100 * waited / total, fed, fed / alone])
        header = ["Batches of 256", "Microseconds waiting", "% (target under 5)"]
        show("Learners", [*header, "Updates/s, unsynchronized", "Of those on one batch"], table)

    def updates(self, update: Callable[[dict], None], batches: Iterator[dict]) -> float:
        """Per second, with the host running ahead of the device as it does in training."""
        count, started = math.ceil(200 * self.seconds), time.perf_counter()
        for batch in islice(batches, count):
            update(batch)
        self.sync()
        return count / (time.perf_counter() - started)

    def scaling(self) -> None:
        """Beside as many bare loops, because cores may share their units or their memory."""
        counts, table = [n for n in (1, 2, 4, 8, 14) if n <= CORES], []
        seconds = min(0.3, self.seconds)
        for env, width in (("CartPole-v1", 32), ("Screens", 16)):
            turns, shares = {}, Workload(env, width * CORES)
            with ExitStack() as stack:
                for n in counts if env == "CartPole-v1" else {1, counts[-1]}:
                    own = partial(ours, workers=n, device=self.device)
                    turns[n, "ours"] = entered(own, Workload(env, width * n), seconds)
                    turns[n, "bare"] = entered(bare_loop, shares, seconds, cores=n)
                turns = {name: stack.enter_context(turn) for name, turn in turns.items()}
                rates = take_turns(turns, math.ceil(8 * self.seconds))
            for n in sorted({n for n, _ in rates}):
                linear = [rates[n, who] / n / rates[1, who] for who in ("ours", "bare")]
                table.append([env, str(n), rates[n, "ours"], rates[n, "bare"], *linear])
        header = ["", "Workers", "Steps/s", "Bare loops'", "Of linear (target 0.85)", "Bare loops'"]
        show("Scaling", header, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure")
    parser.add_argument("--rows", type=int, default=2**20)
    args = parser.parse_args()
    torch.set_num_threads(1)
    failed = 0
    if args.device != "cpu":
        tests = ["data", "replay", "learners", "policy", "launch/test_clean.py"]
        tests += ["cli/test_train.py"]
        command = [sys.executable, "-m", "pytest", "-q", "-n", "8", "-k", "cuda"]
        command += [f"tests/{name}" for name in tests]
        failed = subprocess.run(command, cwd=Path(__file__).parents[2]).returncode
    print(f"{args.device}, {CORES} cores")
    bench = Bench(args.device, args.seconds, args.rows)
    for part in (bench.upload, bench.sampling, bench.waiting, bench.scaling):
        part()
    sys.exit(failed)


if __name__ == "__main__":
    main()
