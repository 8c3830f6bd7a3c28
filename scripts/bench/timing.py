"""How every benchmark measures and reports."""

import statistics
import time
from collections.abc import Callable, Iterable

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


def microseconds(calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """The median time of each call. They take turns, so that all meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(5):
        for name, call in calls.items():
            per_second = rate(lambda call=call: (call(), 1)[1], seconds / 5, warm_up=seconds / 25)
            times[name].append(1e6 / per_second)
    return {name: statistics.median(values) for name, values in times.items()}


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
