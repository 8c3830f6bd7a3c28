"""Steps per second from environments, through a policy, into a replay buffer.

Races this library, its peers, and the ceiling: a bare loop on every core that stores nothing.
Contestants take turns, each in a fresh process, and the median of the rounds is shown. A peer
with under 0.7 of the best peer's rate runs only the first round.
"""

import argparse
import json
import multiprocessing
import os
import statistics
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from contestants import CAPACITY, CORES, PEERS, bare_loop, can_run, ours
from timing import rate, show
from workloads import Workload

WORKLOADS = {
    "cartpole": Workload("CartPole-v1", 32 * CORES),
    "cheetah": Workload("HalfCheetah-v5", 16 * CORES),
    "images": Workload("Screens", 16 * CORES),
    "pong": Workload("Pong", 8 * CORES),
    "native": Workload("NativeCartPole", 1024 * CORES),
    "8x32": Workload("CartPole-v1", 4 * CORES, 32),
    "8x16": Workload("CartPole-v1", 4 * CORES, 16),
    "16x16": Workload("CartPole-v1", 8 * CORES, 16),
    "16x4": Workload("CartPole-v1", 8 * CORES, 4),
    "16x1": Workload("CartPole-v1", 8 * CORES, 1),
    "dict": Workload("Halves", 8 * CORES, 16),
    "recurrent": Workload("CartPole-v1", 8 * CORES, 16, recurrent=True),
}


def measure(contestant, work: Workload, seconds: float, results: Connection) -> None:
    torch.set_num_threads(1)
    with contestant(work) as advance:
        stored = 0
        while stored < CAPACITY and contestant is not bare_loop:
            stored += advance()  # the first lap faults pages in
        results.send(rate(advance, seconds, warm_up=0.5))
    os._exit(0)  # TorchRL can deadlock in a finalizer


def race(contestants: dict, work: Workload, seconds: float, rounds: int) -> dict[str, float]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["contestants"])
    rates: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, contestant in contestants.items():
            results, theirs = context.Pipe(duplex=False)
            copies = [
                context.Process(target=measure, args=(contestant, work, seconds, theirs))
                for _ in range(CORES if contestant is bare_loop else 1)
            ]
            for process in copies:
                process.start()
            theirs.close()
            rates[name].append(sum(results.recv() for _ in copies))
            for process in copies:
                process.join(10)
                process.kill()
        best = max((rates[name][0] for name in contestants if name in PEERS), default=0)
        out = [name for name in contestants if name in PEERS and rates[name][0] < 0.7 * best]
        contestants = {name: each for name, each in contestants.items() if name not in out}
    return {name: statistics.median(values) for name, values in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=" ".join(WORKLOADS))
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--options", type=json.loads, default={}, help="for Pipeline, as JSON")
    parser.add_argument("--also", type=json.loads, help="other such options; the better counts")
    parser.add_argument("--json", type=Path, help="also write the rates here")
    args = parser.parse_args()

    versions = {"ours": partial(ours, **args.options)}
    if args.also:
        versions[json.dumps(args.also)] = partial(ours, **args.also)
    results, rows = {}, []
    for name in args.workloads:
        work = WORKLOADS[name]
        peers = {peer: PEERS[peer] for peer in args.peers if can_run(peer, work)}
        contestants = {**versions, "ceiling": bare_loop, **peers}
        rates = results[name] = race(contestants, work, args.seconds, args.rounds)
        ours_best = max(rates[version] for version in versions)
        peers_best = max((rates[peer] for peer in peers), default=None)
        ratios = [peers_best and ours_best / peers_best, ours_best / rates["ceiling"]]
        rows.append([name, *map(rates.get, [*versions, "ceiling", *args.peers]), *ratios])
    header = ["Workload", *versions, "ceiling", *args.peers, "Lead", "Of ceiling"]
    show(f"Steps per second on {CORES} cores", header, rows)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
