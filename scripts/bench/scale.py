"""The parts that must scale: the collector with many workers, large models, and start-up."""

import argparse
import multiprocessing
import selectors
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import psutil
import torch
import zmq
from timing import rate, show
from torch import nn

import pipeline as pl
from pipeline.wire import codec, sockets
from pipeline.wire import messages as m
from pipeline.wire.layout import allocate, pack
from pipeline.wire.link import Link


def synthetic_workers(count: int, endpoint: str, obs_bytes: int) -> None:
    """One process that holds every worker's socket, and answers at once with the same chunk."""
    flags = [((name,), "bool", (64, 1)) for name in ("terminated", "truncated", "valid", "cut")]
    numbers = [((name,), "float32", (64, 1)) for name in ("action", "reward")]
    obs = [(("obs",), "uint8", (65, 1, obs_bytes)), (("final_obs",), "uint8", (0, obs_bytes))]
    layout, body = pack(allocate((*obs, *numbers, *flags)))
    context, selector = zmq.Context(), selectors.DefaultSelector()  # ZeroMQ's visits every socket

    def drain(sock: zmq.Socket) -> None:
        while sockets.readable(sock):
            message, _ = codec.decode(sockets.receive(sock))
            if isinstance(message, m.Ticket):
                sockets.send(sock, codec.encode(message.answer(layout=layout), body))

    for token in range(count):
        sock = sockets.open_socket(context, zmq.DEALER)
        sockets.connect(sock, endpoint, insecure=False)
        sockets.send(sock, codec.encode(m.Hello(m.PROTOCOL, "worker", token)))
        selector.register(sock.FD, selectors.EVENT_READ, sock)
        drain(sock)
    while True:
        for key, _ in selector.select():
            drain(key.data)


@contextmanager
def forked(*targets: Callable[[], object]) -> Iterator[list[psutil.Process]]:
    with ExitStack() as stack:
        processes = [multiprocessing.get_context("fork").Process(target=x) for x in targets]
        for process in processes:
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield [psutil.Process(process.pid) for process in processes]


def bare_proxy(endpoint: str, size: int, seconds: float) -> float:
    """GB/s through the same two sockets, with ZeroMQ's own C loop between them."""

    def socket(context: zmq.Context, kind: int, attach: Callable, side: str) -> zmq.Socket:
        sock = context.socket(kind)
        sock.hwm = 2
        attach(sock, endpoint + side)
        return sock

    def relay() -> None:
        bound = partial(socket, zmq.Context(), attach=zmq.Socket.bind)
        zmq.proxy(bound(zmq.PULL, side="in"), bound(zmq.PUSH, side="out"))

    def send() -> None:
        sock, frame = socket(zmq.Context(), zmq.PUSH, zmq.Socket.connect, "in"), b"x" * size
        while True:
            sock.send(frame, copy=False)

    with (
        forked(relay, send),
        zmq.Context() as context,
        socket(context, zmq.PULL, zmq.Socket.connect, "out") as sock,
    ):
        return rate(lambda: len(sock.recv(copy=False)), seconds) / 1e9


