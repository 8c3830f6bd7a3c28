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
#: With more entries, one of these holds data and not layers, and would take seconds to go through.
_TABLES, _MOST_ENTRIES = (list, dict, tuple, set, deque), 4096


def used_by(*code: Any) -> Iterator[Any]:
    """All that these callables lead to, also by the methods of their classes and layers."""
    owners = list(map(owner, code))
    layers = [layer for network in networks_in(owners) for layer in network.modules()]
    classes = dict.fromkeys(base for x in (*owners, *layers) for base in type(x).__mro__)
    return reachable(*code, *(member for kind in classes for member in vars(kind).values()))


def reachable(*roots: Any) -> Iterator[Any]:
    """Nearest first. It leaves out classes, Python modules and large tables."""
    queue, seen = deque(roots), {}
    while queue:
        x = queue.popleft()
        if id(x) in seen or _is_beyond(x):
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
    """Its global variables. Those of a library lead to all the library, and hardly to a policy."""
    if not _is_installed(function):
        for name in dict.fromkeys(_global_names(function.__code__)):
            yield function.__globals__, name, function.__globals__.get(name)


def _is_beyond(x: Any) -> bool:
    if type(x) is dict and "__builtins__" in x:  # a module's globals
        return True
    if issubclass(type(x), _TABLES):
        return len(x) > _MOST_ENTRIES
    return issubclass(type(x), (type, ModuleType, FrameType))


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
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    known = package == "pipeline" or package in sys.stdlib_module_names
    return known or "-packages/" in function.__code__.co_filename
