"""The configuration that a script puts in its modules and their classes after importing them.

A worker compares each plain value with the learner's. If its own is still the literal that the
source gives that name, someone has set the learner's, and it takes that. One that its import
computed may be meant for this process alone, as a port or a folder is, and so stays.
"""

import hashlib
import pickle
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from torch import Tensor, nn

from pipeline.launch import literals
from pipeline.launch.usage import Usage
from pipeline.policy.references import attributes, users_scopes

_MOST_BYTES, _MOST_ENTRIES, _DEEPEST = 2**20, 2**8, 6
#: The text of a whole configuration, which is only for a module that starts with None in its place.
_WHOLE = "..."
_CODE = (type, FunctionType, ModuleType)
_SCALARS = (NoneType, int, float, str, np.generic, PurePath)


class Value(NamedTuple):
    #: The attributes and keys that lead to it from its module.
    path: tuple[Any, ...]
    text: str
    pickled: bytes

    def install(self, module: ModuleType, sources: list[bytes], claims: dict[Any, Any]) -> bool:
        """False if it is left different. `claims` has the text wanted for each place so far."""
        holder: Any = module
        *way, name = self.path
        for key in way:
            holder = _inside(holder).get(key)
        made = _inside(holder).get(name, ...)
        if made is ... or (self.text == _WHOLE and made is not None):
            return True  # the first is in a cache or a registry, which a worker fills itself
        if claims.setdefault((id(holder), name), self.text) != self.text:
            return False  # the learner has two objects where the import makes one
        text = _text(made)
        if text == self.text or (
            type(made) is list and literals.is_appended_to(str(name), sources)
        ):
            return True
        with suppress(Exception):  # a library's configuration may be frozen
            if (
                text
                and type(holder) is not FunctionType
                and literals.is_given(str(name), text, sources)
            ):
                _assign(holder, name, pickle.loads(self.pickled))
                return True
        return False


def find_values(
    scopes: dict[str, dict[str, Any]], named: list[Any], usage: Usage
) -> Iterator[tuple[str, Value]]:
    """Those that the `named` things read and do not change, each with its module."""
    roots = [
        (module, (name,), x)
        for module, scope in scopes.items()
        for name, x in list(scope.items())
        if usage.reads(scope, name) and not issubclass(type(x), _CODE)
        if not usage.changes(name, "", module.rpartition(".")[2])
    ]
    for x in named:
        if issubclass(type(x), (type, FunctionType)) and x.__module__ in scopes:
            roots.append((x.__module__, tuple(x.__qualname__.split(".")), x))
    for module, path, root in roots:
        for way, x, text in _plain(path, root, usage):
            with suppress(Exception):
                yield module, Value(way, text, cloudpickle.dumps(x))


def _plain(start: tuple[str, ...], root: Any, usage: Usage) -> Iterator[tuple[Any, Any, str]]:
    """The plain values in `root`, each with its path and its text."""
    found, seen = [(start, root)], set()
    for path, x in found:  # grows
        if (str(path[-1]).startswith("_") and type(x) is not FunctionType) or usage.has_state(x):
            continue
        if text := _text(x):
            yield path, x, text
        elif id(x) not in seen and len(path) < len(start) + _DEEPEST:
            seen.add(id(x))
            if x is root and _is_all_plain(x, _DEEPEST):
                yield path, x, _WHOLE
            found += [
                ((*path, key), y)
                for key, y in _inside(x).items()
                if type(key) in (str, int) and not issubclass(type(y), _CODE)
                if not usage.changes(key, path[-1])
            ]


def _is_all_plain(x: Any, depth: int) -> bool:
    inside = _inside(x).values() if depth and not issubclass(type(x), _CODE) else ()
    return bool(inside) and all(_text(y) or _is_all_plain(y, depth - 1) for y in inside)


def _inside(x: Any) -> dict[Any, Any]:
    """What is in a module, a class or a configuration, or a function's default arguments."""
    kind = type(x)
    if kind is FunctionType:
        names = x.__code__.co_varnames[: x.__code__.co_argcount]
        return dict(zip(names[::-1], (x.__defaults__ or ())[::-1], strict=False))
    if issubclass(kind, (type, ModuleType)):
        return dict(vars(x))
    if issubclass(kind, dict):
        return dict(dict.items(x)) if dict.__len__(x) <= _MOST_ENTRIES else {}
    if _is_keyed(kind):
        with suppress(Exception):  # a library may compute an entry when it is read
            return dict(x) if len(x) <= _MOST_ENTRIES else {}
    record = issubclass(kind, (Namespace, SimpleNamespace)) or users_scopes([str(kind.__module__)])
    return attributes(x) if record and not issubclass(kind, nn.Module) else {}


def _is_keyed(kind: type) -> bool:
    """Any other mapping may load a file for each entry."""
    return issubclass(kind, dict) or ("Config" in kind.__name__ and hasattr(kind, "keys"))


def _assign(holder: Any, name: Any, value: Any) -> None:
    if isinstance(holder, type):
        setattr(holder, name, value)
    else:
        (holder if _is_keyed(type(holder)) else vars(holder))[name] = value


def _text(x: Any, depth: int = 0) -> str | None:
    """As source would spell it, or an array's hash. None if it is not plain."""
    kind = type(x)
    if issubclass(kind, Enum):
        return f"{kind.__name__}.{x.name}"
    if issubclass(kind, _SCALARS):
        return repr(x)
    if kind in (list, tuple) and len(x) <= _MOST_ENTRIES and depth < 2:
        return repr(x) if all(_text(each, depth + 1) for each in x) else None
    if kind in (np.ndarray, Tensor) and not depth:
        with suppress(RuntimeError, TypeError):  # it is on a GPU, or needs gradients
            array = x.numpy() if kind is Tensor else x
            if array.nbytes <= _MOST_BYTES and not array.dtype.hasobject:
                return hashlib.sha256(array.tobytes()).hexdigest()
    return None
