"""A list of ordinary Gymnasium environments, stepped in one tight loop."""

import operator
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import Env, Wrapper
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from pipeline.data.part import OBS, REWARD
from pipeline.data.schema import Columns, scalar
from pipeline.data.tree import unflatten
from pipeline.policy.pulse import CALLS, ENV, Pulse
from pipeline.policy.versions import Settings
from pipeline.worker.envs.base import Envs
from pipeline.worker.tape import Tape

_NEVER = 2**62
_NO_LIMIT = SimpleNamespace(_max_episode_steps=_NEVER)
_NUMBERS = frozenset({float, int, np.float32, np.float64})


class SingleEnvs(Envs):
    def __init__(self, envs: list[Env[Any, Any]], info: Mapping[str, Any], pulse: Pulse) -> None:
        first = envs[0]
        super().__init__(envs, len(envs), first.observation_space, first.action_space, info, pulse)
        for i, env in enumerate(envs):
            if env.action_space != first.action_space:
                raise ValueError(
                    f"env {i} acts in {env.action_space}, but env 0 in {first.action_space}."
                )
        self.envs = [_without_checkers(env) for env in envs]
        # An outermost TimeLimit is a count and a comparison, which the loop does without a call.
        limited = [_is_just(env, TimeLimit) for env in self.envs]
        self._steps = [
            (env.env if own else env).step for env, own in zip(self.envs, limited, strict=True)
        ]
        self._timers: list[Any] = [
            env if own else _NO_LIMIT for env, own in zip(self.envs, limited, strict=True)
        ]
        #: By the clock, when each episode began, and when it is to be truncated.
        self._clock, self._starts, self._deadlines = 0, [0] * self.width, [_NEVER] * self.width
        #: For an observation that is a vector, or those directly inside one: where each
        #: environment's lies in a flat batch. A memoryview checks and copies it in a third of
        #: NumPy's time.
        self._spans = {
            path: [slice(e * shape[0], (e + 1) * shape[0]) for e in range(self.width)]
            for path, (_, shape) in self.obs_schema.items()
            if len(shape) == 1 and len(path) <= 2
        }
        self._other_leaves = [leaf for leaf in self._obs_leaves if leaf[0] not in self._spans]

    def reset(self, seeds: list[int]) -> Columns:
        batch = self._blank()
        with self.pulse:
            for e, env in enumerate(self.envs):
                self.pulse.cells[ENV] = e
                self._put(batch, e, _observation(env.reset(seed=seeds[e])))
        self._starts = [self._clock] * self.width
        self._read_limits()
        return batch

    def step(self, actions: Columns, tape: Tape, t: int) -> Columns:
        batch, infos = self._blank(), self.infos
        extras = infos.blank() if infos else {}
        rewards = tape.columns[REWARD][t].data
        # An observation that is one array, just as its space says, needs no call to check it.
        plain, ndarray, spans = batch.get(OBS), np.ndarray, self._spans.get(OBS)
        vectors: Any = spans and batch[OBS].ravel().data
        inner: Any = plain is None and [
            (path[1], batch[path].ravel().data, each) for path, each in self._spans.items()
        ]
        dtype, shape = self.obs_schema.get(OBS, (None, None))
        each, deadlines, cells = self._each(actions), self._deadlines, self.pulse.cells
        now = self._clock = self._clock + 1
        self.unbroken = True
        with self.pulse:
            for e, step in enumerate(self._steps):
                cells[ENV] = e
                obs, reward, terminated, truncated, info = step(each[e])
                rewards[e] = reward if type(reward) in _NUMBERS else scalar(reward)
                if infos:
                    infos.put(extras, e, info)
                if terminated or truncated or deadlines[e] <= now:
                    self._put(batch, e, obs)
                    tape.end(t, e, terminated, truncated or deadlines[e] <= now, batch)
                    cells[CALLS] += 2
                    obs = self.envs[e].reset()[0]
                    self._starts[e], self.unbroken = now, False
                    deadlines[e] = now + self._timers[e]._max_episode_steps
                if spans:
                    try:
                        vectors[spans[e]] = obs
                    except (BufferError, TypeError, ValueError):
                        spans = None  # the others are probably alike, and exceptions are slow
                        self._put(batch, e, obs)
                elif inner:
                    try:
                        for key, flat, places in inner:
                            flat[places[e]] = obs[key]
                    except (BufferError, LookupError, TypeError, ValueError):
                        inner = None
                        self._put(batch, e, obs)
                    if self._other_leaves:
                        self._put(batch, e, obs, (), self._other_leaves)
                elif type(obs) is ndarray and obs.shape == shape and obs.dtype is dtype:
                    plain[e] = obs  # type: ignore[index]
                else:
                    self._put(batch, e, obs)
        if extras:
            tape.write(t, extras)
        return batch

    def retire(self, env: int, obs: Columns) -> None:
        last = unflatten({path: x[env].copy() for path, x in obs.items()}, 1)
        self._steps[env], self._deadlines[env] = lambda _: (last, 0.0, False, False, {}), _NEVER

    def _configure(self, settings: Settings) -> set[str]:
        taken = super()._configure(settings)
        self._read_limits()  # a curriculum may have changed them
        return taken

    def _read_limits(self) -> None:
        limits = (timer._max_episode_steps for timer in self._timers)
        self._deadlines = list(map(operator.add, self._starts, limits))


def _without_checkers(env: Any) -> Any:
    """Unhooks the wrappers that `gym.make` adds to catch what the loop here cannot get wrong."""
    if _is_just(env, OrderEnforcing, PassiveEnvChecker):
        return _without_checkers(env.env)
    if isinstance(env, Wrapper) and "env" in vars(env):
        env.env = _without_checkers(env.env)
    return env


def _is_just(env: Any, *kinds: type) -> bool:
    """One of these wrappers, on which no method has been replaced."""
    return type(env) in kinds and not any(map(callable, vars(env).values()))


def _observation(result: Any) -> Any:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError("reset must return (obs, info), as in Gymnasium.")
    return result[0]
