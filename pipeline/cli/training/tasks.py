"""From an environment's id to a task, with the way out when that fails."""

import difflib
import importlib
import os
import sys
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import batch_space

from pipeline.learners.common import Task

_EPISODE_LIMIT = 10_000  # where the environment has none, so that evaluation ends
_ATARI_STACK = 4


def find_task(env_id: str) -> Task:
    """Raises `ValueError` with a suggestion, or with the extra to install."""
    if ":" in env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for a module of the user's that registers the id
    try:
        env = make(env_id)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise ValueError(_missing(env_id, error)) from None
    except gym.error.Error as error:
        names = {name.lower(): name for name in gym.registry}
        close = [names[match] for match in difflib.get_close_matches(env_id.lower(), names, 1)]
        hint = f"Did you mean {close[0]}?" if close else str(error)
        raise ValueError(f"Unknown environment {env_id!r}. {hint}") from None
    with closing(env):
        stack = _ATARI_STACK if env_id.startswith("ALE/") else None
        observations = batch_space(env.observation_space, stack) if stack else env.observation_space
        return Task(partial(make, env_id), observations, env.action_space, stack)


def make(env_id: str, **options: Any) -> gym.Env[Any, Any]:
    """Atari games get the standard preprocessing."""
    if env_id.startswith("ALE/"):
        ale = importlib.import_module("ale_py")
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
        return gym.wrappers.AtariPreprocessing(gym.make(env_id, frameskip=1, **options))
    env = gym.make(env_id, disable_env_checker=True, **options)
    limited = env.spec and env.spec.max_episode_steps
    return env if limited else gym.wrappers.TimeLimit(env, _EPISODE_LIMIT)


def _missing(env_id: str, error: Exception) -> str:
    known = gym.registry.get(env_id)
    source = str(known.entry_point) if known else env_id
    for sign, extra in (("ALE/", "atari"), ("mujoco", "mujoco"), ("box2d", "box2d")):
        if sign in source:
            install = f'{sys.executable} -m pip install ".[{extra}]"'
            return f'{env_id} needs the "{extra}" extra. In your clone, run: {install}'
    return f"{env_id} cannot be loaded: {error}"
