"""Building a worker's environments, and choosing their adapter."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym

from pipeline.data.spec import Spec
from pipeline.policy.pulse import ENV, Pulse
from pipeline.worker.envs.agents import AgentEnvs
from pipeline.worker.envs.base import Envs
from pipeline.worker.envs.single import SingleEnvs
from pipeline.worker.envs.vector import VectorEnvs

log = logging.getLogger("pipeline")
#: By id, the innermost environments that are open, for training or for an evaluation.
_in_use: dict[int, Any] = {}


@contextmanager
def open_envs(spec: Spec, count: int, pulse: Pulse, render: bool = False) -> Iterator[Envs]:
    """`count` environments, or one vector env. Each is closed once, whatever happens."""
    envs: list[Any] = []
    own: list[int] = []
    try:
        for i in range(count):
            with pulse.building(i):
                env = _make(spec, render and i == 0)
            if _in_use.keys() & (cores := _cores(env)):
                raise ValueError(
                    "env returned an environment that is already in use, or a wrapper of it. "
                    "Build a new one in each call, as in `lambda: gym.make(...)`."
                )
            envs.append(env)
            _in_use.update(cores)
            own += cores
            if isinstance(env, gym.vector.VectorEnv):
                break
        yield _adapter(envs[0])(envs, spec.info or {}, pulse)
    finally:
        for key in own:
            del _in_use[key]
        for i, env in enumerate(envs):
            _close(env, i, pulse)


def _make(spec: Spec, render: bool) -> Any:
    if not isinstance(spec.env, str):
        return spec.env()
    # Gymnasium's checker looks at the first step; the adapters check every one.
    options: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
    return gym.make(spec.env, disable_env_checker=True, **options)


def _cores(env: Any) -> dict[int, Any]:
    core = getattr(env, "unwrapped", env)
    inside = core.envs if isinstance(core, gym.vector.SyncVectorEnv) else [core]
    cores = {id(x): x for x in (getattr(each, "unwrapped", each) for each in inside)}
    if len(cores) < len(inside):
        raise ValueError("Each of a SyncVectorEnv's makers must build a new environment.")
    return cores


def _adapter(env: Any) -> type[SingleEnvs | VectorEnvs | AgentEnvs]:
    if isinstance(env, gym.vector.VectorEnv):
        return VectorEnvs
    if hasattr(env, "agent_iter"):
        raise TypeError("This PettingZoo env takes turns (AEC). Build its parallel_env instead.")
    if hasattr(env, "possible_agents"):
        return AgentEnvs
    if all(hasattr(env, name) for name in ("observation_space", "action_space", "reset", "step")):
        return SingleEnvs
    raise TypeError(f"env returned {env!r:.80}, which is not an Env, a VectorEnv or a ParallelEnv.")


def _close(env: Any, i: int, pulse: Pulse) -> None:
    try:
        with pulse:
            pulse.cells[ENV] = i
            if hasattr(env, "close"):
                env.close()
    except Exception:
        log.exception("Closing env %d failed.", i)
