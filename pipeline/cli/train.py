"""`pipeline train` and `pipeline play`."""

import shlex
import sys
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import click

from pipeline.cli.training import loop
from pipeline.cli.training.folder import Folder
from pipeline.cli.training.loop import LEARNERS, Training
from pipeline.data.checks import whole
from pipeline.data.tensors import usable_device


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _whole(text: str) -> int:
    """Also 1e6."""
    try:
        return int(text) if text.isdecimal() else whole("It", float(text), 0)
    except TypeError as error:
        raise ValueError(str(error)) from None


def _settings_as_flags(command: Callable[..., None]) -> Callable[..., None]:
    """One flag for each field of any learner's settings, with the defaults in its help."""
    owners: dict[str, dict[str, Field[Any]]] = {}
    for algo, learner in LEARNERS.items():
        for field in fields(learner.settings_type):
            owners.setdefault(field.name, {})[algo] = field
    for name, by_algo in reversed(owners.items()):
        first = next(iter(by_algo.values()))
        defaults = ", ".join(f"{algo}: {field.default}" for algo, field in by_algo.items())
        if (
            len(by_algo) == len(LEARNERS)
            and len({field.default for field in by_algo.values()}) == 1
        ):
            defaults = f"default: {first.default}"
        flag = f"{_flag(name)}/--no-{name}" if first.type is bool else _flag(name)
        help = f"{first.metadata['help']}  [{defaults}]"
        command = click.option(
            flag,
            name,
            type=_whole if first.type is int else first.type,
            metavar="INTEGER" if first.type is int else None,
            default=None,
            help=help,
        )(command)
    return command


@click.command()
@click.argument("env_id", required=False)
@click.option("--algo", type=click.Choice(list(LEARNERS)), help="The learner.  [default: ppo]")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="[default: a new folder in runs/]",
)
@click.option("--resume", is_flag=True, help="Continue the run in --out. Only --steps may change.")
@click.option("--device", default="cpu", show_default=True, help="Where to train.")
@click.option(
    "--checkpoint-every",
    default=300.0,
    type=click.FloatRange(0),
    show_default=True,
    help="In seconds.",
)
@_settings_as_flags
def train(
    env_id: str | None,
    algo: str | None,
    out: Path | None,
    resume: bool,
    device: str,
    checkpoint_every: float,
    **flags: Any,
) -> None:
    """Train a policy on the Gymnasium environment ENV_ID, such as CartPole-v1.

    For your own, give module:ID, where importing the module registers the id.

    Writes the policy, result.json, metrics and a learning curve. Ctrl-C saves a checkpoint.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    if resume:
        if out is None:
            raise click.UsageError("--resume needs --out: the folder of the run to continue.")
        folder = Folder(out)
        asked = {"env": env_id, "algo": algo, **given}
        env_id, algo, saved = folder.description()
        for name, value in {"env": env_id, "algo": algo, **saved}.items():
            if name != "steps" and asked.get(name) not in (None, value):
                raise click.UsageError(f"The run in {out} has {name} {value}, not {asked[name]}.")
        given = saved | given
    elif env_id is None:
        raise click.UsageError("Name an environment, as in: pipeline train CartPole-v1")
    else:
        algo = algo or "ppo"
        folder = Folder.fresh(out, env_id, algo)

    settings_type = LEARNERS[algo].settings_type
    if foreign := given.keys() - {field.name for field in fields(settings_type)}:
        raise click.UsageError(f"{_flag(min(foreign))} is not a setting of {algo}.")
    training = Training(env_id, algo, settings_type(**given), usable_device(device), folder)
    result = training.run(checkpoint_every)
    if result is None:
        click.echo(
            f"Saved. Go on: {loop.command()} train --resume --out {shlex.quote(str(folder.path))}"
        )
        sys.exit(130)
    click.echo(
        "eval_return {eval_return:,.1f} after {steps:,} steps and {seconds:,.1f} s".format(**result)
    )


@click.command()
@click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--episodes", default=10, type=click.IntRange(1), show_default=True, help="How many to play."
)
@click.option(
    "--seed", default=1, type=click.IntRange(0), show_default=True, help="Chooses the episodes."
)
@click.option(
    "--video", type=click.Path(dir_okay=False, path_type=Path), help="An .mp4 or .gif to write."
)
def play(folder: Path, episodes: int, seed: int, video: Path | None) -> None:
    """Evaluate the policy that `pipeline train` saved in DIR, acting greedily."""
    stats = loop.play(Folder(folder), episodes, seed, video)
    click.echo(
        f"mean return {stats.mean_return:,.1f} and length {stats.mean_length:,.1f} "
        f"over {stats.episodes} episodes"
    )
