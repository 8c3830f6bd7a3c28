"""Independent random streams for every part of a run, all from its one seed."""

from enum import IntEnum

import numpy as np
from torch import distributed


class Use(IntEnum):
    ACTING = 0
    ENRICHING = 1
    EVALUATING = 2
    RESETTING = 3
    BUILDING = 4
    RANK = 5
    CONFIGURING = 6


def seeds(seed: int, use: Use, *key: int, n: int = 1) -> list[int]:
    """`n` 32-bit seeds that are unrelated to those of any other `use` or `key`."""
    sequence = np.random.SeedSequence(seed, spawn_key=(use, *key))
    return list(sequence.generate_state(n).tolist())


def of_this_rank(seed: int) -> int:
    """Data-parallel learners run one script, but must not all collect the same experience."""
    rank = distributed.is_available() and distributed.is_initialized() and distributed.get_rank()
    return seeds(seed, Use.RANK, rank)[0] if rank else seed
