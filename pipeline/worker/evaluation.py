"""A worker's share of an evaluation: fixed quotas of episodes in environments of their own."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from pipeline.data.part import Part
from pipeline.data.schema import Columns
from pipeline.policy.enriching import enrich
from pipeline.policy.randomness import Use, seeds
from pipeline.policy.usercode import UserCode
from pipeline.policy.versions import Settings
from pipeline.wire.layout import allocate, size_of
from pipeline.wire.messages import ORIGIN, Job
from pipeline.worker.envs.base import Envs
from pipeline.worker.envs.build import open_envs
from pipeline.worker.film import filming
from pipeline.worker.played import Played
from pipeline.worker.runner import Runner
from pipeline.worker.tape import OUTCOMES

#: The most that is recorded before the rows that count are picked out.
_TAPE_STEPS, _TAPE_BYTES = 64, 2**25


def evaluate(
    code: UserCode, job: Job, seed: int, usual: Settings
) -> tuple[Columns, tuple[str, ...]]:
    """The job's episodes as one chunk, and the settings that had no effect.

    It ends by going back to the `usual` settings, as `configure` may change what training shares.
    """
    spec = code.spec
    with ExitStack() as stack:
        stack.enter_context(code.generators.seeded(*seeds(seed, Use.EVALUATING, job.worker)))
        stack.enter_context(code.aside())
        code.start_afresh()
        count = min(job.episodes, spec.envs_per_worker)
        envs = stack.enter_context(open_envs(spec, count, code.pulse, render=bool(job.video)))
        code.reseed(seed, Use.EVALUATING, (job.worker, 0))
        loaded = code.policy()
        envs.configure(code.settings)
        runner = Runner(envs, loaded, keep_extras=job.rows)
        runner.reset(seed, Use.EVALUATING, (job.worker, 0))
        video: Columns = {}
        with filming(envs, job.video, video) as film:
            part, origin = _play(runner, envs, job, film, spec.frame_stack)
        columns = part.to_wire() | {ORIGIN: origin} | video
        if job.rows:
            columns |= enrich(loaded, part, seed, 0)
        ignored = runner.ignored(code.settings)
        if (restored := code.settings | usual) != code.settings:
            envs.configure(restored)
            loaded.configure(restored)
        return columns, ignored


def _play(
    runner: Runner, envs: Envs, job: Job, film: Callable[[], None], frame_stack: int | None
) -> tuple[Part, np.ndarray]:
    """Each environment has a quota, as taking the first episodes to end would favour short ones."""
    count, played = envs.width // envs.agents, Played(envs.agents, frame_stack)
    remaining = job.episodes // count + (np.arange(count) < job.episodes % count)
    playing, length = remaining > 0, 1  # until the size of the policy's columns is known
    while playing.any():
        tape, steps = runner.begin(allocate(runner.layout(length))), []
        for t in range(length):
            if playing[0]:
                film()
            runner.step(tape, t)
            steps.append(playing)
            if not envs.unbroken:
                remaining -= playing & envs.finished(tape, t)
                for e in (playing & (remaining == 0)).nonzero()[0].tolist():
                    runner.retire(e)
                if not (playing := remaining > 0).any():
                    break
        part = runner.finish(tape, len(steps), job.worker)
        if not job.rows:
            outcomes = {path: x for path, x in part.columns.items() if path in OUTCOMES}
            part = Part(outcomes, {}, part.cut, {})
        played.add(part, np.array(steps), ~playing)
        length = max(1, min(_TAPE_STEPS, _TAPE_BYTES // size_of(runner.layout(1))))
    return played.join(job.worker)
