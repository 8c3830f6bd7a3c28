"""A list of ordinary Gymnasium environments, stepped in one tight loop."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Env

from pipeline.data.part import REWARD
from pipeline.data.schema import Columns, scalar
from pipeline.policy.pulse import CALLS, ENV, Pulse
from pipeline.worker.envs.base import Envs
from pipeline.worker.tape import Tape


class SingleEnvs(Envs):
    def __init__(self, envs: list[Env[Any, Any]], info: Mapping[str, Any], pulse: Pulse) -> None:
        first = envs[0]
        super().__init__(envs, len(envs), first.observation_space, first.action_space, info, pulse)
        for i, env in enumerate(envs):
            if env.action_space != first.action_space:
                raise ValueError(f"env {i} acts in {env.action_space}, but env 0 in {first.action_space}.")
        self._steps = [env.step for env in envs]

    def reset(self, seeds: list[int]) -> Columns:
        batch = self._blank()
        with self.pulse:
            for e, env in enumerate(self.envs):
                self.pulse.cells[ENV] = e
                self._put(batch, e, _observation(env.reset(seed=seeds[e])))
        return batch

    def step(self, actions: Columns, tape: Tape, t: int) -> Columns:
        batch, infos, rewards = self._blank(), self._info and self._blank_info(), []
        # An observation that is one array, just as its space says, needs no call to check it.
        plain, ndarray, cells = batch.get(("obs",)), np.ndarray, self.pulse.cells
        dtype, shape = self.obs_schema.get(("obs",), (None, None))
        each = self._each(actions)
        with self.pulse:
            for e, step in enumerate(self._steps):
                cells[ENV] = e
                obs, reward, terminated, truncated, info = step(each[e])
                rewards.append(reward if isinstance(reward, float) else scalar(reward))
                if infos:
                    self._put_info(infos, e, info)
                if terminated or truncated:
                    tape.end(t, e, terminated, truncated, self._leaves(obs))
                    cells[CALLS] += 2
                    obs = self.envs[e].reset()[0]
                if type(obs) is ndarray and obs.shape == shape and obs.dtype is dtype:
                    plain[e] = obs  # type: ignore[index]
                else:
                    self._put(batch, e, obs)
        tape.columns[REWARD][t] = rewards
        if infos:
            tape.write(t, infos)
        return batch


def _observation(result: Any) -> Any:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError("reset must return (obs, info), as in Gymnasium.")
    return result[0]
