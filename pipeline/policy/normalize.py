"""Running normalization, as modules whose statistics travel with a policy's weights.

Only the learner calls `update`, so every process sees the same statistics at each version, and
chunks and buffers keep the raw values.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Self

import numpy as np
import torch
from torch import nn

from pipeline.data.chunk import Chunk
from pipeline.data.part import REWARD, TERMINATED, TRUNCATED, VALID


class _Moments(nn.Module):
    """The count, mean and variance of everything seen."""

    count: torch.Tensor
    mean: torch.Tensor
    var: torch.Tensor

    def __init__(self, shape: int | Sequence[int], clip: float) -> None:
        super().__init__()
        self.clip, self._dtype = clip, torch.get_default_dtype()
        wide = torch.promote_types(self._dtype, torch.float32)
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape, dtype=wide))
        self.register_buffer("var", torch.ones(shape, dtype=wide))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Every cast comes here. In 16 bits the statistics would overflow, and stop moving."""

        def wide(x: torch.Tensor) -> torch.Tensor:
            cast, statistic = fn(x), x is self.mean or x is self.var
            return x.to(cast.device, torch.float32) if statistic and cast.itemsize < 4 else cast

        self._dtype = fn(self.mean.new_empty(0, dtype=self._dtype)).dtype
        super()._apply(wide, recurse)
        return self

    def _absorb(self, values: torch.Tensor) -> None:
        from pipeline.policy.moments import absorb

        mean, var, count = self.mean, self.var, int(self.count)
        if values.shape[values.ndim - mean.ndim :] != mean.shape:
            raise ValueError(
                f"Rows of shape {tuple(mean.shape)} cannot come from {tuple(values.shape)}."
            )
        if not values.numel():
            return
        rows = values.detach().cpu().reshape(-1, mean.numel()).contiguous()
        if rows.is_floating_point() and rows.itemsize < 4:  # which numba cannot read
            rows = rows.float()
        moments = torch.stack([mean, var]).to("cpu", torch.float64)
        if not absorb(
            rows.numpy(), count, moments.numpy().reshape(2, -1), torch.finfo(var.dtype).max
        ):
            raise ValueError(
                f"The values hold NaN or infinity, or are too large for statistics in {var.dtype}."
            )
        mean.copy_(moments[0])
        var.copy_(moments[1])
        self.count.fill_(count + len(rows))

    def _scale(self, centred: torch.Tensor) -> torch.Tensor:
        return (centred * (self.var + 1e-8).rsqrt_()).clamp(-self.clip, self.clip)


class ObsNormalizer(_Moments):
    """Gives observations of this shape zero mean and unit variance, within `clip`."""

    def __init__(self, shape: int | Sequence[int], clip: float = 10.0) -> None:
        super().__init__(shape, clip)

    def update(self, obs: torch.Tensor | np.ndarray) -> None:
        """Takes in a batch of raw observations."""
        if not isinstance(obs, (torch.Tensor, np.ndarray)):
            raise TypeError(f"update takes one tensor or array, not a {type(obs).__name__}.")
        self._absorb(torch.as_tensor(obs))

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        mean = self.mean
        scaled = self._scale(obs.to(mean.dtype) - mean)
        return scaled.to(self._dtype) if self._dtype.itemsize < 4 else scaled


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
        from pipeline.policy.moments import returns

        if not isinstance(chunk, Chunk):
            raise TypeError(f"update takes a pl.Chunk, not a {type(chunk).__name__}.")
        seen = []
        for part in chunk.parts:
            key, running = self._open.get(part.worker, (None, np.zeros(0)))
            if key is None or key != part.follows:
                running = np.zeros(part.cut.shape[1])
            elif part.restarted is not None:
                running[part.restarted] = 0
            columns = part.columns
            ended = columns[TERMINATED] | columns[TRUNCATED] | part.cut
            seen.append(returns(columns[REWARD], ended, columns[VALID], float(self.gamma), running))
            self._open[part.worker] = (part.key, running)
        self._absorb(torch.from_numpy(np.concatenate(seen)))

    def forward(self, reward: torch.Tensor) -> torch.Tensor:
        return self._scale(reward)
