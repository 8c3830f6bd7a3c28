"""Checks of the numbers and names that users pass as arguments."""

import math
from collections.abc import Collection, Iterable, Sequence
from numbers import Integral, Real
from typing import Any


def whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """`value` as an int, if it is a whole number, such as 3 or 1e6, within the bounds."""
    integral = isinstance(value, (int, Integral)) and not isinstance(value, bool)
    if not (integral or (isinstance(value, float) and value.is_integer())):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number(name, value, least, most)
    return int(value)


def number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    """`value` as a float, if it is finite and within the bounds."""
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, (int, Real))):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not (math.isfinite(value) and least <= value <= most):  # type: ignore[operator]
        bounds = f"at least {least}" if most == math.inf else f"between {least} and {most}"
        raise ValueError(f"{name} must be {bounds}, not {value}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if number(name, value, 0) == 0:
        raise ValueError(f"{name} must be above 0.")
    return float(value)


def one_of(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def names(columns: Iterable[str]) -> list[str]:
    if isinstance(columns, str):
        raise TypeError(f"columns takes a list of names, such as [{columns!r}].")
    return list(columns)


def chosen(columns: Sequence[str] | None, known: Collection[str], holder: str) -> list[str]:
    """The `known` columns that a user has asked for. None asks for all."""
    for name in (asked := names(known if columns is None else columns)):
        if name not in known:
            raise KeyError(f"{holder} has no column {name!r}. It has {list(known)}.")
    return [name for name in known if name in asked]
