"""Calling a policy on a batch of observations, and checking what it returns."""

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
from pipeline.data.tree import Path, flatten, rename, show, unflatten
from pipeline.policy.versions import LoadedPolicy


class Actor:
    """Acts for `width` environments, and keeps a recurrent policy's state for each."""

    def __init__(
        self, loaded: LoadedPolicy, action_space: Space[Any], width: int, seed: int
    ) -> None:
        self._call, self._policy = loaded.call, loaded.policy
        self._device, self._width = loaded.device, width
        if self._policy is None:
            self._sampled = batch_space(action_space, width)
            self._sampled.seed(seed)
        self._actions = {
            path: Leaf(dtype, (width, *shape))
            for path, (dtype, shape) in schema_of(action_space, "action").items()
        }
        self._owner = f"the action space of {width} environments"
        self._no_gradients = torch.inference_mode()
        self._extras: Schema | None = None
        self.recurrent = hasattr(self._policy, "initial_state")
        stored, info = ("state", "next_state") if self.recurrent else (), loaded.spec.info or ()
        check_names(info, "info", stored)
        self._taken = (*stored, *info)
        initial = self._initial_state() if self.recurrent else {}
        self._state = {path: array.copy() for path, array in initial.items()}
        self._states = leaves_of(initial)
        self._state_leaves = [
            (path, rename(path, "next_state"), aligned_supply(x.shape, x.dtype))
            for path, x in self._state.items()
        ]

    def act(self, obs: Columns) -> tuple[Columns, Columns]:
        """The actions, and one step of every other column. The policy may change `obs`."""
        if self._policy is None:
            return self._conform(self._sampled.sample(), ACTION, self._actions, self._owner), {}
        inputs = [to_tensors(obs, self._device)]
        if self.recurrent:
            inputs.append(to_tensors(self._copy_of_state(), self._device))
        with self._no_gradients:
            output = self._call(*inputs)
        plain = type(output) is torch.Tensor and not self.recurrent
        action, extras, state = (output, {}, None) if plain else self._split(output)

        if self._extras is None:
            check_names(extras, "The policy", self._taken)
            self._extras = leaves_of({p: self._batch(x, p) for p, x in flatten(extras).items()})
        columns = {}
        if extras or self._extras:
            columns = self._conform(extras, (), self._extras, "its first call")
        if self.recurrent:
            after = self._conform(state, STATE, self._states, "initial_state")
            for path, next_path, _ in self._state_leaves:
                columns[path], columns[next_path] = self._state[path], after[path]
                self._state[path] = after[path].copy()
        return self._conform(action, ACTION, self._actions, self._owner), columns

    def forget(self, ended: np.ndarray) -> None:
        """Gives the environments in this mask the initial state."""
        if np.count_nonzero(ended):
            for path, initial in self._initial_state().items():
                self._state[path][ended] = initial[ended]

    def _copy_of_state(self) -> Columns:
        copies = {}
        for path, _, supply in self._state_leaves:
            copy = copies[path] = next(supply)
            copy[...] = self._state[path]
        return copies

    def _initial_state(self) -> Columns:
        with self._no_gradients:
            state = flatten(_as_tree(self._policy.initial_state(self._width)), STATE)
        return {path: self._batch(value, path) for path, value in state.items()}

    def _split(self, output: Any) -> tuple[Any, dict[str, Any], Any]:
        """The action, the extras and the state."""
        paired = isinstance(output, tuple) and len(output) > 1 and isinstance(output[1], dict)
        if self.recurrent:
            if not (paired and len(output) == 3):
                raise TypeError("A policy with initial_state must return (action, extras, state).")
            return output[0], output[1], _as_tree(output[2])
        if not (paired and len(output) == 2):
            return output, {}, None
        # The action of a Tuple(..., Dict) space looks like such a pair.
        if len(self._actions) > 1 and flatten(output, ACTION).keys() == self._actions.keys():
            return output, {}, None
        return output[0], output[1], None

    def _batch(self, value: Any, path: Path) -> np.ndarray:
        array = as_array(value, path)
        if array.shape[:1] != (self._width,):
            raise ValueError(
                f"The policy's {show(path)} has shape {array.shape}, but its first axis must be "
                f"the batch of {self._width}."
            )
        return array

    def _conform(self, tree: Any, root: Path, schema: Schema, owner: str) -> Columns:
        if type(tree) is torch.Tensor:  # the usual case needs no more than a glance
            array = as_array(tree, root)
            if (array.dtype, array.shape) == schema.get(root):
                return {root: array}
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
