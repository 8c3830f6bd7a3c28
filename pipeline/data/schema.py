"""What one row of each column looks like, and checks of values against that."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.tree import Path, show

DTYPES = {
    name: np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64"),
    )
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

#: Names that the library fills in. No extra, `info` entry or enricher may take one.
RESERVED = frozenset(
    {"obs", "action", "reward", "next_obs", "terminated", "truncated", "valid", "cut", "final_obs"}
)


class Leaf(NamedTuple):
    """The dtype and shape of one row of a column."""

    dtype: np.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Schema = dict[Path, Leaf]
Columns = dict[Path, np.ndarray]


def leaves_of(columns: Columns, skip: int = 0) -> Schema:
    """Each array's dtype and shape, without the first `skip` axes."""
    return {path: Leaf(array.dtype, array.shape[skip:]) for path, array in columns.items()}


def as_array(value: Any, path: Path) -> np.ndarray:
    """A tensor, array or number as an array of a dtype that columns can have. It may not copy."""
    try:
        array = value.numpy(force=True) if hasattr(value, "detach") else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{show(path)} cannot be stored as a column: {error}") from None
    if array.dtype not in DTYPE_NAMES:
        raise TypeError(
            f"{show(path)} is {value!r:.80}, but a column holds one of {', '.join(DTYPES)}."
        )
    return array


def conform(value: Any, leaf: Leaf, path: Path, owner: str = "its space") -> np.ndarray:
    """`value` as an array like `leaf`. Floats may be rounded; nothing is reshaped or wrapped."""
    array = as_array(value, path)
    if array.shape != leaf.shape:
        raise ValueError(f"{show(path)} has shape {array.shape}, but {owner} says {leaf.shape}.")
    if array.dtype == leaf.dtype:
        return array
    if leaf.dtype.kind == "f":
        return array.astype(leaf.dtype)
    with np.errstate(invalid="ignore") if array.dtype.kind == "f" else nullcontext():
        cast = array.astype(leaf.dtype)
    if np.count_nonzero(cast != array):
        lost = array[cast != array].flat[0]
        raise ValueError(f"{show(path)} holds {lost}, but {owner} says {leaf.dtype}.")
    return cast


def assignable(leaf: Leaf) -> frozenset[object]:
    """The dtypes of arrays, and types of numbers, that assigning stores just as `conform` would."""
    dtypes = [x for x in DTYPE_NAMES if leaf.dtype.kind == "f" or np.can_cast(x, leaf.dtype)]
    numbers = [kind for kind in (bool, int, float) if np.dtype(kind) in dtypes]
    numbers += [dtype.type for dtype in dtypes]
    return frozenset(dtypes if leaf.shape else dtypes + numbers)


def scalar(value: Any, name: str = "reward") -> float:
    """A value that is any kind of number, or holds exactly one."""
    if isinstance(value, (float, int, np.floating, np.integer)):
        return float(value)
    array = as_array(value, (name,))
    if array.size != 1:
        raise ValueError(f"{name} has shape {array.shape}, but must be one number.")
    return float(array.item())


def check_names(names: Any, owner: str, taken: Any = ()) -> None:
    """Refuses new columns whose names are in use."""
    for name in names:
        if name in RESERVED or name in taken:
            raise ValueError(f"{owner} has a column {name!r}, but that name is taken. Rename it.")


def differences(found: Mapping[Any, Any], expected: Mapping[Any, Any], owner: str) -> str:
    """Names the first few entries that differ, or returns "" if none does."""
    lines = [
        f"{show(key) if isinstance(key, tuple) else key} is {found.get(key, 'missing')}, "
        f"but in {owner} it is {expected.get(key, 'missing')}"
        for key in {**expected, **found}
        if found.get(key) != expected.get(key)
    ]
    return "; ".join(lines[:4]) + (f"; and {len(lines) - 4} more" if len(lines) > 4 else "")
