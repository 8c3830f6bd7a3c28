"""What all environment adapters share: spaces, and the checks of what crosses them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from pipeline.data.blocks import aligned_supply
from pipeline.data.part import ACTION
from pipeline.data.schema import Columns, Leaf, Schema, assignable, conform
from pipeline.data.spaces import leaf_spaces, schema_of
from pipeline.data.tree import show, unflatten, unzip
from pipeline.policy.pulse import ENV, Pulse
from pipeline.policy.versions import Settings, configure
from pipeline.worker.envs.infos import Infos
from pipeline.worker.tape import Tape


class Envs(ABC):
    """`width` columns of experience. Observations come back as fresh `[width, ...]` arrays."""

    #: Columns for each environment.
    agents = 1
    #: Whether the last step is known to have ended no episode and left no row invalid.
    unbroken = False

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
        self._obs_leaves = [
            (path, path[1:], *leaf, assignable(leaf)) for path, leaf in self.obs_schema.items()
        ]
        self._action_spaces = leaf_spaces(action_space, ("action",))
        self._supplies = [
            (path, aligned_supply((width, *shape), dtype))
            for path, (dtype, shape) in self.obs_schema.items()
        ]
        self._settings: Settings = {}
        #: The settings that some environment has taken.
        self.configured: set[str] = set()
        self.infos = Infos(info, width) if info else None

    @abstractmethod
    def reset(self, seeds: list[int]) -> Columns:
        """Starts fresh episodes everywhere, given a seed for each column."""

    @abstractmethod
    def step(self, actions: Columns, tape: Tape, t: int) -> Columns:
        """Writes row t's rewards, flags and info, and returns the next row's observations."""

    def finished(self, tape: Tape, t: int) -> np.ndarray:
        """For each environment, whether step t ended its episode."""
        return tape.done(t)

    def retire(self, env: int, obs: Columns) -> None:  # noqa: B027 (a vector env cannot)
        """Stops stepping an environment. The policy goes on seeing its part of `obs`."""

    def configure(self, settings: Settings) -> None:
        """Passes settings on, if one is new or if one that is taken has changed."""
        old = self._settings
        if settings.keys() - old.keys() or any(settings[x] != old[x] for x in self.configured):
            with self.pulse:
                self.configured, self._settings = self._configure(settings), settings

    def _configure(self, settings: Settings) -> set[str]:
        taken = set()
        for i, env in enumerate(self.envs):
            self.pulse.cells[ENV] = i
            taken |= configure_layers(env, settings)
        return taken

    def render(self) -> Any:
        """A picture of the first environment."""
        return self.envs[0].render()

    def check_actions(self, columns: Columns) -> None:
        """Refuses actions outside a discrete space, which an environment may not notice."""
        for path, space in self._action_spaces.items():
            action = columns[path]
            if not _contains(space, action):
                raise ValueError(
                    f"The policy's {show(path)} runs from {action.min()} to {action.max()}, "
                    f"which is outside {space}."
                )

    def _blank(self) -> Columns:
        batch = {}
        for path, supply in self._supplies:
            batch[path] = next(supply)
        return batch

    def _put(
        self, batch: Columns, where: Any, obs: Any, leading: tuple[int, ...] = (), only: Any = None
    ) -> None:
        """Copies an observation into `batch` at an index, if it fits its space.

        It copies all `_obs_leaves`, or `only` those.
        """
        for path, keys, dtype, shape, fitting in only or self._obs_leaves:
            x, shape = obs, leading + shape
            try:
                for key in keys:
                    x = x[key]
            except (LookupError, TypeError):
                raise ValueError(
                    f"The observation lacks {show(path)}, which its space has."
                ) from None
            if type(x) is np.ndarray:
                fits = x.shape == shape and (x.dtype is dtype or x.dtype in fitting)
            else:
                fits = not shape and type(x) in fitting
            if not fits:
                x = conform(x, Leaf(dtype, shape), path)
            try:
                batch[path][where] = x
            except OverflowError:
                raise ValueError(f"{show(path)} holds {x}, but its space says {dtype}.") from None

    def _batched(self, actions: Columns) -> Any:
        """A vector env's action."""
        return unflatten(
            {path: _for_env(self._action_spaces[path], x) for path, x in actions.items()}, 1
        )

    def _each(self, actions: Columns) -> Any:
        """One action for each column."""
        if ACTION in actions:
            return _for_env(self.action_space, actions[ACTION])
        return unzip(self._batched(actions), iter)


def _contains(space: Space[Any], action: np.ndarray) -> bool:
    """Whether all these actions are legal. Those of a Box are clipped, so they always are."""
    if isinstance(space, spaces.Discrete):
        least, most = action.item(action.argmin()), action.item(action.argmax())  # `min` is slower
        return bool(int(space.start) <= least and most < int(space.start) + int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return bool(((space.start <= action) & (action - space.start < space.nvec)).all())
    return isinstance(space, spaces.Box) or bool(action.min() >= 0 and action.max() <= 1)


def _for_env(space: Space[Any], action: np.ndarray) -> np.ndarray:
    """A copy, which the environment may change. A Box's is clipped."""
    if isinstance(space, spaces.Box):
        return np.asarray(np.minimum(np.maximum(action, space.low), space.high))
    return action.copy()


def configure_layers(env: Any, settings: Settings) -> set[str]:
    """Calls each `configure` in a stack of wrappers. The outermost has the last word."""
    methods: list[Callable[..., Any]] = []
    while env is not None:
        if callable(method := getattr(env, "configure", None)) and method not in methods:
            methods.append(method)
        own = getattr(env, "__dict__", {})
        env = own.get("env", own.get("aec_env"))  # the second is PettingZoo's `aec_to_parallel`'s
    return {name for method in reversed(methods) for name in configure(method, settings)}
