"""The ids of rows in a buffer: a `range` wherever they are consecutive."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from pipeline.data.schema import as_array


def id_array(ids: Any) -> np.ndarray:
    """A range, list, array or tensor of ids as a flat int64 array."""
    if isinstance(ids, range):
        return np.arange(ids.start, ids.stop, ids.step)
    array = as_array(ids, ("ids",))
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"ids must be integers, not {array.dtype}.")
    return np.ascontiguousarray(array, np.int64).ravel()


def adjacent(earlier: Sequence[int], later: Sequence[int]) -> bool:
    return isinstance(earlier, range) and isinstance(later, range) and earlier.stop == later.start


def join_ids(groups: Sequence[Sequence[int]]) -> Sequence[int]:
    if len(groups) > 1:
        groups = [ids for ids in groups if len(ids)]
    if len(groups) <= 1:
        return groups[0] if groups else range(0)
    if all(adjacent(earlier, later) for earlier, later in pairwise(groups)):
        return range(groups[0][0], groups[-1][-1] + 1)
    return list(chain.from_iterable(groups))
