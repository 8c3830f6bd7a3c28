"""Advantage estimators, as pure functions of time-major arrays or tensors."""

from typing import Any

import numpy as np
import torch

from pipeline.data.checks import number
from pipeline.data.kernel import kernel


def gae(
    reward: Any,
    value: Any,
    next_value: Any,
    terminated: Any,
    truncated: Any,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[Any, Any]:
    """Generalized advantage estimation (Schulman et al., 2015, arXiv:1506.02438).

        delta[t]     = reward[t] + gamma * next_value[t] * (not terminated[t]) - value[t]
        advantage[t] = delta[t] + gamma * lam * advantage[t + 1] * (episode goes on after t)

    `next_value[t]` is the value of step t's `next_obs`: at a truncation, of the true last
    observation. Returns `(advantage, value_target)`, of the kind and on the device of `value`.
    """
    steps = (reward, value, next_value, terminated, truncated)
    return _estimate(steps, None, gamma, lam, 1.0, 1.0)


def vtrace(
    reward: Any,
    value: Any,
    next_value: Any,
    terminated: Any,
    truncated: Any,
    log_ratio: Any,
    gamma: float = 0.99,
    lam: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
) -> tuple[Any, Any]:
    """V-trace (Espeholt et al., 2018, arXiv:1802.01561): GAE's recursion with clipped weights.

        rho[t], c[t] = min(rho_max, exp(log_ratio[t])), lam * min(c_max, exp(log_ratio[t]))
        target[t]    = value[t] + rho[t] * delta[t] + gamma * c[t] * (target - value)[t + 1]
        advantage[t] = rho[t] * (reward[t] + gamma * target[t + 1] - value[t])

    `log_ratio` is log pi(action) - log mu(action), for the learner's pi and the worker's mu. Where
    the episode or the arrays end, `next_value` stands in for the next target.
    """
    steps = (reward, value, next_value, terminated, truncated)
    return _estimate(steps, log_ratio, gamma, lam, float(rho_max), float(c_max))


_NAMES = ("reward", "value", "next_value", "terminated", "truncated", "log_ratio")


def _estimate(
    steps: tuple[Any, ...], log_ratio: Any, gamma: float, lam: float, rho_max: float, c_max: float
) -> tuple[Any, Any]:
    given = steps if log_ratio is None else (*steps, log_ratio)
    arrays = [_to_numpy(x) for x in given]
    shape = arrays[1].shape
    for name, array in zip(_NAMES, arrays, strict=False):
        if array.shape != shape or not shape:
            raise ValueError(
                f"{name} has shape {array.shape} and value has {shape}. "
                "All must have one shape, with time first."
            )
    real = np.float32 if arrays[1].dtype in (np.float32, np.float16) else np.float64
    rows = (shape[0], arrays[1].size // max(shape[0], 1))
    dtypes = (real, real, real, np.bool_, np.bool_, real)
    flat = [np.ascontiguousarray(x, t).reshape(rows) for x, t in zip(arrays, dtypes, strict=False)]
    ratio = None if log_ratio is None else np.exp(flat.pop())
    advantage, target = np.empty(shape, real), np.empty(shape, real)
    rates = (number("gamma", gamma, 0, 1), number("lam", lam, 0, 1), rho_max, c_max)
    _recurse(*flat, ratio, *rates, advantage.reshape(rows), target.reshape(rows))  # type: ignore[call-arg, arg-type]
    like = steps[1]
    if not isinstance(like, torch.Tensor):
        return advantage, target
    results = torch.from_numpy(advantage), torch.from_numpy(target)
    return results if like.is_cpu else (results[0].to(like.device), results[1].to(like.device))


def _to_numpy(x: Any) -> np.ndarray:
    if not isinstance(x, torch.Tensor):
        return np.asarray(x)
    return (x.float() if x.dtype is torch.bfloat16 else x).numpy(force=True)


@kernel
def _recurse(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    ratio: np.ndarray | None,
    gamma: float,
    lam: float,
    rho_max: float,
    c_max: float,
    advantage: np.ndarray,
    target: np.ndarray,
) -> None:
    steps, width = reward.shape
    ahead = np.zeros(width)  # target - value, one step later
    for t in range(steps - 1, -1, -1):
        for e in range(width):
            # Choosing, not multiplying by a mask, keeps a NaN on its own side of an episode's end.
            after, later = next_value[t, e], ahead[e]
            delta = reward[t, e] + (0.0 if terminated[t, e] else gamma * after) - value[t, e]
            carried = 0.0 if terminated[t, e] | truncated[t, e] else gamma * later
            if ratio is None:
                excess = gain = delta + lam * carried
            else:
                rho = min(rho_max, ratio[t, e])
                excess = rho * delta + lam * min(c_max, ratio[t, e]) * carried
                gain = rho * (delta + carried)
            ahead[e] = excess
            advantage[t, e] = gain
            target[t, e] = value[t, e] + excess
