"""Showing and recording a run's progress: a bar or plain lines, CSV, TensorBoard and a curve."""

import csv
import io
import math
import time
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column
from tensorboardX import SummaryWriter

from pipeline.replay.drafts import replacing

_LINE_SECONDS = 5.0


class Report:
    def __init__(self, folder: Path, title: str, start: int, total: int) -> None:
        self._folder, self._title, self._total = folder, title, total
        self._rows: list[dict[str, float]] = []
        if (folder / "metrics.csv").exists():  # rows after the checkpoint are about to be redone
            with open(folder / "metrics.csv", newline="", encoding="utf-8-sig") as file:
                rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
            self._rows = [row for row in rows if row["steps"] <= start]
        self._events = SummaryWriter(str(folder), purge_step=start + 1 if start else None)
        self._console, self._printed_at = Console(), -math.inf
        text = TextColumn("{task.description}", markup=False, table_column=Column())  # it may wrap
        columns = BarColumn(bar_width=None), text, TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._console, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("starting", total=total, completed=start)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        self._events.close()
        self.write_files()

    def add(self, row: dict[str, float]) -> None:
        self._rows.append(row)
        steps = int(row["steps"])
        for name, value in row.items():
            if name != "steps" and not math.isnan(value):
                self._events.add_scalar(name, value, steps)
        score = "-" if math.isnan(row["mean_return"]) else f"{row['mean_return']:,.1f}"
        speed = row["steps_per_second"]
        text = f"{steps:,} of {self._total:,} steps  return {score}  {speed:,.0f} steps/s"
        self._bar.update(self._task, completed=steps, description=text)
        if time.monotonic() - self._printed_at > _LINE_SECONDS or steps >= self._total:
            self._printed_at = time.monotonic()
            self._events.flush()
            self._write_table()
            if not self._console.is_terminal:
                print(text, flush=True)

    def write_files(self) -> None:
        if self._rows:
            self._write_table()
            self._draw_curve()

    def _write_table(self) -> None:
        names = dict.fromkeys(name for row in self._rows for name in row)
        writer = csv.DictWriter(text := io.StringIO(), names, lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: f"{x:.12g}" for name, x in row.items()} for row in self._rows)
        with replacing(self._folder / "metrics.csv") as file:
            file.write(text.getvalue().encode())

    def _draw_curve(self) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot(
            xlabel="environment steps", ylabel="mean return of the last 100 episodes"
        )
        axes.set_title(self._title, parse_math=False)
        axes.plot(*zip(*((row["steps"], row["mean_return"]) for row in self._rows), strict=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        with replacing(self._folder / "curve.png") as file:
            figure.savefig(file, format="png", dpi=120)
