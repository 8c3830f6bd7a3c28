"""Calling a policy on a batch of observations, and checking what it returns."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.vector.utils import batch_space

from pipeline.data.blocks import aligned_supply
from pipeline.data.part import ACTION, STATE
from pipeline.data.schema import Columns, Leaf, Schema, as_array, check_names, conform, leaves_of
from pipeline.data.spaces import schema_of
from pipeline.data.tensors import CPU
from pipeline.data.tree import Path, flatten, named_like, rename, show, unflatten
from pipeline.policy.versions import LoadedPolicy

_DRAWN_AT_ONCE = 2**12  # numbers


def actor_for(loaded: LoadedPolicy, action_space: Space[Any], width: int) -> "Actor":
    kind = RecurrentActor if hasattr(loaded.policy, "initial_state") else Actor
    return (_RandomActor if loaded.policy is None else kind)(loaded, action_space, width)


class Actor:
    """Acts for `width` environments, once it has been `reset`."""

    #: The columns that it adds beside the policy's own.
    _stored: tuple[str, ...] = ()

    def __init__(self, loaded: LoadedPolicy, action_space: Space[Any], width: int) -> None:
        self._call, self._device, self._width = loaded.call, loaded.device, width
        self._policy, self._action_space = loaded.policy, action_space
        self._actions = {
            path: Leaf(dtype, (width, *shape))
            for path, (dtype, shape) in schema_of(action_space, "action").items()
        }
        self._owner = f"the action space of {width} environments"
        self._no_gradients = torch.inference_mode()
        self._extras: Schema | None = None
        check_names(info := loaded.spec.info or (), "info", self._stored)
        self._taken = (*self._stored, *info)

    def reset(self, seed: int) -> None:
        """All environments start afresh."""

    def act(self, obs: Columns) -> tuple[Columns, Columns]:
        """The actions, and one step of every other column. The policy may change `obs`."""
        inputs = to_tensors(obs, self._device)
        with self._no_gradients:
            output = self._call(inputs)
        if type(output) is torch.Tensor and self._extras == {}:
            return _conform(output, ACTION, self._actions, self._owner), {}
        return self._checked(*output) if self._is_pair(output) else self._checked(output, {})

    def _is_pair(self, output: Any) -> bool:
        """Whether it is `(action, extras)`. The action of a Tuple(..., Dict) space looks alike."""
        if not (isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], dict)):
            return False
        return len(self._actions) == 1 or flatten(output, ACTION).keys() != self._actions.keys()

    def _checked(self, action: Any, extras: dict[str, Any]) -> tuple[Columns, Columns]:
        if self._extras is None:
            check_names(extras, "The policy", self._taken)
            self._extras = leaves_of({p: self._batch(x, p) for p, x in flatten(extras).items()})
        columns = {}
        if extras or self._extras:
            columns = _conform(extras, (), self._extras, "its first call")
        return _conform(action, ACTION, self._actions, self._owner), columns

    def _batch(self, value: Any, path: Path) -> np.ndarray:
        array = as_array(value, path)
        if array.shape[:1] != (self._width,):
            raise ValueError(
                f"The policy's {show(path)} has shape {array.shape}, but its first axis must be "
                f"the batch of {self._width}."
            )
        return array


class _RandomActor(Actor):
    def reset(self, seed: int) -> None:
        self._drawn = self._draw(seed)

    def act(self, obs: Columns) -> tuple[Columns, Columns]:
        return next(self._drawn), {}

    def _draw(self, seed: int) -> Iterator[Columns]:
        """Many steps at a time, as a call to `sample` takes as long as several cheap steps."""
        size = sum(math.prod(leaf.shape) for leaf in self._actions.values())
        steps = max(1, _DRAWN_AT_ONCE // max(1, size))
        space = batch_space(self._action_space, steps * self._width)
        space.seed(seed)
        while True:
            drawn = flatten(space.sample(), ACTION)
            columns = [
                drawn[path].astype(dtype).reshape(steps, *shape)
                for path, (dtype, shape) in self._actions.items()
            ]
            for step in zip(*columns, strict=True):
                yield dict(zip(self._actions, step, strict=True))


class RecurrentActor(Actor):
    """Also keeps the policy's state for each environment."""

    _stored = ("state", "next_state")

    def reset(self, seed: int) -> None:
        self._check_axes()
        self._state = {path: array.copy() for path, array in self._initial_state().items()}
        self._states = leaves_of(self._state)
        self._leaves = [
            (path, rename(path, "next_state"), aligned_supply(x.shape, x.dtype))
            for path, x in self._state.items()
        ]

    def act(self, obs: Columns) -> tuple[Columns, Columns]:
        copies = {}
        for path, _, supply in self._leaves:
            copy = copies[path] = next(supply)
            copy[...] = self._state[path]
        inputs, state = to_tensors(obs, self._device), to_tensors(copies, self._device)
        with self._no_gradients:
            output = self._call(inputs, named_like(self._initial, state))
        if not (isinstance(output, tuple) and len(output) == 3 and isinstance(output[1], dict)):
            raise TypeError("A policy with initial_state must return (action, extras, state).")

        actions, columns = self._checked(output[0], output[1])
        after = _conform(_as_tree(output[2]), STATE, self._states, "initial_state")
        for path, next_path, _ in self._leaves:
            columns[path], columns[next_path] = self._state[path], after[path]
            self._state[path] = after[path].copy()
        return actions, columns

    def forget(self, ended: np.ndarray) -> None:
        """Gives the environments in this mask the initial state."""
        if len(rows := ended.nonzero()[0]):
            for path, initial in self._initial_state().items():
                self._state[path][rows] = initial.take(rows, 0)

    def _check_axes(self) -> None:
        """An LSTM's state is [layers, batch, ...], and it may have as many layers as the batch."""
        n = self._width
        if n > 1 and any(x.shape[1:2] == (n,) for x in self._initial_state().values()):
            with self._no_gradients:
                larger = flatten(_as_tree(self._policy.initial_state(n + 1)), STATE)
            if wrong := [path for path, x in larger.items() if np.shape(x)[:2] == (n, n + 1)]:
                raise ValueError(f"The batch must be the first axis of {show(wrong[0])}.")

    def _initial_state(self) -> Columns:
        with self._no_gradients:
            self._initial = _as_tree(self._policy.initial_state(self._width))
        state = flatten(self._initial, STATE)
        return {path: self._batch(value, path) for path, value in state.items()}


