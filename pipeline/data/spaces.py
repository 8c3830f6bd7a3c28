"""The columns that a Gymnasium space needs."""

from typing import Any

import numpy as np
from gymnasium import spaces

from pipeline.data.schema import DTYPE_NAMES, Leaf, Schema
from pipeline.data.tree import Path, show

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def leaf_spaces(space: spaces.Space[Any], path: Path) -> dict[Path, spaces.Space[Any]]:
    """The array-valued spaces inside `space`, by path. Any other kind is refused."""
    if isinstance(space, _ARRAYS) and space.dtype in DTYPE_NAMES:
        return {path: space}
    children: dict[Any, spaces.Space[Any]] = {}
    if isinstance(space, spaces.Tuple):
        children = dict(enumerate(space.spaces))
    elif isinstance(space, spaces.Dict) and all(isinstance(key, str) for key in space.spaces):
        children = dict(space.spaces)
    if not children:
        raise TypeError(
            f"{show(path)} has the space {type(space).__name__}, which does not fit in columns of "
            "a fixed size. Wrap the environment to pad it into a Box or to leave it out (see "
            "gymnasium.wrappers.TransformObservation and FilterObservation). Box, Discrete, "
            "MultiDiscrete and MultiBinary work, alone or in a Tuple or a Dict with string keys."
        )
    leaves = {}
    for key, child in children.items():
        leaves.update(leaf_spaces(child, (*path, key)))
    return leaves


def schema_of(space: spaces.Space[Any], root: str) -> Schema:
    return {
        path: Leaf(np.dtype(leaf.dtype), tuple(map(int, leaf.shape or ())))
        for path, leaf in leaf_spaces(space, (root,)).items()
    }
