"""`pipeline train`."""

import shlex
import sys
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import click

from pipeline.cli.training.folder import Folder
from pipeline.cli.training.loop import Training, program
from pipeline.data.checks import whole
from pipeline.data.tensors import usable_device
from pipeline.learners import LEARNERS


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _whole(text: str) -> int:
    """Also 1e6."""
    try:
        return int(text) if text.isdecimal() else whole("It", float(text), 0)
    except TypeError as error:
        raise ValueError(str(error)) from None


_WHOLE = {"type": _whole, "metavar": "INTEGER"}


def _settings_as_flags(command: Callable[..., None]) -> Callable[..., None]:
    """One flag for each field of any learner's settings, with the defaults in its help."""
    owners: dict[str, dict[str, Field[Any]]] = {}
    for algo, learner in LEARNERS.items():
        for field in fields(learner.settings_type):
            owners.setdefault(field.name, {})[algo] = field
    for name, by_algo in reversed(owners.items()):
        first = next(iter(by_algo.values()))
        defaults = ", ".join(f"{algo}: {field.default}" for algo, field in by_algo.items())
        values = [field.default for field in by_algo.values()]
        if values == [first.default] * len(LEARNERS):
            defaults = f"default: {first.default}"
        flag = f"{_flag(name)}/--no-{name}" if first.type is bool else _flag(name)
        help = f"{first.metadata['help']}  [{defaults}]"
        kind: Any = _WHOLE if first.type is int else {"type": first.type}
        command = click.option(flag, name, default=None, help=help, **kind)(command)
    return command


@click.command(context_settings={"show_default": True})
@click.argument("env_id", required=False)
@click.option("--algo", type=click.Choice(list(LEARNERS)), help="The learner.  [default: ppo]")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="[default: a new folder in runs/]",
)
@click.option("--resume", is_flag=True, help="Continue the run in --out. Only --steps may change.")
@click.option("--device", default="cpu", help="Where to train.")
@click.option("--checkpoint-every", default=300.0, type=click.FloatRange(0), help="In seconds.")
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
        where = shlex.quote(str(folder.path))
        click.echo(f"Saved. Go on: {program()} train --resume --out {where}")
        sys.exit(130)
    click.echo(
        "eval_return {eval_return:,.1f} after {steps:,} steps and {seconds:,.1f} s".format(**result)
    )
