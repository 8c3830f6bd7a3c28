"""The kernels of running normalization. Only a learner needs them, so workers do not load numba."""

import numpy as np

from pipeline.data.kernel import kernel


@kernel
def absorb(rows: np.ndarray, count: int, moments: np.ndarray, limit: float) -> bool:
    """Adds `[n, width]` rows to the `[2, width]` mean and variance of `count` earlier ones.

    This is Chan et al.'s pairwise update, in double precision. Returns whether all fit `limit`.
    """
    n, width = rows.shape
    mean, squares = np.zeros(width), np.zeros(width)
    for i in range(n):
        for j in range(width):
            mean[j] += rows[i, j]
    for j in range(width):
        mean[j] /= n
    for i in range(n):
        for j in range(width):
            squares[j] += (rows[i, j] - mean[j]) ** 2
    share, fit = n / (count + n), True
    for j in range(width):
        shift = mean[j] - moments[0, j]
        moments[0, j] += shift * share
        moments[1, j] = (moments[1, j] + shift**2 * share) * (1 - share) + squares[j] / n * share
        fit &= abs(moments[0, j]) <= limit and moments[1, j] <= limit
    return fit


@kernel
def returns(
    reward: np.ndarray, ended: np.ndarray, valid: np.ndarray, gamma: float, running: np.ndarray
) -> np.ndarray:
    """The discounted return so far, at each valid row. `running` carries it to the next chunk."""
    found, n = np.empty(reward.size), 0
    for t in range(reward.shape[0]):
        for e in range(reward.shape[1]):
            found[n] = so_far = running[e] + reward[t, e]
            running[e] = gamma * so_far if valid[t, e] and not ended[t, e] else 0.0
            n += valid[t, e]
    return found[:n]
