"""The configuration that a script puts in its modules and their classes after importing them.

A worker compares each plain value with the learner's. If its own is still the literal that the
source gives that name, someone has set the learner's, and it takes that. One that its import
computed may be meant for this process alone, as a port or a folder is, and so stays.
"""

import ast
import hashlib
import pickle
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from torch import Tensor, nn

from pipeline.launch.usage import Usage
from pipeline.policy.references import attributes, users_scopes

_MOST_BYTES, _MOST_ENTRIES, _DEEPEST = 2**20, 2**8, 6
_SCALARS = (NoneType, int, float, str, np.generic, PurePath)


class Value(NamedTuple):
    #: The attributes and keys that lead to it from its module.
    path: tuple[str, ...]
    text: str
    pickled: bytes

    def install(self, module: ModuleType, sources: list[bytes], claims: dict[Any, Any]) -> bool:
        """False if it is left different. `claims` has the text wanted for each place so far."""
        holder: Any = module
        *way, name = self.path
        for key in way:
            holder = _inside(holder).get(key)
        if name not in _inside(holder):  # as in a cache or a registry, which a worker fills itself
            return True
        if claims.setdefault((id(holder), name), self.text) != self.text:
            return False  # the learner has two objects where the import makes one
        text = _text(made := _inside(holder)[name])
        sources = [source for source in sources if text != self.text and name.encode() in source]
        grown = rf"\b{re.escape(name)}(\.append|\.extend|\.insert| \+=)".encode()
        if text == self.text or (type(made) is list and re.search(grown, b"".join(sources))):
            return True
        with suppress(Exception):  # a library's configuration may be frozen
            if text and type(holder) is not FunctionType and text in _literals(name, sources):
                _assign(holder, name, pickle.loads(self.pickled))
                return True
        return False


def find_values(scopes: dict[str, dict[str, Any]], named: list[Any]) -> Iterator[tuple[str, Value]]:
    """Those that the `named` things read and do not change, each with its module."""
    usage = Usage(named)
    roots = [
        (module, (name,), x)
        for module, scope in scopes.items()
        for name, x in list(scope.items())
        if usage.reads(scope, name) and not issubclass(type(x), (type, FunctionType, ModuleType))
        if not usage.changes({"", module.rpartition(".")[2]}, name)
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
        if path[-1].startswith("_") and type(x) is not FunctionType:
            continue
        if text := _text(x):
            yield path, x, text
        elif id(x) not in seen and len(path) < len(start) + _DEEPEST:
            seen.add(id(x))
            owners = {path[-1], *(f"{kind.__name__}()" for kind in type(x).__mro__)}
            found += [
                ((*path, key), y)
                for key, y in _inside(x).items()
                if not (issubclass(type(y), (type, FunctionType, ModuleType)))
                if type(key) is str and not usage.changes(owners, key)
            ]


def _inside(x: Any) -> dict[Any, Any]:
    """What is in a module, a class or a configuration, or a function's default arguments."""
    kind = type(x)
    if kind is FunctionType:
        names = x.__code__.co_varnames[: x.__code__.co_argcount]
        return dict(zip(names[::-1], (x.__defaults__ or ())[::-1], strict=False))
    if issubclass(kind, (type, ModuleType)):
        return dict(vars(x))
    if hasattr(kind, "keys") and not issubclass(kind, nn.Module):
        with suppress(Exception):  # a library may compute an entry when it is read
            return {key: x[key] for key in x.keys()} if len(x) <= _MOST_ENTRIES else {}  # noqa: SIM118
    record = issubclass(kind, (Namespace, SimpleNamespace)) or users_scopes([str(kind.__module__)])
    return attributes(x) if record and not issubclass(kind, nn.Module) else {}


def _assign(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, type):
        setattr(holder, name, value)
    else:
        (holder if hasattr(type(holder), "keys") else vars(holder))[name] = value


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


def _literals(name: str, sources: Iterable[bytes]) -> Iterator[str]:
    """What they give this name: as a variable, an attribute, a key, an argument or a default."""
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        for key, x in _bindings(node):
            if x and any(getattr(key, own, None) == name for own in ("id", "attr", "arg", "value")):
                field = isinstance(x, ast.Call) and ast.unparse(x.func).lower().endswith("field")
                yield from map(ast.unparse, ast.walk(x) if field else [x])


def _bindings(node: ast.AST) -> Iterable[tuple[Any, Any]]:
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=keys)], value=ast.Tuple(elts=values)):
            return zip(keys, values, strict=False)
        case ast.Assign():
            return [(target, node.value) for target in node.targets]
        case ast.AnnAssign():
            return [(node.target, node.value)]
        case ast.keyword():
            return [(node, node.value)]
        case ast.Dict():
            return zip(node.keys, node.values, strict=True)
        case ast.arguments():
            return zip(node.args[::-1], node.defaults[::-1], strict=False)
    return ()
