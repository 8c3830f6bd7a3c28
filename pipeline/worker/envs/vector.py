"""One vector env as a worker's engine, in any of Gymnasium's three autoreset modes."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from pipeline.data.part import REWARD, TERMINATED, TRUNCATED, VALID
from pipeline.data.schema import Columns, as_array
from pipeline.policy.pulse import Pulse
from pipeline.policy.versions import Settings, taken_by
from pipeline.worker.envs.base import Envs, configure_layers
from pipeline.worker.envs.engines import AtariGames, PoolSeeder, protect_last_observations
from pipeline.worker.tape import Tape


class VectorEnvs(Envs):
    def __init__(self, envs: list[Any], info: Mapping[str, Any], pulse: Pulse) -> None:
        if type(envs[0]) is DictInfoToList:  # all that it does is hide the form that is read here
            envs[0] = envs[0].env
        (env,) = envs
        spaces = env.single_observation_space, env.single_action_space
        super().__init__(envs, int(env.num_envs), *spaces, info, pulse)
        # ale-py writes its mode into a metadata dict that all vector envs share.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        if self._mode is AutoresetMode.SAME_STEP:
            protect_last_observations(env.unwrapped)
        self._sample_configure: Any = None
        engine, kind = env.unwrapped, type(env.unwrapped).__name__
        self._pool = PoolSeeder(engine) if kind.endswith("EnvPool") else None
        self._is_atari = kind == "AtariVectorEnv"
        if (self._pool and engine.is_async) or (self._is_atari and engine.batch_size < self.width):
            raise ValueError(
                "A vector env must step all its environments at once: omit batch_size."
            )

    def reset(self, seeds: list[int]) -> Columns:
        # Native envs take one seed, as a C int, and count up from it.
        native = not isinstance(self.envs[0].unwrapped, (SyncVectorEnv, AsyncVectorEnv))
        seed: Any = seeds[0] >> 2 if native else seeds
        if self._pool:
            self.envs[0], seed = self._pool.seeded(self.envs[0], seed), None
        self._resetting = np.zeros(self.width, np.bool_)
        self._games = AtariGames() if self._is_atari else None
        with self.pulse:
            return self._copy(self.envs[0].reset(seed=seed)[0])

    def step(self, actions: Columns, tape: Tape, t: int) -> Columns:
        env, legal = self.envs[0], self._batched(actions)
        with self.pulse:
            obs, reward, terminated, truncated, info = env.step(legal)
        batch = self._copy(obs)
        for path, values in ((REWARD, reward), (TERMINATED, terminated), (TRUNCATED, truncated)):
            tape.columns[path][t] = as_array(values, path).reshape(self.width)
        same_step = self._mode is AutoresetMode.SAME_STEP
        if self.infos:
            tape.write(t, self.infos.of_vector(info, tape.done(t) & same_step))
        if self._games and "frame_number" in info:
            self._games.check(info, tape.done(t) if same_step else self._resetting)

        if self._mode is AutoresetMode.NEXT_STEP:
            valid = np.logical_not(self._resetting, out=tape.columns[VALID][t])
            tape.columns[TERMINATED][t] &= valid
            tape.columns[TRUNCATED][t] &= valid
            self._resetting = tape.done(t)
            return batch

        done = tape.done(t)
        self.unbroken = not done.any()
        if self.unbroken:
            return batch
        (ended,) = done.nonzero()
        if same_step:
            if "final_obs" not in info:
                raise ValueError(
                    'In same-step mode, a vector env must give info["final_obs"], or the last '
                    "observation of each episode is lost. Build it in another autoreset mode."
                )
            last = self._blank()
            for e in ended.tolist():
                self._put(last, e, info["final_obs"][e])
            tape.cut(t, ended, last)
        else:
            tape.cut(t, ended, batch)
            with self.pulse:
                obs = env.reset(options={"reset_mask": done})[0]
            for path, array in self._copy(obs).items():
                batch[path][ended] = array[ended]
        return batch

    def _configure(self, settings: Settings) -> set[str]:
        taken = super()._configure(settings)
        inner = self.envs[0].unwrapped
        if isinstance(inner, SyncVectorEnv):
            for env in inner.envs:
                taken |= configure_layers(env, settings)
        elif isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", "configure")):
            if self._sample_configure is None:  # the real ones are in other processes
                with closing(inner.env_fns[0]()) as sample:
                    self._sample_configure = sample.get_wrapper_attr("configure")
            if theirs := taken_by(self._sample_configure, settings):
                inner.call("configure", **theirs)
                taken |= theirs.keys()
        return taken

    def render(self) -> Any:
        pictures = super().render()
        return None if pictures is None else pictures[0]

    def _copy(self, obs: Any) -> Columns:
        batch = self._blank()
        self._put(batch, ..., obs, (self.width,))
        return batch
