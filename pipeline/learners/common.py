"""What every learner has: settings, a task, and a way to be saved."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, TypeGuard

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import nn

import pipeline as pl

Metrics = dict[str, Any]


def setting[T](default: T, help: str, least: float = 0, most: float = 1e18) -> T:
    """A field of a learner's settings, which `pipeline train` turns into a flag."""
    return field(default=default, metadata={"help": help, "range": (least, most)})


@dataclass(frozen=True)
class Settings:
    steps: int = setting(100_000, "Environment steps to train for.", 1)
    seed: int = setting(0, "The same seed gives the same weights.", 0, 2**32 - 1)
    workers: int = setting(2, "Processes that step environments.", 1)
    envs_per_worker: int = setting(8, "Environments in each worker.", 1)
    horizon: int = setting(64, "Steps in a chunk.", 1)
    prefetch: int = setting(1, "Chunks that each worker may run ahead.")
    gamma: float = setting(0.99, "The discount.", 0, 1)
    lr: float = setting(1e-3, "Adam's learning rate.")
    batch_size: int = setting(256, "Rows in a gradient step.", 1)
    hidden: int = setting(64, "Units in each of the two hidden layers.", 1)
    threads: int = setting(1, "Torch threads in the learner.", 1, 1024)

    def __post_init__(self) -> None:
        for each in fields(self):
            value, (least, most) = getattr(self, each.name), each.metadata["range"]
            if not least <= value <= most:
                bounds = f"at least {least}" if most >= 1e18 else f"between {least} and {most}"
                raise ValueError(f"{each.name} must be {bounds}, not {value}.")


@dataclass(frozen=True)
class OffPolicySettings(Settings):
    capacity: int = setting(1_000_000, "Transitions in the replay buffer.", 1)
    min_size: int = setting(1_000, "Transitions to collect before training starts.")
    samples_per_insert: float = setting(8.0, "Rows drawn for each row added.", 1e-6)
    n_step: int = setting(1, "Steps in each return.", 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_size > self.capacity:
            raise ValueError(f"min_size is {self.min_size}, but capacity is only {self.capacity}.")
        if self.min_size >= self.steps:
            raise ValueError(
                f"Training would not start: steps must be above min_size, {self.min_size}."
            )

    def buffer(
        self, device: torch.device, priority: pl.Prioritized | None = None
    ) -> pl.ReplayBuffer:
        options: dict[str, Any] = {"gamma": self.gamma, "n_step": self.n_step, "seed": self.seed}
        return pl.ReplayBuffer(self.capacity, device, priority=priority, **options)

    def warm_up(self, pipe: pl.Stream, buffer: pl.ReplayBuffer) -> Iterator[Metrics]:
        """Takes the chunks that `batches` would draw nothing for, yielding after each."""
        short = self.min_size - self.envs_per_worker * self.horizon
        while len(buffer) < short and pipe.collect(steps=1, into=buffer).steps:
            yield {}

    def batches(self, pipe: pl.Stream, buffer: pl.ReplayBuffer) -> Iterator[dict[str, Any]]:
        return pipe.batches(buffer, self.batch_size, self.samples_per_insert, self.min_size)


def changed[T](name: str, default: T) -> T:
    """One of the common settings, with a learner's own default."""
    metadata = OffPolicySettings.__dataclass_fields__[name].metadata
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Task:
    """An environment as the networks see it."""

    make: Callable[..., Any]
    observations: Space[Any]
    actions: Space[Any]
    frame_stack: int | None = None


def is_continuous(space: Space[Any]) -> TypeGuard[Box]:
    return isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)


class Learner(ABC):
    """Built from a task, settings and a device. Its policy has `configure(greedy=True)`."""

    settings_type: ClassVar[type[Settings]]
    policy: nn.Module
    enrich: Any = None
    buffer: pl.ReplayBuffer | None = None

    @abstractmethod
    def __init__(self, task: Task, settings: Any, device: torch.device) -> None: ...

    @abstractmethod
    def train(self, pipe: pl.Stream, steps: Callable[[], int]) -> Iterator[Metrics]:
        """Trains until the stream ends, yielding wherever it is safe to save or stop.

        `steps()` counts environment steps, including those from before a resume.
        """

    def stateful(self) -> dict[str, nn.Module]:
        """Everything to checkpoint beside the buffer: the networks and their optimizers."""
        return {name: value for name, value in vars(self).items() if isinstance(value, nn.Module)}
