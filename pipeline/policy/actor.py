"""Calling a policy on a batch of observations, and checking what it returns."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.vector.utils import batch_space

from pipeline.data.part import ACTION
from pipeline.data.schema import Columns, Leaf, Schema, as_array, check_names, conform
from pipeline.data.spaces import schema_of
from pipeline.data.tensors import CPU, aligned_supply
from pipeline.data.tree import flatten, rename, show, unflatten
from pipeline.policy.versions import LoadedPolicy

_STATE = ("state", "next_state")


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
        stored, info = _STATE if self.recurrent else (), loaded.spec.info or ()
        check_names(info, "info", stored)
        self._taken = (*stored, *info)
        self._state = self._initial_state() if self.recurrent else {}
        self._states = {path: Leaf(x.dtype, x.shape) for path, x in self._state.items()}
        self._supplies = {path: aligned_supply(x.shape, x.dtype) for path, x in self._state.items()}

    def act(self, obs: Columns) -> tuple[Columns, Columns]:
        """The actions, and one step of every other column. The policy may change `obs`."""
        if self._policy is None:
            return self._conform(flatten(self._sampled.sample(), ("action",)), self._actions), {}
        inputs = [to_tensors(obs, self._device)]
        if self.recurrent:
            inputs.append(to_tensors(self._copy_of_state(), self._device))
        with self._no_gradients:
            output = self._call(*inputs)
        if type(output) is torch.Tensor and self._extras == {} and not self.recurrent:
            action = output.numpy(force=True)  # the usual case needs no more than a glance
            if (action.dtype, action.shape) == self._actions.get(ACTION):
                return {ACTION: action}, {}
        action, extras, state = self._split(output)

        columns = flatten(extras) if extras else {}
        if self._extras is None:
            check_names(extras, "The policy", self._taken)
            self._extras = {path: self._leaf(value, path) for path, value in columns.items()}
        if columns or self._extras:
            columns = self._conform(columns, self._extras, "its first call")
        if self.recurrent:
            after = self._conform(_flatten_state(state), self._states, "initial_state")
            for path, array in after.items():
                columns[path], self._state[path] = self._state[path], array.copy()
                columns[rename(path, "next_state")] = array
        return self._conform(flatten(action, ACTION), self._actions, self._owner), columns

    def forget(self, ended: np.ndarray) -> None:
        """Gives the environments in this mask the initial state."""
        if np.count_nonzero(ended):
            for path, initial in self._initial_state().items():
                self._state[path][ended] = initial[ended]

    def _copy_of_state(self) -> Columns:
        copies = {}
        for path, array in self._state.items():
            copies[path] = next(self._supplies[path])
            copies[path][...] = array
        return copies

    def _initial_state(self) -> Columns:
        with torch.inference_mode():
            state = _flatten_state(self._policy.initial_state(self._width))
        for path, value in state.items():
            self._leaf(value, path)
        return {path: as_array(value, path).copy() for path, value in state.items()}

    def _split(self, output: Any) -> tuple[Any, dict[str, Any], Any]:
        if self.recurrent:
            if not (isinstance(output, tuple) and len(output) == 3 and isinstance(output[1], dict)):
                raise TypeError("A policy with initial_state must return (action, extras, state).")
            return output
        paired = isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], dict)
        # The action of a Tuple(..., Dict) space looks like such a pair.
        if paired and (
            len(self._actions) == 1 or flatten(output, ("action",)).keys() != self._actions.keys()
        ):
            return output[0], output[1], None
        return output, {}, None

    def _leaf(self, value: Any, path: tuple[str | int, ...]) -> Leaf:
        array = as_array(value, path)
        if array.shape[:1] != (self._width,):
            raise ValueError(
                f"The policy's {show(path)} has shape {array.shape}, but its first axis must be "
                f"the batch of {self._width}."
            )
        return Leaf(array.dtype, array.shape)

    def _conform(self, values: dict[Any, Any], schema: Schema, owner: str = "its space") -> Columns:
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
        tensors[path] = (
            torch.from_numpy(array) if device == CPU else torch.from_numpy(array).to(device)
        )
        if len(path) == 1:
            return tensors[path]
    return unflatten(tensors, depth=1)


def _flatten_state(state: Any) -> dict[Any, Any]:
    return flatten(tuple(state) if isinstance(state, list) else state, ("state",))
