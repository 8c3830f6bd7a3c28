"""Running normalization, as modules whose statistics travel with a policy's weights.

Only the learner calls `update`, so every process sees the same statistics at each version, and
chunks and buffers keep the raw values.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import nn

from pipeline.data.chunk import Chunk
from pipeline.data.part import REWARD, TERMINATED, TRUNCATED, VALID


class _Moments(nn.Module):
    """The count, mean and variance of everything seen (Chan et al.'s pairwise update)."""

    count: torch.Tensor
    mean: torch.Tensor
    var: torch.Tensor

    def __init__(self, shape: int | Sequence[int], clip: float) -> None:
        super().__init__()
        self.clip = clip
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("var", torch.ones(shape))

    @torch.no_grad()
    def _absorb(self, values: torch.Tensor) -> None:
        if values.shape[values.ndim - self.mean.ndim :] != self.mean.shape:
            raise ValueError(
                f"Rows of shape {tuple(self.mean.shape)} cannot come from {tuple(values.shape)}."
            )
        rows = values.reshape(-1, *self.mean.shape).cpu().double()
        if not len(rows):
            return
        if not rows.isfinite().all():
            raise ValueError("The values hold NaN or infinity, which would spoil the statistics.")
        var, mean = torch.var_mean(rows, dim=0, correction=0)
        share = len(rows) / (int(self.count) + len(rows))
        old_mean, old_var = self.mean.cpu().double(), self.var.cpu().double()
        shift = mean - old_mean
        self.var.copy_(old_var.lerp(var, share) + shift**2 * share * (1 - share))
        self.mean.copy_(old_mean + shift * share)
        self.count += len(rows)

    def _scale(self, centred: torch.Tensor) -> torch.Tensor:
        return (centred * (self.var + 1e-8).rsqrt()).clamp(-self.clip, self.clip)


class ObsNormalizer(_Moments):
    """Gives observations of this shape zero mean and unit variance, within `clip`."""

    def __init__(self, shape: int | Sequence[int], clip: float = 10.0) -> None:
        super().__init__(shape, clip)

    def update(self, obs: torch.Tensor) -> None:
        """Takes in a batch of raw observations."""
        self._absorb(obs)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self._scale(obs.to(self.mean.dtype) - self.mean)


class RewardScaler(_Moments):
    """Divides rewards by the deviation of the discounted return, within `clip`.

    Assign one to a policy's `scale_reward`, and `GAE` and `TDPriority` will use it.
    """

    def __init__(self, gamma: float = 0.99, clip: float = 10.0) -> None:
        super().__init__((), clip)
        self.gamma = gamma
        self._open: dict[int, tuple[Hashable, np.ndarray]] = {}

    def update(self, chunk: Chunk) -> None:
        """Takes in a chunk or a rollout. Give it each one, in order."""
        seen = []
        for part in chunk.parts:
            key, running = self._open.get(part.worker, (None, np.zeros(0)))
            if key is None or key != part.follows:
                running = np.zeros(part.cut.shape[1])
            valid = part.columns[VALID]
            carry = self.gamma * (valid & ~part.columns[TERMINATED] & ~part.columns[TRUNCATED])
            returns = part.columns[REWARD].astype(np.float64)
            for now, kept in zip(returns, carry, strict=True):
                now += running
                running = now * kept
            self._open[part.worker] = (part.key, running)
            seen.append(returns[valid])
        self._absorb(torch.from_numpy(np.concatenate(seen)))

    def forward(self, reward: torch.Tensor) -> torch.Tensor:
        return self._scale(reward)
