"""`pipeline collector`, `pipeline worker` and `pipeline enricher`."""

import importlib.util
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import pipeline as pl

insecure_option = click.option(
    "--insecure", is_flag=True, help="No authentication or encryption on tcp."
)


def load_spec(name: str) -> pl.Spec:
    """`module:name` or `file.py:name`. A file can import its neighbours, as a script could."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise click.BadParameter(
            f"{name!r} must be module:name or file.py:name.", param_hint="SPEC"
        )
    try:
        if source.endswith(".py"):
            if not Path(source).is_file():
                raise click.BadParameter(f"There is no file {source}.", param_hint="SPEC")
            sys.path.insert(0, str(Path(source).resolve().parent))
            found = vars(_import_file(Path(source)))
        else:
            sys.path.insert(0, os.getcwd())
            found = vars(importlib.import_module(source))
    except click.ClickException:
        raise
    except Exception:
        raise click.ClickException(f"Loading {source} failed.\n{traceback.format_exc()}") from None
    spec = found.get(attribute)
    if not isinstance(spec, pl.Spec):
        specs = [key for key, value in found.items() if isinstance(value, pl.Spec)]
        hint = f"Its specs are: {', '.join(specs)}." if specs else "It defines none."
        raise click.BadParameter(
            f"{source} has no pl.Spec named {attribute!r}. {hint}", param_hint="SPEC"
        )
    return spec


def _import_file(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location("_pipeline_spec", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _command(many: bool = False) -> Callable[[Callable[..., None]], click.Command]:
    """SPEC is module:name or file.py:name. Start the processes in any order. They serve one learner
    after another, and exit when a stream reaches its total_steps.
    """
    about = "ipc://PATH or tcp://HOST:PORT." + " Repeat it to bind several." * many
    endpoint = click.option("--endpoint", required=True, multiple=many, help=about)
    command = click.command(epilog=_command.__doc__)
    return lambda function: command(click.argument("spec")(endpoint(insecure_option(function))))


def _run(component: Any, **options: Any) -> None:
    """SIGTERM unwinds like Ctrl-C, which closes environments and removes the socket file."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        component.run(**options)
    except KeyboardInterrupt:
        sys.exit(130)


@_command(many=True)
def collector(spec: str, endpoint: tuple[str, ...], insecure: bool) -> None:
    """Run the collector, which binds the endpoint."""
    _run(pl.Collector(load_spec(spec), *endpoint, insecure=insecure))


@_command()
@click.option(
    "--slot", type=click.IntRange(0), help="Replace this worker. By default, take a vacant slot."
)
def worker(spec: str, endpoint: str, insecure: bool, slot: int | None) -> None:
    """Run one worker."""
    _run(pl.Worker(load_spec(spec), endpoint, insecure=insecure), slot=slot)


@_command()
def enricher(spec: str, endpoint: str, insecure: bool) -> None:
    """Run one enricher."""
    _run(pl.Enricher(load_spec(spec), endpoint, insecure=insecure))
