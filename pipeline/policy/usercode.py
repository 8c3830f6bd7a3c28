"""Running a spec's code in a worker or an enricher: its version, its place and its faults."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pipeline.data.spec import Spec
from pipeline.policy import context
from pipeline.policy.copying import Original
from pipeline.policy.generators import seedable_entropy
from pipeline.policy.pulse import RESTARTS, Pulse
from pipeline.policy.randomness import Use, seeds
from pipeline.policy.versions import LoadedPolicy, Settings, Snapshot

_PACKAGE = f"{Path(__file__).parents[1]}/"
_TRACEBACK_CHARS = 20_000
_FULL_REPORTS = 10  # with one answer; its header must stay small


class Outcome[T](NamedTuple):
    result: T | None
    #: The exceptions that were answered with a restart.
    restarts: tuple[str, ...]
    error: str | None


@contextmanager
def hosting(spec: Spec, role: str, pulse: Pulse | None) -> Iterator[Callable[[bool], "UserCode"]]:
    """Sets this process up for user code, and yields a maker of each run's `UserCode`."""
    torch.set_num_threads(1)
    watched, original = pulse or Pulse(), Original(spec)

    def new_run(first: bool) -> UserCode:
        if not first:
            watched.cells[RESTARTS] = 0
        return UserCode(original, role, watched)

    watching = nullcontext() if pulse else watched.self_watched(spec.step_timeout, role)
    with watching, seedable_entropy():
        yield new_run


class UserCode:
    def __init__(self, original: Original, role: str, pulse: Pulse) -> None:
        self.spec, self.pulse, self._original, self._role = original.spec, pulse, original, role
        self.generators = original.generators
        self._loaded: LoadedPolicy | None = None

    def receive(
        self,
        version: int,
        tensors: np.ndarray | None,
        settings: Settings,
        training: tuple[bool, ...],
    ) -> None:
        """Without `tensors`, the last ones stay."""
        flat = self._snapshot.tensors if tensors is None else torch.from_numpy(tensors)
        self.settings = settings
        self._snapshot: Snapshot = Snapshot(version, flat, settings, training)

    def policy(self) -> LoadedPolicy:
        """The copy of the policy that is in use, at the version last received."""
        # An enricher may go back to a version that lacks a setting, which `configure` cannot undo.
        if self._loaded is None or not self._loaded.configured <= self.settings.keys():
            self._loaded = LoadedPolicy(self._original)
        self._loaded.use()
        if self._loaded.version != self._snapshot.version:
            self._loaded.load(self._snapshot)
        return self._loaded

    def start_afresh(self) -> None:
        """Makes a new copy, which has the starting weights until `policy` is called.

        Build environments in between, as one may copy the policy to be its fixed opponent.
        """
        self._loaded = LoadedPolicy(self._original)

    def reseed(self, seed: int, use: Use, key: tuple[int, ...]) -> None:
        """Once environments are built, and before `configure` can seed a generator of its own."""
        self.generators.search_new_modules()
        self.generators.seed(*seeds(seed, Use.CONFIGURING, use, *key))

    @contextmanager
    def aside(self) -> Iterator[None]:
        """After the block, the present copy is in use again, and as it was."""
        lasting = self._loaded
        try:
            with self._original.weights.kept():
                yield
        finally:
            self._loaded = lasting

    def forget_policy(self) -> None:
        self._loaded = None

    def attempt[T](
        self,
        worker: int,
        work: Callable[[], T],
        recover: Callable[[], None],
        evaluating: bool = False,
    ) -> Outcome[T]:
        """Does `work` as `worker`. An exception leads to a restart or to the outcome's error."""
        spec, cells = self.spec, self.pulse.cells
        place = context.Context(worker, spec.workers, worker * spec.envs_per_worker, evaluating)
        restarts: tuple[str, ...] = ()
        while True:
            context.enter(place, self.pulse)
            try:
                return Outcome(work(), restarts, None)
            except Exception as error:
                report = self._describe(worker, error)
            recover()
            if spec.on_error == "raise":
                return Outcome(None, restarts, report)
            if cells[RESTARTS] >= spec.max_restarts:
                return Outcome(None, restarts, f"{report}\nmax_restarts is {spec.max_restarts}.")
            cells[RESTARTS] += 1
            restarts += (report if len(restarts) < _FULL_REPORTS else report[:100],)

    def _describe(self, worker: int, error: Exception) -> str:
        where = f"worker {worker}"
        if self._role == "enricher":
            where = f"an enricher, on a chunk of {where}"
        elif self.pulse.failed_env is not None:
            where += f", env {self.pulse.failed_env}"
        start = error.__traceback__  # the frames that lead to the user's code tell them nothing
        while start and start.tb_next and start.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            start = start.tb_next
        trace = "".join(traceback.format_exception(type(error), error, start))[-_TRACEBACK_CHARS:]
        text = f"{where}: {type(error).__name__}: {str(error)[:2000]}\n\nRemote {trace}"
        return text.encode(errors="backslashreplace").decode()
