"""The built-in enrichers."""

from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from pipeline.data.blocks import aligned, aligned_copy
from pipeline.data.checks import number, whole
from pipeline.data.chunk import Chunk
from pipeline.data.part import ACTION, REWARD, STATE, TERMINATED, TRUNCATED, VALID, Part
from pipeline.data.tensors import CPU
from pipeline.data.tree import named_like, rename
from pipeline.policy.actor import to_tensors
from pipeline.policy.references import networks_in, reachable

_NEAREST = 256  # objects, among which a policy's network is looked for at every chunk


@dataclass(frozen=True)
class GAE:
    """Adds `advantage` and `value_target`, from one call of `policy.value` for the whole chunk.

    If the policy has a method `scale_reward(reward)`, they are in the units that it returns.
    """

    gamma: float = 0.99
    lam: float = 0.95

    def __post_init__(self) -> None:
        number("gamma", self.gamma, 0, 1)
        number("lam", self.lam, 0, 1)

    def __call__(self, chunk: Chunk, policy: Any) -> dict[str, np.ndarray]:
        both = np.concatenate([self._estimate(part, policy) for part in chunk.parts], axis=2)
        return {"advantage": both[0], "value_target": both[1]}

    def _estimate(self, part: Part, policy: Any) -> np.ndarray:
        from pipeline.data.estimators import gae  # `GAE()` must not hold the start up for numba

        value, next_value = _evaluate(part, policy, "value")
        if value.shape[2] != 1:
            raise ValueError(f"policy.value must give one number per row, not {value.shape[2]}.")
        flags = part.columns[TERMINATED], _stops(part)
        reward = _reward(part, policy)
        both = gae(reward, value[..., 0], next_value[..., 0], *flags, self.gamma, self.lam)
        return np.where(part.columns[VALID], both, np.float32(0))


@dataclass(frozen=True)
class TDPriority:
    """Adds `priority`: |n-step return + discount * max Q(s[t + n]) - Q(s[t], a[t])|.

    `policy.q_values(obs)` gives a column of Q for each action, from `first_action` up. Near the end
    of an episode or of the chunk, the return takes the steps there are (Horgan et al., 2018,
    arXiv:1803.00933).
    """

    gamma: float = 0.99
    n_step: int = 1
    first_action: int = 0

    def __post_init__(self) -> None:
        number("gamma", self.gamma, 0, 1)
        object.__setattr__(self, "n_step", whole("n_step", self.n_step, 1))

    def __call__(self, chunk: Chunk, policy: Any) -> dict[str, np.ndarray]:
        return {"priority": np.hstack([self._errors(part, policy) for part in chunk.parts])}

    def _errors(self, part: Part, policy: Any) -> np.ndarray:
        q, next_q = _evaluate(part, policy, "q_values")
        action = part.columns.get(ACTION)
        if action is None or action.ndim != 2 or action.dtype.kind not in "iu":
            raise ValueError("TDPriority needs a Discrete action space.")
        taken = action.astype(np.int64) - self.first_action
        if taken.min() < 0 or taken.max() >= q.shape[2]:
            raise ValueError(
                f"policy.q_values gives {q.shape[2]} values from action {self.first_action}, but "
                f"the actions run from {action.min()} to {action.max()}. Check first_action."
            )
        reward, stops = _reward(part, policy), _stops(part)
        future = np.where(part.columns[TERMINATED], 0, next_q.max(2))
        one_step = reward + self.gamma * future
        target = one_step.copy()
        for _ in range(min(self.n_step, len(reward)) - 1):
            longer = reward[:-1] + self.gamma * target[1:]
            target[:-1] = np.where(stops[:-1], one_step[:-1], longer)
        error = np.abs(target - np.take_along_axis(q, taken[..., None], 2)[..., 0])
        return np.where(part.columns[VALID], error, 0).astype(np.float32)


def _stops(part: Part) -> np.ndarray:
    """[T, E] bool: the rows that the next row of the chunk does not continue."""
    columns = part.columns
    stops: np.ndarray = part.cut | columns[TERMINATED] | columns[TRUNCATED]
    stops[:-1] |= ~columns[VALID][1:]
    stops[-1] = True
    return stops


def _evaluate(part: Part, policy: Any, method: str) -> tuple[np.ndarray, np.ndarray]:
    """[T, E, n] twice: a method's outputs for `obs` and for `next_obs`, from a single call.

    Most rows' `next_obs` is the next row's `obs`, so only the others join the batch.
    """
    if not hasattr(policy, method):
        raise TypeError(
            f"This enricher calls policy.{method}(obs), but the policy has no such method."
        )
    size, width = part.cut.size, part.cut.shape[1]
    ends = np.flatnonzero(_stops(part) & part.columns[VALID] & ~part.columns[TERMINATED])
    obs, state = {}, {}
    for path in part.frames:
        dtype, shape = part.obs_leaf(path)
        obs[path] = aligned((size + len(ends), *shape), dtype)
        part.read_obs(path, obs[path][:size].reshape(*part.cut.shape, *shape))
        obs[path][size:] = part.next_obs_of(path, ends)
    for path, column in part.columns.items():
        if path[0] == "state" and hasattr(policy, "initial_state"):
            after = part.columns[rename(path, "next_state")].reshape(size, *column.shape[2:])
            state[path] = aligned_copy(np.concatenate([column.reshape(after.shape), after[ends]]))

    inputs = [to_tensors(tree, _device(policy)) for tree in (obs, state) if tree]
    with torch.inference_mode():
        if state and STATE not in state:
            inputs[1] = named_like(policy.initial_state(width), inputs[1])
        output = torch.as_tensor(getattr(policy, method)(*inputs))
    if output.shape[:1] != (size + len(ends),):
        raise ValueError(
            f"policy.{method} returned shape {tuple(output.shape)} for {size + len(ends)} rows."
        )
    outputs = output.float().numpy(force=True).reshape(len(output), -1)
    now = outputs[:size]
    following = np.concatenate([now[width:], now[:width]])
    following[ends] = outputs[size:]
    return now.reshape(*part.cut.shape, -1), following.reshape(*part.cut.shape, -1)


def _reward(part: Part, policy: Any) -> np.ndarray:
    reward = part.columns[REWARD]
    if not hasattr(policy, "scale_reward"):
        return reward
    scaled: torch.Tensor = policy.scale_reward(torch.tensor(reward, device=_device(policy)))
    return scaled.float().numpy(force=True)


def _device(policy: Any) -> torch.device:
    for network in networks_in(islice(reachable(policy), _NEAREST)):
        for tensor in chain(network.parameters(), network.buffers()):
            return tensor.device
    return CPU
