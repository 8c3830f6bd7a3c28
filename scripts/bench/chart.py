"""Draws docs/performance.png from the JSON that collect.py writes: chart.py RATES.json OUT.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

TITLES = {
    "cartpole": "CartPole, 64 envs",
    "cheetah": "HalfCheetah, 32 envs",
    "images": "4 x 84 x 84 images, 32 envs",
}
NAMES = {"ours": "pipeline", "ceiling": "bare loop, no storage"}
COLOURS = {"ours": "#1769c4", "ceiling": "#d5d5d5"}

results = json.loads(Path(sys.argv[1]).read_text())
figure = Figure(figsize=(10, 2.6), layout="constrained")
for axes, (workload, title) in zip(figure.subplots(1, 3, sharey=True), TITLES.items(), strict=True):
    rates = results[workload]
    names = sorted(rates, key=results["cartpole"].get)
    labels, colours = [NAMES.get(n, n) for n in names], [COLOURS.get(n, "#8d8d8d") for n in names]
    axes.bar_label(
        axes.barh(labels, [rates[n] / 1e3 for n in names], color=colours), fmt="%.0f", padding=3
    )
    axes.set(title=title, xticks=[], xmargin=0.15)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
figure.supxlabel("thousand steps per second, through a policy into a replay buffer", fontsize=10)
figure.savefig(sys.argv[2], dpi=130)
