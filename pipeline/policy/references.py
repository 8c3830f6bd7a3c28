"""What users' code refers to: through attributes, closures, defaults and global variables."""

import dis
import gc
import sys
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from pipeline.data.spec import owner
from pipeline.data.tensors import bytes_of

#: What holds it, its key or attribute there, and its value.
Variable = tuple[Any, Any, Any]
_CONTAINERS = (list, dict, OrderedDict)
#: With more entries, one of these holds data and not layers, and would take seconds to go through.
_TABLES, _MOST_ENTRIES = (list, dict, tuple, set, deque), 4096
_MOST_OBJECTS = 2**16  # for the same reason, as data can be nested


def used_by(*code: Any) -> Iterator[Any]:
    """All that these callables lead to, also by the methods of their classes and layers."""
    owners = list(map(owner, code))
    layers = [layer for network in networks_in(owners) for layer in network.modules()]
    classes = dict.fromkeys(base for x in (*owners, *layers) for base in type(x).__mro__)
    members = (member for kind in classes for member in vars(kind).values())
    return reachable(*code, *members)


def networks_of(policy: Any) -> list[nn.Module]:
    """Those that it uses, without their layers."""
    found = list(networks_in([owner(policy), *used_by(policy)]))
    layers = {id(layer) for network in found for layer in network.children()} - {id(owner(policy))}
    return list({id(x): x for x in found if id(x) not in layers}.values())


def fingerprints(networks: Iterable[nn.Module]) -> set[int]:
    """A checksum of each of their weights."""
    weights = (x for net in networks for x in net.state_dict().values() if is_plain_tensor(x))
    return set(map(checksum, weights))


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(bytes_of(tensor).numpy(force=True).data)


def memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def is_plain_tensor(x: Any) -> bool:
    return type(x) in (torch.Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_meta


def reachable(*roots: Any, classes: bool = False) -> Iterator[Any]:
    """Nearest first. It leaves out Python modules, large tables and, by default, users' classes."""
    return _search(roots, _in_use_by, _is_foreign if classes else _is_beyond)


def owned_by(*roots: Any) -> Iterator[Any]:
    """The same, with users' classes and all of a function's globals. It reads no bytecode."""
    return _search(roots, gc.get_referents, _is_foreign)


def _search(
    roots: Iterable[Any], inside: Callable[[Any], list[Any]], skipped: Callable[[Any], bool]
) -> Iterator[Any]:
    queue = deque(roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        x = queue.popleft()
        if id(x) not in seen and not skipped(x):
            seen[id(x)] = x
            yield x
            queue += [y for y in inside(x) if gc.is_tracked(y) or _hides_generator(y)]


def _hides_generator(x: Any) -> bool:
    """The garbage collector tracks none of torch's, nor a table that holds nothing it tracks."""
    if type(x) in (tuple, dict) and len(x) <= _MOST_ENTRIES:
        return torch.Generator in map(type, gc.get_referents(x))
    return type(x) is torch.Generator


def _in_use_by(x: Any) -> list[Any]:
    if type(x) is FunctionType:
        return [value for _, _, value in variables(x)]
    own = attributes(x)
    return [*own.values(), *(each for each in gc.get_referents(x) if each is not own)]


def networks_in(objects: Iterable[Any]) -> Iterator[nn.Module]:
    return (x for x in objects if issubclass(type(x), nn.Module))  # `isinstance` can run their code


def variables(x: Any) -> Iterator[Variable]:
    """Those that `assign` can change."""
    if type(x) is FunctionType:
        yield from named_by(x)
        yield from _read_from_modules(x)
        yield from ((cell, "cell_contents", value) for _, cell, value in enclosed_by(x))
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            yield x, name, getattr(x, name)
    else:
        holder = x if type(x) in _CONTAINERS else attributes(x)
        for key, value in enumerate(holder) if type(holder) is list else holder.items():
            yield holder, key, value


def assign(holder: Any, key: Any, value: Any) -> None:
    if type(holder) in _CONTAINERS:
        holder[key] = value
    else:
        setattr(holder, key, value)


def named_by(function: FunctionType) -> Iterator[Variable]:
    """Its global variables. Those of a library lead to all the library, and hardly to a policy."""
    if not is_installed(function.__globals__):
        loads = (name for op, name in instructions(function.__code__) if op == "LOAD_GLOBAL")
        for name in dict.fromkeys(loads):
            yield function.__globals__, name, function.__globals__.get(name)


def _read_from_modules(function: FunctionType) -> Iterator[Variable]:
    """Such as `models.world`, if `models` is one of the user's."""
    if is_installed(function.__globals__):
        return
    code = instructions(function.__code__)
    read = dict.fromkeys(name for op, name in code if op in ("LOAD_ATTR", "IMPORT_FROM"))
    things = [value for _, _, value in (*named_by(function), *enclosed_by(function))]
    names = [name for op, name in code if op == "IMPORT_NAME"]
    packages = str(function.__globals__.get("__package__")).split(".")
    for depth in range(len(packages) + 1):  # an import may be relative to any of them
        things += [sys.modules.get(".".join([*packages[:depth], x]).rstrip(".")) for x in names]
    seen = set()
    for x in things:  # grows, as a package leads to its modules
        if type(x) is ModuleType and x not in seen and not is_installed(scope := vars(x)):
            seen.add(x)
            for name in filter(scope.__contains__, read):
                things.append(scope[name])
                yield scope, name, scope[name]


def enclosed_by(function: FunctionType) -> Iterator[tuple[str, CellType, Any]]:
    """The name, cell and value of each variable in its closure."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            yield name, cell, cell.cell_contents


def users_scopes(modules: Iterable[str]) -> list[dict[str, Any]]:
    """The variables of each of these imported modules that is not a library."""
    scopes = (attributes(sys.modules.get(name)) for name in modules)
    return [scope for scope in scopes if not is_installed(scope)]


def _is_foreign(x: Any) -> bool:
    if type(x) is dict and "__builtins__" in x:
        return is_installed(x)
    if issubclass(type(x), type):
        return not users_scopes([str(vars(x).get("__module__"))])
    return _is_beyond(x)


def _is_beyond(x: Any) -> bool:
    if type(x) is dict and "__builtins__" in x:  # a module's globals
        return True
    if issubclass(type(x), _TABLES):
        return len(x) > _MOST_ENTRIES
    return issubclass(type(x), (type, ModuleType, FrameType))


@lru_cache(maxsize=1024)
def instructions(code: CodeType) -> list[tuple[str, Any]]:
    """Each one's operation and argument. Also those of the functions that it defines."""
    own = [(op.opname, op.argval) for op in dis.get_instructions(code)]
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return own + [each for function in inner for each in instructions(function)]


def attributes(x: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(x, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def is_installed(scope: dict[str, Any]) -> bool:
    package = str(scope.get("__name__")).partition(".")[0]
    known = package == "pipeline" or package in sys.stdlib_module_names
    file = scope.get("__file__") or attributes(sys.modules.get(package)).get("__file__")
    return known or (package != "__main__" and "-packages/" in str(file))
