"""Independent random streams for every part of a run, all from its one seed."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch


class Use(IntEnum):
    ACTING = 0
    ENRICHING = 1
    EVALUATING = 2
    RESETTING = 3
    BUILDING = 4


def seeds(seed: int, use: Use, *key: int, n: int = 1) -> list[int]:
    """`n` 32-bit seeds that are unrelated to those of any other `use` or `key`."""
    sequence = np.random.SeedSequence(seed, spawn_key=(use, *key))
    return list(sequence.generate_state(n).tolist())


def seed_globals(seed: int, device: torch.device) -> None:
    """Seeds the generators that user code draws from by default, each differently."""
    random.seed(seed)
    np.random.seed(seed ^ 0x5BD1E995)
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)  # torch.manual_seed takes 100 times as long
    else:
        torch.manual_seed(seed)


@contextmanager
def own_random_state(seed: int, device: torch.device) -> Iterator[None]:
    """Runs a block on freshly seeded global generators, and then puts the old ones back."""
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    on_device = accelerator and accelerator.get_rng_state(device)
    seed_globals(seed, device)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        if accelerator:
            accelerator.set_rng_state(on_device, device)
