"""How every benchmark measures and reports."""

import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial

import psutil
from rich.console import Console
from rich.table import Table


def rate(advance: Callable[[], float], seconds: float, warm_up: float = 1.0) -> float:
    """Units per second, where `advance` does some work and says how many units it was."""
    advance()
    start = time.perf_counter()
    while time.perf_counter() - start < min(warm_up, seconds):
        advance()
    units, start = 0.0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        units += advance()
    return units / (time.perf_counter() - start)


def take_turns(turns: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The mean of each one's rates. A machine's speed drifts, so turns should be short and many."""
    rates = [[turn() for turn in turns.values()] for _ in range(rounds)]
    return dict(zip(turns, map(statistics.fmean, zip(*rates, strict=True)), strict=True))


def turn_of_processes(advance: Callable[[], float], seconds: float) -> float:
    """The rate of one whose child processes run ahead.

    What they made before the turn goes in the warm-up, and the turn lasts until they rest again.
    """
    result = rate(advance, seconds, warm_up=seconds / 2)
    children, before = psutil.Process().children(recursive=True), -1.0
    while (used := sum(sum(child.cpu_times()[:2]) for child in children)) > before + 0.015:
        before = used
        time.sleep(0.04)
    return result


def microseconds(calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """The time of each call, over turns of 20 ms."""
    turns = {
        name: partial(rate, lambda call=call: (call(), 1)[1], 0.02, warm_up=0.01)
        for name, call in calls.items()
    }
    rates = take_turns(turns, max(1, round(seconds / 0.02)))
    return {name: 1e6 / per_second for name, per_second in rates.items()}


def figure(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def show(title: str, header: Iterable[str], rows: Iterable[Iterable[float | str | None]]) -> None:
    """Prints a table that can be pasted into Markdown."""
    from rich.box import MARKDOWN

    table = Table(*header, title=title, box=MARKDOWN)
    for row in rows:
        table.add_row(*map(figure, row))
    Console(width=200).print(table)
