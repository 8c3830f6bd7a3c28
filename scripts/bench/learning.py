"""Trains with `pipeline train` on several seeds, one run at a time, and tabulates the returns.

python scripts/bench/learning.py Hopper-v5 --seeds 3 --steps 1000000 --prefetch 1

Other flags go to `pipeline train`. "Training" is the mean return of the last 100 episodes.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path


def train(flags: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pipeline", "train", *flags, "--out", folder]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if run.returncode:
            sys.exit(run.stderr)
        result = json.loads(Path(folder, "result.json").read_text())
        *_, last = csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines())
    return {
        "greedy": result["eval_return"],
        "training": float(last["mean_return"]),
        "seconds": result["seconds"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("env")
    parser.add_argument("--seeds", type=int, default=5)
    args, flags = parser.parse_known_args()
    runs = [train([args.env, *flags, "--seed", str(seed)]) for seed in range(args.seeds)]
    print(args.env, *flags)
    for name in runs[0]:
        values = [run[name] for run in runs]
        print(f"  {name:9} mean {statistics.mean(values):8.1f}  of", *(f"{x:.1f}" for x in values))


if __name__ == "__main__":
    main()
