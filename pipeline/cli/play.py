"""`pipeline play`."""

from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

import pipeline as pl
from pipeline.cli.training.folder import Folder
from pipeline.cli.training.tasks import find_task
from pipeline.learners import LEARNERS


@click.command(context_settings={"show_default": True})
@click.argument("path", metavar="DIR", type=click.Path(True, file_okay=False, path_type=Path))
@click.option("--episodes", default=10, type=click.IntRange(1), help="How many to play.")
@click.option("--seed", default=1, type=click.IntRange(0), help="Chooses the episodes.")
@click.option(
    "--video", type=click.Path(dir_okay=False, path_type=Path), help="An .mp4 or .gif to write."
)
def play(path: Path, episodes: int, seed: int, video: Path | None) -> None:
    """Evaluate the policy that `pipeline train` saved in DIR, acting greedily."""
    folder = Folder(path)
    env_id, algo, saved = folder.description()
    task, learner = find_task(env_id), LEARNERS[algo]
    policy = learner(task, learner.settings_type(**saved), torch.device("cpu")).policy
    policy.load_state_dict(folder.load("policy.pt"))
    make = task.make
    if video is not None:
        make = partial(make, render_mode="rgb_array")
        try:
            make().close()
        except TypeError as error:
            raise ValueError(f"{env_id} cannot be filmed: {error}") from None
    # With one environment, a video shows every episode.
    sizes: dict[str, Any] = {"workers": 1, "envs_per_worker": 1} if video else {}
    with pl.Pipeline(make, policy, frame_stack=task.frame_stack, seed=seed, **sizes) as pipe:
        stats = pipe.evaluate(policy, episodes, video=video, greedy=True)
    click.echo(
        f"mean return {stats.mean_return:,.1f} and length {stats.mean_length:,.1f} "
        f"over {stats.episodes} episodes"
    )
