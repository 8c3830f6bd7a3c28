"""PettingZoo parallel envs, with a column for each possible agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.data.blocks import aligned_copy
from pipeline.data.part import REWARD, VALID
from pipeline.data.schema import Columns, scalar
from pipeline.policy.pulse import CALLS, ENV, Pulse
from pipeline.worker.envs.base import Envs
from pipeline.worker.tape import Tape


class AgentEnvs(Envs):
    """An absent agent's rows are invalid. The policy sees some real observation there."""

    def __init__(self, envs: list[Any], info: Mapping[str, Any], pulse: Pulse) -> None:
        self._names = list(envs[0].possible_agents)
        self.agents = len(self._names)
        spaces = _spaces(envs[0], self._names[0])
        for env in envs:
            if list(env.possible_agents) != self._names:
                raise ValueError("Every environment must have the same possible_agents.")
            for name in self._names:
                if _spaces(env, name) != spaces:
                    raise ValueError(
                        f"Agent {name!r} has the spaces {_spaces(env, name)}, but the first "
                        f"has {spaces}. One policy needs equal spaces: pad them in a wrapper."
                    )
        super().__init__(envs, len(envs) * self.agents, *spaces, info, pulse)
        #: For each environment that is stepped, its agents' columns.
        self._columns = {
            i: {name: e for e, name in enumerate(self._names, i * self.agents)}
            for i in range(len(envs))
        }
        self._obs = self._blank()
        self._finished = np.zeros(len(envs), np.bool_)

    def reset(self, seeds: list[int]) -> Columns:
        with self.pulse:
            for i in range(len(self.envs)):
                self.pulse.cells[ENV] = i
                self._reset(i, seeds[i])
        return {path: aligned_copy(array) for path, array in self._obs.items()}

    def step(self, actions: Columns, tape: Tape, t: int) -> Columns:
        each, extras = self._each(actions), self.infos.blank() if self.infos else {}
        stored, valid = tape.columns[REWARD][t].data, tape.columns[VALID][t].data
        with self.pulse:
            for i, columns in self._columns.items():
                self.pulse.cells[ENV], env = i, self.envs[i]
                acting = {name: each[columns[name]] for name in env.agents}
                obs, rewards, terminated, truncated, info = env.step(dict(acting))
                live = set(env.agents)
                for name, e in columns.items():
                    if name not in acting:
                        valid[e] = False
                    else:
                        stored[e] = scalar(rewards[name])
                        if self.infos:
                            self.infos.put(extras, e, info.get(name, {}))
                        if terminated[name] or truncated[name] or name not in live:
                            cut_short = truncated[name] or not terminated[name]
                            self._put(self._obs, e, obs[name])
                            tape.end(t, e, terminated[name], cut_short, self._obs)
                    if name in live:
                        self._put(self._obs, e, obs[name])
                self._finished[i] = not env.agents
                if not env.agents:
                    self.pulse.cells[CALLS] += 2
                    self._reset(i, None)
        tape.write(t, extras)
        return {path: aligned_copy(array) for path, array in self._obs.items()}

    def finished(self, tape: Tape, t: int) -> np.ndarray:
        return self._finished

    def retire(self, env: int, obs: Columns) -> None:
        del self._columns[env]

    def _reset(self, i: int, seed: int | None) -> None:
        env = self.envs[i]
        obs, _ = env.reset(seed=seed)
        if not (live := set(env.agents)):
            raise ValueError("reset left the environment without agents.")
        for name, e in self._columns[i].items():
            self._put(self._obs, e, obs[name if name in live else env.agents[0]])


def _spaces(env: Any, name: Any) -> tuple[Any, Any]:
    return env.observation_space(name), env.action_space(name)
