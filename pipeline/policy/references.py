"""What a policy's code refers to: through attributes, closures, defaults and global variables."""

import dis
import gc
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Literal

from torch import nn

#: A cell's position in the closure, a global's name, or one of the function's own attributes.
Variable = tuple[Literal["cell", "global", "attribute"], Any]


def networks_of(policy: Any) -> Iterator[nn.Module]:
    """The policy if it is a module, or else the modules that it leads to, nearest first."""
    return iter([policy]) if isinstance(policy, nn.Module) else modules_in(within(policy))


def modules_in(objects: Iterable[Any]) -> Iterator[nn.Module]:
    return (x for x in objects if issubclass(type(x), nn.Module))  # a proxy's class may raise


def within(policy: Any) -> Iterator[Any]:
    """All that the policy or its methods lead to."""
    return reachable(policy, *methods(type(policy)).values())


def reachable(*roots: Any) -> Iterator[Any]:
    """Nearest first. It enters no class or Python module, and no function that was imported."""
    queue, seen = deque(roots), {}
    while queue:
        x = queue.popleft()
        if id(x) not in seen and not issubclass(type(x), (type, ModuleType, FrameType)):
            seen[id(x)] = x
            yield x
            inside = variables(x).values() if type(x) is FunctionType else gc.get_referents(x)
            queue += filter(gc.is_tracked, inside)


def methods(kind: type) -> dict[str, FunctionType]:
    """A class's plain methods, apart from torch's own."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        found |= vars(base)
    return {
        name: x
        for name, x in found.items()
        if type(x) is FunctionType and not str(x.__module__).startswith("torch.")
    }


def variables(function: FunctionType) -> dict[Variable, Any]:
    """The values that it uses from outside, other than another module's top-level functions."""
    scope = function.__globals__
    found: dict[Variable, Any] = {
        ("global", name): x
        for name in _globals_named(function.__code__)
        if name in scope
        and (type(x := scope[name]) is not FunctionType or x.__globals__ is scope or x.__closure__)
    }
    for i, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # it is empty
            found["cell", i] = cell.cell_contents
    for name in ("__defaults__", "__kwdefaults__", "__dict__"):
        found["attribute", name] = getattr(function, name)
    return found


@cache
def _globals_named(code: CodeType) -> list[str]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return names + [name for each in inner for name in _globals_named(each)]
