"""`pipeline top`: a live view of a run, from the figures that the collector holds."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import click
import msgspec
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from pipeline.cli.components import insecure_option
from pipeline.wire.link import Link
from pipeline.wire.messages import Report, Stop

_SILENCE = 5.0
_REFRESH = 0.5
_TABLE_WIDTH = 56  # without its bars
_USES = {
    "environment": ("green", "█"),
    "policy": ("blue", "▓"),
    "enricher": ("magenta", "▒"),
    "waiting": ("bright_black", "·"),
}
_ADVICE = {
    "environment": "Raise workers if there are idle cores, or use a native vector env.",
    "policy": "Raise envs_per_worker, so that each call serves more, or set policy_device.",
    "enricher": "Raise enrichers if there are idle cores.",
    "learner": "Workers keep up. Lower epochs or samples_per_insert, or train on a GPU.",
}


@click.command()
@click.argument("endpoint")
@click.option("--json", "as_json", is_flag=True, help="Print the figures once, as JSON.")
@insecure_option
def top(endpoint: str, as_json: bool, insecure: bool) -> None:
    """Watch the run at ENDPOINT, which for a Pipeline is `pipe.endpoint`. It takes no permit."""
    console = Console()
    with Link(endpoint, "observer", {}, insecure) as link, suppress(KeyboardInterrupt):
        readings = _read(link)
        figures = next(readings, None)
        if figures is None:
            raise click.ClickException(f"No collector answers at {endpoint}.")
        if as_json:
            click.echo(msgspec.json.encode(figures))  # NaN and infinity become null
        elif not console.is_terminal:
            console.print(_view(endpoint, figures, console))
        else:
            with Live(console=console, auto_refresh=False) as live:
                for latest in chain([figures], readings):
                    live.update(_view(endpoint, latest, console), refresh=True)
            click.echo("The collector has gone.")


def _read(link: Link) -> Iterator[dict[str, Any]]:
    """Figures, until the run ends or the collector falls silent."""
    heard, asked = time.monotonic(), -math.inf
    while time.monotonic() - heard < _SILENCE:
        for message, _ in link.receive():
            if isinstance(message, Stop):
                return
            if isinstance(message, Report):
                heard = time.monotonic()
                advice = _ADVICE.get(str(message.figures.get("bottleneck")))
                yield message.figures | {"advice": advice}
        if link.welcomed and time.monotonic() - asked >= _REFRESH:
            asked = time.monotonic()
            link.send(Report())
        link.wait(_REFRESH / 2)


def _view(endpoint: str, figures: dict[str, Any], console: Console) -> Group:
    def show(name: str, form: str = ",.0f") -> str:
        value = figures.get(name)
        return format(value, form) if isinstance(value, (int, float)) and value == value else "-"

    lines = [
        Text.assemble((endpoint, "bold"), ("   Ctrl-C leaves" * console.is_terminal, "dim")),
        Text(
            f"{show('steps_per_second')} steps/s   {show('steps')} steps   "
            f"{show('episodes')} episodes   return {show('mean_return', ',.1f')}"
        ),
        Text(
            f"version {show('version')}   policy lag {show('policy_lag', '.1f')}   "
            f"permits {show('permits_in_use')}/{show('permits')}   restarts {show('restarts')}   "
            f"enrichers {show('enrichers')}   refused {show('refused')}"
        ),
    ]
    if not figures["learner_connected"]:
        lines.append(Text("No learner is connected.", style="yellow"))
    elif (age := time.time() - figures.get("time", math.inf)) > _SILENCE:
        lines.append(Text(f"The learner last took a chunk {age:.0f} s ago.", style="yellow"))
    elif figures["advice"]:
        verdict = (f"Bottleneck: {figures['bottleneck']}. ", "bold yellow")
        lines.append(Text.assemble(verdict, figures["advice"]))

    pids = figures["worker_pids"]
    shown = pids[: max(1, console.height - 12)] if console.is_terminal else pids
    more = [Text(f"and {len(pids) - len(shown)} more")] if len(shown) < len(pids) else []
    return Group(*lines, Text(), _workers(shown, figures.get("seconds", {}), console.width), *more)


def _workers(pids: list[int | None], seconds: dict[str, dict[str, float]], width: int) -> Table:
    """Each worker's split of its time. A narrow terminal gets no bars, and short headings."""
    bar = min(40, width - _TABLE_WIDTH - 4)
    table = Table("worker", "pid", box=None, padding=(0, 1, 0, 0))
    for name, (colour, shade) in _USES.items():
        table.add_column(Text(f"{shade} {name}" if bar > 9 else name[:4], colour), justify="right")
    table.add_column()
    for worker, pid in enumerate(pids):
        own = seconds.get(str(worker), {})
        shares = [own.get(name, 0) / (sum(own.values()) or 1) for name in _USES]
        pieces = zip(_USES.values(), shares, strict=True)
        drawn = Text.assemble(*((shade * round(bar * x), colour) for (colour, shade), x in pieces))
        table.add_row(
            str(worker),
            str(pid or "vacant"),
            *(f"{x:.0%}" for x in shares),
            drawn if bar > 9 else "",
        )
    return table
