"""Copying a policy so that all its code uses the copy.

`copy.deepcopy` shares functions. A hook, a lambda or a `torch.vmap` in the copy would thus go on
using the original, which no published weights or settings ever reach.
"""

import copy
import io
import pickle
import weakref
from functools import partial
from itertools import chain
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from pipeline.policy.references import Variable, methods, modules_in, reachable, variables

_NEVER_COPIED = (type, ModuleType, BuiltinFunctionType, CodeType, property, weakref.ref)


def copy_around[T](policy: Any, code: T) -> T:
    """A deep copy of `code`, in which whatever leads to `policy` leads to one copy of that."""
    parts = _parts(policy)
    copier = _Copier(file := io.BytesIO(), set(map(id, parts)))
    # A class stays as it is, so an instance gets its own version of a method that has to change.
    changed = {kind: copier.changed_methods(kind) for kind in dict.fromkeys(map(type, parts))}
    copier.dump((code, [(x, changed[type(x)]) for x in parts if changed[type(x)]]))
    file.seek(0)
    result: T
    result, overrides = _Loader(file, copier.kept).load()
    for instance, functions in overrides:
        for name, function in functions.items():
            vars(instance).setdefault(name, MethodType(function, instance))
    return result


def _parts(policy: Any) -> list[Any]:
    parts = [] if policy is None else [policy]
    for network in modules_in([policy, *getattr(policy, "__dict__", {}).values()]):
        parts += chain(network.modules(), network.parameters(), network.buffers())
    return parts


class _Copier(pickle.Pickler):
    """Pickling within one process is a deep copy that can be told what to do with functions."""

    def __init__(self, file: io.BytesIO, parts: set[int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._parts = parts
        #: By an original's id, what the copy has in its place without any pickling.
        self.kept: dict[int, Any] = {}
        self._memo: dict[int, Any] = {}

    def changed_methods(self, kind: type) -> dict[str, FunctionType]:
        found = {name: f for name, f in methods(kind).items() if not name.startswith("__")}
        return {name: f for name, f in found.items() if self._leading(f)}

    def persistent_id(self, obj: Any) -> int | None:
        kind = type(obj)
        if id(obj) not in self.kept:
            if issubclass(kind, _NEVER_COPIED) or (kind is FunctionType and not self._leading(obj)):
                self.kept[id(obj)] = obj
            elif hasattr(kind, "__deepcopy__"):
                self.kept[id(obj)] = copy.deepcopy(obj, self._memo)
            else:
                return None
        return id(obj)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is MethodType:
            return MethodType, (obj.__func__, obj.__self__)
        if type(obj) is not FunctionType:
            return NotImplemented
        leading = self._leading(obj)
        make = partial(_twin, obj, set(leading))
        self.kept[id(make)] = make
        return make, (), leading, None, None, _assign

    def _leading(self, function: FunctionType) -> dict[Variable, Any]:
        """Its variables that lead to a part of the policy."""
        return {
            variable: value
            for variable, value in variables(function).items()
            if not self._parts.isdisjoint(map(id, reachable(value)))
        }


class _Loader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, kept: dict[int, Any]) -> None:
        super().__init__(file)
        self._kept = kept

    def persistent_load(self, key: int) -> Any:
        return self._kept[key]


def _twin(function: FunctionType, own: set[Variable]) -> FunctionType:
    """The same function, except that these variables can be assigned without changing it."""
    scope, cells = function.__globals__, enumerate(function.__closure__ or ())
    if any(kind == "global" for kind, _ in own):
        scope = dict(scope)
    closure = tuple(CellType() if ("cell", i) in own else cell for i, cell in cells)
    twin = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, vars(function)
    return twin


def _assign(twin: Any, values: dict[Variable, Any]) -> None:
    for (kind, name), value in values.items():
        if kind == "cell":
            twin.__closure__[name].cell_contents = value
        elif kind == "global":
            twin.__globals__[name] = value
        else:
            setattr(twin, name, value)
