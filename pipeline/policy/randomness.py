"""Independent random streams for every part of a run, all from its one seed."""

from enum import IntEnum

import numpy as np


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