def _conform(tree: Any, root: Path, schema: Schema, owner: str) -> Columns:
    if type(tree) is torch.Tensor:  # the usual case needs no more than a glance
        try:
            array = tree.numpy()
            if (array.dtype, array.shape) == schema[root]:
                return {root: array}
        except (LookupError, RuntimeError, TypeError):
            pass
    values = flatten(tree, root)
    if values.keys() != schema.keys():
        raise ValueError(
            f"The policy returned {', '.join(map(show, values)) or 'no extras'}, but {owner} "
            f"has {', '.join(map(show, schema)) or 'none'}. "
            "A policy returns `action` or `(action, extras)`, where extras is a dict with the "
            "same keys every time."
        )
    try:
        return {path: conform(values[path], leaf, path, owner) for path, leaf in schema.items()}
    except ValueError as error:
        raise ValueError(f"The policy's {error}") from None


def to_tensors(columns: Columns, device: torch.device) -> Any:
    """One tree of tensors, from columns that share a root such as "obs"."""
    tensors = {}
    for path, array in columns.items():
        tensor = torch.from_numpy(array)
        tensors[path] = tensor if device == CPU else tensor.to(device)
        if len(path) == 1:
            return tensors[path]
    return unflatten(tensors, depth=1)


def _as_tree(state: Any) -> Any:
    return tuple(state) if isinstance(state, list) else state
