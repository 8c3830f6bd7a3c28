"""What users' code refers to: through attributes, closures, defaults and global variables."""

import dis
import gc
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import nn

from pipeline.data.spec import owner

#: What holds it, its key or attribute there, and its value.
Variable = tuple[Any, Any, Any]
_CONTAINERS = (list, dict, OrderedDict)


def used_by(*code: Any) -> Iterator[Any]:
    """All that these callables lead to, also by the methods of their classes and layers."""
    owners = list(map(owner, code))
    layers = [layer for network in networks_in(owners) for layer in network.modules()]
    classes = dict.fromkeys(base for x in (*owners, *layers) for base in type(x).__mro__)
    own = [kind for kind in classes if _package(kind) not in ("builtins", "torch")]
    return reachable(*code, *(member for kind in own for member in vars(kind).values()))


def reachable(*roots: Any) -> Iterator[Any]:
    """Nearest first. It enters no class and no Python module."""
    queue, seen = deque(roots), {}
    while queue:
        x = queue.popleft()
        if id(x) in seen or issubclass(type(x), (type, ModuleType, FrameType)):
            continue
        seen[id(x)] = x
        yield x
        if type(x) is FunctionType:
            inside = [value for _, _, value in variables(x)]
        else:
            own = _attributes(x)
            inside = [*own.values(), *(each for each in gc.get_referents(x) if each is not own)]
        queue += filter(gc.is_tracked, inside)


def networks_in(objects: Iterable[Any]) -> Iterator[nn.Module]:
    return (x for x in objects if issubclass(type(x), nn.Module))  # `isinstance` can run their code


def variables(x: Any) -> Iterator[Variable]:
    """Those that `assign` can change."""
    if type(x) is FunctionType:
        yield from named_by(x)
        for cell in x.__closure__ or ():
            with suppress(ValueError):  # it is empty
                yield cell, "cell_contents", cell.cell_contents
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            yield x, name, getattr(x, name)
    else:
        holder = x if type(x) in _CONTAINERS else _attributes(x)
        for key, value in enumerate(holder) if type(holder) is list else holder.items():
            yield holder, key, value


def assign(holder: Any, key: Any, value: Any) -> None:
    if type(holder) in _CONTAINERS:
        holder[key] = value
    else:
        setattr(holder, key, value)


def named_by(function: FunctionType) -> Iterator[Variable]:
    """Its global variables, other than the plain functions that it has from libraries."""
    scope = function.__globals__
    for name in dict.fromkeys(_global_names(function.__code__)):
        x = scope.get(name)
        if type(x) is not FunctionType or x.__closure__ or not _is_installed(x):
            yield scope, name, x


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _attributes(x: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(x, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def _is_installed(function: FunctionType) -> bool:
    standard = _package(function) in sys.stdlib_module_names
    return standard or "-packages/" in function.__code__.co_filename


def _package(x: type | FunctionType) -> str:
    return str(x.__module__).partition(".")[0]
