"""`pipeline top`: a live view of a run, from the figures that the collector holds."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from pipeline.cli.components import insecure_option
from pipeline.wire.link import Link
from pipeline.wire.messages import Report, Stop

_SILENCE = 5.0
_REFRESH = 0.5
_BAR = 30
_COLOURS = {
    "environment": "green",
    "policy": "blue",
    "enricher": "magenta",
    "waiting": "bright_black",
}
_SHADES = {"environment": "█", "policy": "▓", "enricher": "▒", "waiting": "·"}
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
            click.echo(
                json.dumps(
                    {
                        k: None if v != v or v in (math.inf, -math.inf) else v
                        for k, v in figures.items()
                    }
                )
            )
        elif not console.is_terminal:
            console.print(_view(endpoint, figures, rows=None))
        else:
            with Live(
                _view(endpoint, figures, console.height - 10), console=console, auto_refresh=False
            ) as live:
                for figures in readings:
                    live.update(_view(endpoint, figures, console.height - 10), refresh=True)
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
                yield message.figures | {
                    "advice": _ADVICE.get(str(message.figures.get("bottleneck")))
                }
        if link.welcomed and time.monotonic() - asked >= _REFRESH:
            asked = time.monotonic()
            link.send(Report())
        link.wait(_REFRESH / 2)


def _view(endpoint: str, figures: dict[str, Any], rows: int | None) -> Group:
    def show(name: str, form: str = ",.0f") -> str:
        value = figures.get(name)
        return format(value, form) if isinstance(value, (int, float)) and value == value else "-"

    lines = [
        Text(endpoint, style="bold"),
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
        lines.append(
            Text.assemble(
                (f"Bottleneck: {figures['bottleneck']}. ", "bold yellow"), figures["advice"]
            )
        )

    table = Table("worker", "pid", "", box=None, padding=(0, 1), pad_edge=False)
    for name, colour in _COLOURS.items():
        table.add_column(Text(name, style=colour), justify="right")
    pids = figures["worker_pids"]
    for worker, pid in enumerate(pids[: rows and max(1, rows)]):
        seconds = figures.get("seconds", {}).get(str(worker), {})
        total = sum(seconds.values())
        shares = {name: seconds.get(name, 0) / total if total else 0 for name in _COLOURS}
        bar = Text.assemble(
            *((_SHADES[k] * round(_BAR * share), _COLOURS[k]) for k, share in shares.items())
        )
        table.add_row(
            str(worker), str(pid or "vacant"), bar, *(f"{share:.0%}" for share in shares.values())
        )
    hidden = len(pids) - table.row_count
    return Group(*lines, Text(), table, *([Text(f"and {hidden} more")] if hidden else []))
