"""Advantage estimators, as pure functions of time-major arrays or tensors."""

from typing import Any

import numpy as np
import torch

from pipeline.data.checks import number
from pipeline.data.intrinsics import zero_if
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
    if not (rho_max >= 0 and c_max >= 0):
        raise ValueError(f"rho_max and c_max must be at least 0, not {rho_max} and {c_max}.")
    return _estimate(steps, log_ratio, gamma, lam, float(rho_max), float(c_max))


_DTYPES = [[np.dtype(char) for char in chars] for chars in ("fff??f", "ddd??d")]
_NAMES = ("reward", "value", "next_value", "terminated", "truncated", "log_ratio")


def _estimate(
    steps: tuple[Any, ...], log_ratio: Any, gamma: float, lam: float, rho_max: float, c_max: float
) -> tuple[Any, Any]:
    like = steps[1]
    if as_tensors := isinstance(like, torch.Tensor):
        precise = like.dtype is torch.float64
    else:
        like = np.asarray(like)
        precise = like.dtype.char not in "ef"
    shape, dtypes, arrays = tuple(like.shape), _DTYPES[precise], []
    for i, x in enumerate(steps if log_ratio is None else (*steps, log_ratio)):
        try:
            x = np.asarray(x.numpy() if as_tensors else x, dtypes[i])
        except (AttributeError, RuntimeError, TypeError):  # it is of another kind, or needs moving
            x = torch.as_tensor(x).detach().cpu().double().numpy().astype(dtypes[i])
        if x.shape != shape or not shape:
            raise ValueError(
                f"{_NAMES[i]} has shape {x.shape} and value has {shape}. "
                "All must have one shape, with time first."
            )
        arrays.append(x.ravel())
    ratio = None if log_ratio is None else np.exp(arrays.pop())
    if not (type(gamma) is type(lam) is float and 0 <= gamma <= 1 and 0 <= lam <= 1):
        gamma, lam = number("gamma", gamma, 0, 1), number("lam", lam, 0, 1)
    rates = (gamma, lam, rho_max, c_max)
    advantage, target = np.empty(shape, dtypes[0]), np.empty(shape, dtypes[0])
    _recurse(tuple(arrays), ratio, rates, shape[0], advantage.ravel(), target.ravel())
    if not as_tensors:
        return advantage, target
    results = torch.from_numpy(advantage), torch.from_numpy(target)
    return results if like.is_cpu else (results[0].to(like.device), results[1].to(like.device))


@kernel
def _recurse(
    steps: Any, ratio: Any, rates: Any, length: int, advantage: np.ndarray, target: np.ndarray
) -> None:
    """In the arrays' own precision. Each step of all environments is a few vector operations."""
    reward, value, next_value, terminated, truncated = steps
    real = target.dtype.type
    gamma, lam, rho_max, c_max = real(rates[0]), real(rates[1]), real(rates[2]), real(rates[3])
    ahead = np.zeros(len(target) // max(1, length), target.dtype)  # target - value, one step later
    start = np.uint64(len(target))
    while start:  # inside a `for`, the inner loop would not be vectorized
        start -= np.uint64(len(ahead))
        for e in range(len(ahead)):
            i = start + np.uint64(e)
            over, now = terminated[i], value[i]
            delta = reward[i] + gamma * zero_if(over, next_value[i]) - now
            carried = gamma * zero_if(over | truncated[i], ahead[e])
            if ratio is None:
                excess = gain = delta + lam * carried
            else:
                rho = np.minimum(rho_max, ratio[i])
                excess = rho * delta + lam * np.minimum(c_max, ratio[i]) * carried
                gain = rho * (delta + carried)
            ahead[e], advantage[i], target[i] = excess, gain, now + excess
