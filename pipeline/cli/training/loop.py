"""The loop around every learner: start, report, checkpoint, evaluate."""

import math
import shlex
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

import pipeline as pl
from pipeline.cli.training.folder import Folder, Progress
from pipeline.cli.training.report import Report
from pipeline.cli.training.tasks import find_task
from pipeline.learners import LEARNERS
from pipeline.learners.common import Metrics, Settings

_EVAL_EPISODES = 20
_ROWS = 200  # of metrics in a run, unless that would leave the bar still for over...
_ROW_SECONDS = 2.0


class Training:
    """One sitting of a run: from its start or its last checkpoint, to its end or a Ctrl-C."""

    def __init__(
        self, env_id: str, algo: str, settings: Settings, device: torch.device, folder: Folder
    ) -> None:
        self._started = time.perf_counter()
        self._env_id, self._algo, self._settings, self._folder = env_id, algo, settings, folder
        self._task = find_task(env_id)
        torch.set_num_threads(settings.threads)
        torch.manual_seed(settings.seed)
        torch.backends.cudnn.deterministic = True
        self._learner = LEARNERS[algo](self._task, settings, device)

    def run(self, checkpoint_seconds: float) -> dict[str, Any] | None:
        """The result, or None if interrupted."""
        settings, folder, learner = self._settings, self._folder, self._learner
        with folder.held():
            self._before = folder.restore(learner)
            if self._before.steps >= settings.steps and (folder.path / "result.json").exists():
                raise ValueError(
                    f"This run has done its {self._before.steps:,} steps. Raise --steps to go on."
                )
            with self._open_pipeline() as pipe, _deferred_interrupt() as interrupted:
                resumed = f" from step {self._before.steps:,}" if self._before.steps else ""
                print(f"Training{resumed} in {folder.path}. For a live view:")
                print(f"{program()} top {pipe.endpoint}", flush=True)
                progress = self._before
                if progress.steps < settings.steps:
                    progress = self._train(pipe, checkpoint_seconds, interrupted)
                if interrupted.is_set():
                    return None
                score = pipe.evaluate(learner.policy, _EVAL_EPISODES, greedy=True).mean_return
            if math.isnan(score):
                raise ValueError("The trained policy scores NaN. If it diverged, lower --lr.")
            result = {"eval_return": score, "steps": progress.steps, "seconds": progress.seconds}
            folder.write_json("result.json", result)
            return result

    def _open_pipeline(self) -> pl.Pipeline:
        settings, seed = self._settings, self._settings.seed
        if self._before.steps:  # a resumed run must not replay the episodes that it began with
            seed = int(np.random.SeedSequence([seed, self._before.steps]).generate_state(1)[0])
            torch.manual_seed(seed)
        return pl.Pipeline(
            self._task.make,
            self._learner.policy,
            enrich=self._learner.enrich,
            frame_stack=self._task.frame_stack,
            total_steps=max(1, settings.steps - self._before.steps),
            seed=seed,
            workers=settings.workers,
            envs_per_worker=settings.envs_per_worker,
            horizon=settings.horizon,
            prefetch=settings.prefetch,
        )

    def _train(
        self, pipe: pl.Pipeline, checkpoint_seconds: float, interrupted: threading.Event
    ) -> Progress:
        settings, folder = self._settings, self._folder
        title = f"{self._algo.upper()} on {self._env_id}"
        updates = self._learner.train(pipe, lambda: self._progress(pipe).steps)
        reported = saved = self._before
        metrics: Metrics = {}
        with Report(folder.path, title, self._before.steps, settings.steps) as report:
            folder.describe(self._env_id, self._algo, settings)
            for metrics in updates:
                now = self._progress(pipe)
                due = now.steps - reported.steps >= settings.steps / _ROWS
                due |= now.seconds - reported.seconds > _ROW_SECONDS
                if due and reported.steps < now.steps < settings.steps:
                    report.add(self._row(pipe, metrics))
                    reported = now
                if interrupted.is_set():
                    break
                if now.seconds - saved.seconds > checkpoint_seconds:
                    folder.save(self._learner, now)
                    report.write_files()
                    saved = self._progress(pipe)
            if (now := self._progress(pipe)).steps > reported.steps:
                report.add(self._row(pipe, metrics))
            folder.save(self._learner, now)
        return now

    def _progress(self, pipe: pl.Pipeline) -> Progress:
        seconds = time.perf_counter() - self._started
        return Progress(self._before.steps + pipe.stats().steps, self._before.seconds + seconds)

    def _row(self, pipe: pl.Pipeline, metrics: Metrics) -> dict[str, float]:
        stats = pipe.stats()
        names = ("mean_return", "mean_length", "steps_per_second", "policy_lag")
        row = vars(self._progress(pipe)) | {name: getattr(stats, name) for name in names}
        return row | {name: value.detach().float().mean().item() for name, value in metrics.items()}


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets a flag, so that a checkpoint never holds half an update."""
    interrupted = threading.Event()

    def note(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    handlers = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield interrupted
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def program() -> str:
    """How to run this program from the user's shell."""
    return "pipeline" if shutil.which("pipeline") else f"{shlex.quote(sys.executable)} -m pipeline"
