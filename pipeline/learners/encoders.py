"""Encoders for any observation space."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import nn

import pipeline as pl

_SMALLEST_IMAGE = 36  # what the convolutions need; smaller grids are read as vectors


class Encoder(nn.Module):
    """Turns a batch of observations into `[batch, width]` floats."""

    width: int

    def observe(self, obs: Any) -> None:
        """Updates any running statistics."""


def encoder(space: Space[Any], normalize: bool = False) -> Encoder:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return _Joined(space, normalize)
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return _OneHot(space)
    if not isinstance(space, (spaces.Box, spaces.MultiBinary)):
        raise ValueError(f"These learners cannot read a {type(space).__name__} observation.")
    picture = space.dtype == np.uint8 and len(space.shape) == 3
    if picture and sorted(space.shape)[1] >= _SMALLEST_IMAGE:
        return _Image(space.shape)
    return _Vector(spaces.flatdim(space), normalize)


class _Vector(Encoder):
    def __init__(self, width: int, normalize: bool) -> None:
        super().__init__()
        self.width, self.normalizer = width, pl.ObsNormalizer(width) if normalize else None

    def observe(self, obs: torch.Tensor) -> None:
        if self.normalizer is not None:
            self.normalizer.update(obs.reshape(-1, self.width))

    def forward(self, obs: torch.Tensor) -> Any:
        flat = obs.reshape(-1, self.width)
        return flat.float() if self.normalizer is None else self.normalizer(flat)


class _OneHot(Encoder):
    offsets: torch.Tensor

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.width = int(sizes.sum())
        offsets = np.cumsum(sizes) - sizes - np.ravel(space.start)
        self.register_buffer("offsets", torch.tensor(offsets).long(), persistent=False)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        hot = obs.reshape(len(obs), -1).long() + self.offsets
        return torch.zeros(len(obs), self.width, device=obs.device).scatter_(1, hot, 1.0)


class _Image(Encoder):
    """A small CNN (Mnih et al., 2013), for images with their channels first or last."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.order = (0, 3, 1, 2) if shape[2] < shape[0] else (0, 1, 2, 3)
        blank = torch.zeros(1, *shape).permute(self.order)
        self.layers = nn.Sequential(
            nn.Conv2d(blank.shape[1], 16, 8, 4),
            nn.ReLU(),
            nn.Conv2d(16, 32, 4, 2),
            nn.ReLU(),
            nn.Flatten(),
        )
        self.width = 256
        self.layers.extend([nn.Linear(self.layers(blank).shape[1], self.width), nn.ReLU()])

    def forward(self, obs: torch.Tensor) -> Any:
        return self.layers(obs.permute(self.order) / 255)


class _Joined(Encoder):
    def __init__(self, space: spaces.Dict | spaces.Tuple, normalize: bool) -> None:
        super().__init__()
        self.keys: list[Any] = list(
            space.spaces if isinstance(space, spaces.Dict) else range(len(space))
        )
        parts = [encoder(space[key], normalize) for key in self.keys]
        self.parts: Any = nn.ModuleList(parts)
        self.width = sum(part.width for part in parts)

    def observe(self, obs: Any) -> None:
        for key, part in zip(self.keys, self.parts, strict=True):
            part.observe(obs[key])

    def forward(self, obs: Any) -> torch.Tensor:
        features = [part(obs[key]) for key, part in zip(self.keys, self.parts, strict=True)]
        return torch.cat(features, 1)
