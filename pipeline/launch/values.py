"""The configuration that a script puts in its modules and their classes after importing them.

A worker compares each variable with the learner's, and changes only those that differ. Those that
the code itself changes are left alone, as they may say what has been set up in one process.
"""

import hashlib
import io
import pickle
from argparse import Namespace
from collections.abc import Iterator, Mapping
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium import Space
from torch import Tensor, nn

from pipeline.policy.references import (
    attributes,
    instructions,
    is_installed,
    users_scopes,
    variables,
)

_MOST_BYTES = 2**20
#: What is compared, beside users' own objects. The first kinds are more than their attributes.
_OPAQUE = (
    *(NoneType, Number, str, bytes, Enum, PurePath, np.generic, np.ndarray, Tensor),
    *(tuple, list, set, frozenset, Mapping, type, FunctionType, BuiltinFunctionType),
)
_RECORDS = (Namespace, SimpleNamespace, Space)
_MUTATORS = ("add", "append", "extend", "insert", "pop", "remove", "setdefault", "update")


class Value(NamedTuple):
    #: The way from the module to the variable, through any classes.
    path: tuple[str, ...]
    digest: bytes
    pickled: bytes
    #: Whether it is also some function's default argument.
    is_default: bool

    def install(self, module: ModuleType) -> None:
        holder: Any = module
        for name in self.path[:-1]:
            holder = getattr(holder, name, None)
        if holder is None or _digest(made := vars(holder).get(self.path[-1], ...)) == self.digest:
            return
        sent = pickle.loads(self.pickled)
        if not (self.is_default and type(made) is type(sent) and _overwrite(made, sent)):
            setattr(holder, self.path[-1], sent)


def find_values(scopes: dict[str, dict[str, Any]], named: list[Any]) -> Iterator[tuple[str, Value]]:
    """Those of these modules that the `named` things use, each with its module."""
    read, changed, stored, defaults = set[object](), set[str](), set[str](), set[int]()
    for code in (x for x in named if type(x) is FunctionType and not is_installed(x.__globals__)):
        read |= {(id(holder), name) for holder, name, _ in variables(code)}
        defaults.update(
            map(id, [*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values()])
        )
        _note_changes(code, changed, stored)
    defaults &= set(map(id, named))  # which leaves out numbers and None
    places: list[tuple[str, tuple[str, ...], Any]] = [
        (module, (name,), x)
        for module, scope in scopes.items()
        for name, x in list(scope.items())
        if (id(scope), name) in read or id(x) in defaults
    ]
    for kind in (x for x in named if issubclass(type(x), type) and x.__module__ in scopes):
        own = ((name, x) for name, x in vars(kind).items() if name not in stored)
        places += [(kind.__module__, (*kind.__qualname__.split("."), name), x) for name, x in own]
    for module, path, x in places:
        wanted = path[-1] not in changed and not str(path[-1]).startswith("_") and _is_data(x)
        if wanted and (digest := _digest(x)) and (pickled := _Small.dumps(x)):
            yield module, Value(path, digest, pickled, id(x) in defaults)


def _note_changes(function: FunctionType, changed: set[str], stored: set[str]) -> None:
    """Adds the names of the variables that it changes, and of attributes that may be a class's."""
    code = [(op, x if type(x) is str else str(x)) for op, x in instructions(function.__code__)]
    for before, last, (op, name) in zip([("", ""), *code], code, code[1:], strict=False):
        on_variable = last[0] in ("LOAD_GLOBAL", "LOAD_ATTR")
        if op == "STORE_GLOBAL":
            changed.add(name)
        elif op == "STORE_SUBSCR" and before[0] in ("LOAD_GLOBAL", "LOAD_ATTR"):
            changed.add(before[1])
        elif op == "LOAD_ATTR" and name in _MUTATORS and on_variable:
            changed.add(last[1])
        elif op == "STORE_ATTR" and on_variable:
            changed |= {last[1], name}
        elif op == "STORE_ATTR" and "self" not in last[1]:
            stored.add(name)


def _is_data(x: Any) -> bool:
    """An object of the user's is, unless one of its methods gives it a new state."""
    own = [kind for kind in type(x).__mro__ if users_scopes([str(kind.__module__)])]
    methods = (f for kind in own for name, f in vars(kind).items() if not name.startswith("__"))
    code = (op for f in methods if type(f) is FunctionType for op, _ in instructions(f.__code__))
    return "STORE_ATTR" not in code if own else issubclass(type(x), _OPAQUE + _RECORDS)


def _digest(x: Any) -> bytes | None:
    return (pickled := _Comparable.dumps(x)) and hashlib.sha256(pickled).digest()


class _Small(cloudpickle.Pickler):  # type: ignore[misc]
    @classmethod
    def dumps(cls, x: Any) -> bytes | None:
        """None if it is too large, has a network in it, or cannot be pickled."""

        def write(data: Any) -> None:
            if file.write(data) and file.tell() > _MOST_BYTES:
                raise OverflowError

        file = io.BytesIO()
        try:
            cls(SimpleNamespace(write=write)).dump(x)
        except Exception:
            return None
        return file.getvalue()

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, (nn.Module, nn.Parameter)):
            raise pickle.PicklingError
        whole = x.untyped_storage().nbytes() if isinstance(x, Tensor) else 0
        if max(whole, x.nbytes if isinstance(x, np.ndarray) else 0) > _MOST_BYTES:
            raise OverflowError  # before anything copies it
        return super().reducer_override(x)


class _Comparable(_Small):
    """Gives the same bytes in every process. They cannot be loaded."""

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, (type, FunctionType)):
            return id, (f"{x.__module__}.{x.__qualname__}",)
        reduced = super().reducer_override(x)
        return (id, (x.numpy(),)) if isinstance(x, Tensor) else reduced


def _overwrite(made: Any, sent: Any) -> bool:
    """In place, if it is of a kind that can be."""
    if type(made) is list:
        made[:] = sent
    elif type(made) is dict or (attributes(made) and not isinstance(made, _OPAQUE)):
        ours, theirs = (x if type(x) is dict else vars(x) for x in (made, sent))
        ours.clear()
        ours.update(theirs)
    else:
        return False
    return True