def collector_alone(endpoint: str, workers: int, obs_bytes: int, seconds: float) -> list[float]:
    """A chunk's bytes, chunks per second, and the collector's CPU microseconds for each."""
    spec, sizes = pl.Spec("synthetic", workers=workers), []
    crew = partial(synthetic_workers, workers, endpoint, obs_bytes)
    with (
        forked(pl.Collector(spec, endpoint).run, crew) as (collector, _),
        Link(endpoint, "learner", {}, insecure=False) as link,
    ):
        messages = link.messages()

        def advance() -> int:
            message, body = next(messages)
            if isinstance(message, m.Welcome):
                link.send(m.Weights(0, 0))
                for index in range(2 * workers):
                    link.send(m.Ticket(0, index % workers, index // workers, 0, 0, 0))
            elif isinstance(message, m.Answer):
                floor = message.index + 1
                link.send(m.Ticket(0, message.worker, floor + 1, floor, 0, 0))
                sizes.append(sum(map(len, body)))
            return isinstance(message, m.Answer)

        while len(sizes) < 4 * workers:
            advance()
        before, warm = sum(collector.cpu_times()[:2]), len(sizes)
        chunks = rate(advance, seconds, warm_up=0)
        cpu = sum(collector.cpu_times()[:2]) - before
    return [sizes[0], chunks, 1e6 * cpu / (len(sizes) - warm)]


def collector(cases: list[tuple[int, int]], rounds: int, seconds: float) -> None:
    def turn(workers: int, obs_bytes: int) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            size, chunks, cpu = collector_alone(f"ipc://{folder}/a", workers, obs_bytes, seconds)
            return [size, chunks, cpu, bare_proxy(f"ipc://{folder}/b", size, seconds)]

    means = np.mean([[turn(*case) for case in cases] for _ in range(rounds)], axis=0)
    rows = [
        [str(workers), size, chunks, cpu, chunks * size / 1e9, bare, chunks * size / 1e9 / bare]
        for (workers, _), (size, chunks, cpu, bare) in zip(cases, means, strict=True)
    ]
    header = ["Workers", "Chunk bytes", "Chunks/s", "Its CPU µs per chunk", "GB/s"]
    show("The collector alone", [*header, "A bare proxy's", "Of that"], rows)


class Heavy(nn.Module):
    def __init__(self, megabytes: int) -> None:
        super().__init__()
        self.ballast, self.loads = nn.Parameter(torch.zeros(megabytes * 250_000)), 0

    def load_state_dict(self, *args, **kwargs):
        self.loads += 1
        return super().load_state_dict(*args, **kwargs)

    def forward(self, obs: torch.Tensor) -> tuple:
        action = torch.zeros(len(obs), dtype=torch.int64)
        return action, {"loads": action + self.loads}


def large_model(megabytes: int, rounds: int) -> None:
    policy, me, memory, versions = Heavy(megabytes), psutil.Process(), [], set()
    with pl.Pipeline("CartPole-v1", policy) as pipe:
        for rollout in pipe.rollouts():
            versions.add(rollout.policy_version)
            loads = rollout.tensors()["loads"].max().item()
            started = time.perf_counter()
            for _ in range(8):
                published = pipe.publish(policy)
            each = (time.perf_counter() - started) / 8
            family = [me, *me.children(recursive=True)]
            memory.append(sum(process.memory_full_info().pss for process in family) / 1e6)
            if len(memory) == rounds:
                break
    figures = {
        "Published": str(published),
        "Stamped": str(len(versions)),
        "Loads per worker": str(loads),
        "ms per publish": each * 1e3,
        "Peak MB, first half": max(memory[: rounds // 2]),
        "Second half": max(memory[rounds // 2 :]),
    }
    show(f"A {megabytes} MB model", figures, [figures.values()])


IMPORT_TORCH = "import time; t = time.time(); import torch; print(time.time() - t)"
FIRST_CHUNK = """
import time, torch
started = time.perf_counter()
import pipeline as pl
class Policy(torch.nn.Sequential):
    value = torch.nn.Sequential.forward
policy = Policy(torch.nn.Linear(3, 1))
with pl.Pipeline("Pendulum-v1", policy, enrich={}) as pipe:
    next(pipe)
    print(time.perf_counter() - started)
"""


def start_up(quick: bool) -> None:
    def printed(code: str) -> float:
        return float(subprocess.check_output([sys.executable, "-c", code]))

    def whole(*args: str) -> float:
        started = time.perf_counter()
        subprocess.check_output([sys.executable, *args])
        return time.perf_counter() - started

    timers = {
        "`import torch`": lambda: printed(IMPORT_TORCH),
        "To the first chunk of 2 workers": lambda: printed(FIRST_CHUNK.format(None)),
        "The same with `GAE`": lambda: printed(FIRST_CHUNK.format("pl.GAE()")),
        "`pipeline --help`": lambda: whole("-m", "pipeline", "--help"),
    }
    chosen, repeats = (list(timers)[2:], 1) if quick else (list(timers), 9)
    turns = zip(*([timers[name]() for name in chosen] for _ in range(repeats)), strict=True)
    rows = zip(chosen, map(statistics.median, turns), strict=True)
    show("Start-up", ["", "Seconds"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only checks that it runs")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    cases = [(4, 16)] if quick else [(4, 16), (32, 16), (256, 16), (4, 16_000), (256, 16_000)]
    collector(cases, *((1, 0.1) if quick else (6, 1)))
    large_model(*((1, 4) if quick else (100, 120)))
    start_up(quick)


if __name__ == "__main__":
    main()
