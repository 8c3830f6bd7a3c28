"""What all environment adapters share: spaces, and the checks of what crosses them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from pipeline.data.schema import Columns, Leaf, Schema, as_array, conform
from pipeline.data.spaces import leaf_spaces, schema_of
from pipeline.data.tensors import aligned
from pipeline.data.tree import Path, show, unflatten
from pipeline.policy.pulse import ENV, Pulse
from pipeline.policy.versions import Settings, configure
from pipeline.worker.tape import Tape


class Envs(ABC):
    """`width` columns of experience. Observations come back as fresh `[width, ...]` arrays."""

    #: Columns for each environment.
    agents = 1

    def __init__(
        self,
        envs: list[Any],
        width: int,
        observation_space: Space[Any],
        action_space: Space[Any],
        info: Mapping[str, Any],
        pulse: Pulse,
    ) -> None:
        self.envs, self.width, self.pulse = envs, width, pulse
        self.action_space = action_space
        self.obs_schema: Schema = schema_of(observation_space, "obs")
        self._action_spaces = leaf_spaces(action_space, ("action",))
        self._info = {key: as_array(default, (key,)) for key, default in info.items()}

    @abstractmethod
    def reset(self, seeds: list[int]) -> Columns:
        """Starts fresh episodes everywhere, given a seed for each column."""

    @abstractmethod
    def step(self, actions: Columns, tape: Tape, t: int) -> Columns:
        """Writes row t's rewards, flags and info, and returns the next row's observations."""

    def finished(self, tape: Tape, t: int) -> np.ndarray:
        """For each environment, whether step t ended its episode."""
        return tape.done(t)

    def configure(self, settings: Settings) -> None:
        for i, env in enumerate(self.envs):
            self.pulse.cells[ENV] = i
            configure(find_method(env, "configure"), settings)
        self.pulse.cells[ENV] = 0

    def render(self) -> Any:
        """A picture of the first environment."""
        return self.envs[0].render()

    def _blank(self) -> Columns:
        return {path: aligned((self.width, *shape), dtype) for path, (dtype, shape) in self.obs_schema.items()}

    def _leaves(self, obs: Any, batch: tuple[int, ...] = ()) -> Columns:
        """An observation's arrays, checked against its space."""
        return {
            path: conform(_pick(obs, path), Leaf(leaf.dtype, batch + leaf.shape) if batch else leaf, path)
            for path, leaf in self.obs_schema.items()
        }

    def _put(self, batch: Columns, e: int, obs: Any) -> None:
        for path, array in self._leaves(obs).items():
            batch[path][e] = array

    def _blank_info(self) -> Columns:
        return {(key,): np.repeat(default[None], self.width, 0) for key, default in self._info.items()}

    def _put_info(self, batch: Columns, e: int, info: Mapping[str, Any]) -> None:
        for key, default in self._info.items():
            if key in info:
                like = Leaf(default.dtype, default.shape)
                batch[(key,)][e] = conform(info[key], like, ("info", key), "its default")

    def _legal(self, actions: Columns) -> Columns:
        """Copies for the environments: a Box's are clipped, and others must lie in their space."""
        legal = {}
        for path, space in self._action_spaces.items():
            action = actions[path]
            if isinstance(space, spaces.Box):
                legal[path] = np.minimum(np.maximum(action, space.low), space.high)
                continue
            if isinstance(space, spaces.Discrete):
                inside = space.start <= action.min() and action.max() - space.start < space.n
            elif isinstance(space, spaces.MultiDiscrete):
                inside = ((space.start <= action) & (action - space.start < space.nvec)).all()
            else:
                inside = action.min() >= 0 and action.max() <= 1
            if not inside:
                raise ValueError(
                    f"The policy's {show(path)} runs from {action.min()} to {action.max()}, "
                    f"which is outside {space}."
                )
            legal[path] = action.copy()
        return legal

    def _each(self, actions: Columns) -> Any:
        """One action for each column. Discrete ones are Python ints, which environments check fastest."""
        rows = {
            path: array.tolist() if isinstance(self._action_spaces[path], spaces.Discrete) else array
            for path, array in self._legal(actions).items()
        }
        if ("action",) in rows:
            return rows[("action",)]
        return [unflatten(dict(zip(rows, row, strict=True)), 1) for row in zip(*rows.values(), strict=True)]


def find_method(env: Any, name: str) -> Callable[..., Any] | None:
    """The outermost method of that name in a stack of wrappers."""
    while env is not None:
        if callable(method := getattr(env, name, None)):
            return method  # type: ignore[no-any-return]
        env = vars(env).get("env") if hasattr(env, "__dict__") else None
    return None


def _pick(obs: Any, path: Path) -> Any:
    try:
        for key in path[1:]:
            obs = obs[key]
    except (LookupError, TypeError):
        raise ValueError(f"The observation lacks {show(path)}, which its space has.") from None
    return obs
