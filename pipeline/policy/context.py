"""Lets user code ask where it is running."""

from dataclasses import dataclass, replace

from pipeline.policy.pulse import ENV, Pulse


@dataclass(frozen=True)
class Context:
    """Where user code is running. Outside a run, it is the first environment of a lone worker."""

    #: In an enricher, the worker that made the chunk.
    worker: int = 0
    workers: int = 1
    #: Counted across workers. For a policy or a vector env, which serve several, it is the first.
    env_index: int = 0
    evaluating: bool = False


_place = Context()
_pulse: Pulse | None = None


def context() -> Context:
    """The `worker`, `workers`, `env_index` and `evaluating` of the calling code."""
    env = _pulse.cells[ENV] if _pulse else 0
    return replace(_place, env_index=_place.env_index + env) if env else _place


def enter(place: Context, pulse: Pulse) -> None:
    global _place, _pulse
    _place, _pulse = place, pulse
    pulse.cells[ENV], pulse.failed_env = 0, None
