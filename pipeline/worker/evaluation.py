"""A worker's share of an evaluation: fixed quotas of episodes in environments of their own."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.data.part import VALID
from pipeline.data.schema import Columns
from pipeline.policy.enriching import enrich
from pipeline.policy.randomness import Use, own_random_state, seeds
from pipeline.policy.usercode import UserCode
from pipeline.wire.layout import allocate
from pipeline.wire.messages import VIDEO, Job
from pipeline.worker.envs.base import Envs
from pipeline.worker.envs.build import open_envs
from pipeline.worker.runner import Runner
from pipeline.worker.tape import OUTCOMES


def evaluate(code: UserCode, job: Job, seed: int) -> tuple[Columns, tuple[str, ...]]:
    """The job's episodes as one chunk, and the settings that had no effect.

    Each environment has a quota, because taking the first episodes to end would favour short ones.
    """
    spec = code.spec
    with ExitStack() as stack:
        (own,) = seeds(seed, Use.EVALUATING, job.worker)
        stack.enter_context(own_random_state(own, torch.device(spec.policy_device)))
        loaded = code.fresh_policy()
        count = min(job.episodes, spec.envs_per_worker)
        envs = stack.enter_context(open_envs(spec, count, code.pulse, render=bool(job.video)))
        envs.configure(code.settings)
        runner = Runner(envs, loaded, seed, Use.EVALUATING, (job.worker, 0))
        count = envs.width // envs.agents
        remaining = job.episodes // count + (np.arange(count) < job.episodes % count)

        video: Columns = {}
        with _filming(envs, job.video, video) as film:
            layout = runner.layout()
            tape, t, outcomes = runner.begin(allocate(layout)), 0, []
            while remaining.any():
                if t == tape.steps and job.rows:
                    tape.grow()
                elif t == tape.steps:  # observations are not wanted, so let them go
                    outcomes.append({path: tape.columns[path] for path in OUTCOMES})
                    tape, t = runner.begin(allocate(layout)), 0
                if remaining[0]:
                    film()
                runner.step(tape, t)
                active = remaining > 0
                remaining -= active & envs.finished(tape, t)
                tape.columns[VALID][t] &= np.repeat(active, envs.agents)
                t += 1

        part = runner.finish(tape, t, job.worker)
        if job.rows:
            columns = part.to_wire() | enrich(loaded, part, seed, 0)
        else:
            outcomes.append(part.to_wire())
            columns = {path: np.concatenate([some[path] for some in outcomes]) for path in OUTCOMES}
        return columns | video, runner.ignored(code.settings)


@contextmanager
def _filming(envs: Envs, suffix: str, result: Columns) -> Iterator[Callable[[], None]]:
    """Yields a call that adds a picture. The file's bytes travel to the learner as a column."""
    if not suffix:
        yield lambda: None
        return
    import imageio.v2 as imageio

    fps = getattr(envs.envs[0], "metadata", {}).get("render_fps") or 30
    options: dict[str, Any] = {"fps": fps, "macro_block_size": 2}
    if suffix == ".gif":
        options = {"duration": 1000 / fps, "loop": 0}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"video{suffix}")
        with imageio.get_writer(path, **options) as writer:

            def film() -> None:
                with envs.pulse:
                    picture = envs.render()
                if not isinstance(picture, np.ndarray):
                    raise ValueError(
                        'video= needs an environment built with render_mode="rgb_array".'
                    )
                writer.append_data(picture)

            yield film
        result[VIDEO] = np.fromfile(path, np.uint8)
