"""What particular kinds of vector env need, for their experience to be right."""

from contextlib import closing
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import Wrapper
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from pipeline.data.part import OBS
from pipeline.data.schema import as_array
from pipeline.data.tree import flatten

_TRIALS = 8  # one step may leave an observation as a reset would make it


class _KeepLastObservation(Wrapper[Any, Any, Any, Any]):
    """Gymnasium's `final_obs` is no copy, so a reset into the same array would spoil it."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs = deepcopy(obs)
        return obs, reward, terminated, truncated, info


def _bits(obs: Any) -> list[bytes]:
    return [as_array(leaf, path).tobytes() for path, leaf in flatten(obs, OBS).items()]


def protect_last_observations(env: Any) -> None:
    if isinstance(env, SyncVectorEnv):
        env.envs[:] = map(_KeepLastObservation, env.envs)
    elif isinstance(env, AsyncVectorEnv):  # its environments are out of reach, so try a twin
        with closing(env.env_fns[0]()) as twin:
            for _ in range(_TRIALS):
                twin.reset()
                last = twin.step(twin.action_space.sample())[0]
                before = _bits(last)
                twin.reset()
                if _bits(last) != before:
                    raise ValueError(
                        "reset changes the array that step returned, so in same-step mode "
                        "AsyncVectorEnv spoils every episode's last observation. Return a copy "
                        "from step, or use another autoreset_mode."
                    )


class PoolSeeder:
    """EnvPool takes a seed only when it is built."""

    def __init__(self, pool: Any) -> None:
        self._config = dict(pool.config)
        self._own_seed = self._config["seed"] + sum(self._config.get("env_seed", ()))
        if "env_seed" in self._config:  # which would overrule `seed`
            self._config["env_seed"] = []

    def seeded(self, env: Any, seed: int) -> Any:
        """`env` with a new pool inside any wrappers."""
        old, config = env.unwrapped, self._config | {"seed": (seed + self._own_seed) % 2**30}
        old.close()
        new = type(old)(type(old.spec)(type(old.spec).gen_config(**config)))
        vars(new).update({key: x for key, x in vars(old).items() if key.startswith("_render")})
        if (wrapper := env) is old:
            return new
        while wrapper.env is not old:
            wrapper = wrapper.env
        wrapper.env = new
        return env


class AtariGames:
    """ale-py can flag an end and play on, and does not say that it was built to."""

    def __init__(self) -> None:
        self._starts: Any = -1

    def check(self, info: dict[str, Any], restarted: np.ndarray) -> None:
        """Call it at each step, with the environments that should have been reset in it."""
        before, self._starts = self._starts, info["frame_number"] - info["episode_frame_number"]
        if (restarted & (self._starts == before)).any():
            raise ValueError(
                "An Atari game went on after its episode had ended, as it does with "
                "life_loss_info. Use episodic_life, or add `lives` to info."
            )
