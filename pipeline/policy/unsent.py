"""Noticing when the learner changes something that workers use, but that `publish` does not send.

From the methods that workers call, it follows the names that users' code reads. What that code
also changes is its own scratch space, and is left out. This only ever leads to a warning.
"""

import logging
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from pipeline.data.spec import Spec, local, owner, state_of
from pipeline.policy.references import (
    attributes,
    checksum,
    enclosed_by,
    instructions,
    is_installed,
    is_plain_tensor,
    memory_of,
    named_by,
)

log = logging.getLogger("pipeline")

#: A value, and the way to it as a user would type it.
Named = tuple[str, Any]
_ACTING = ("__call__", "forward", "initial_state")
_ENRICHING = ("value", "q_values", "scale_reward")
_STEPPING = ("__init__", "reset", "step", "observation", "action", "reward")
_SENDING = ("state_dict", "get_extra_state")
#: Constants of torch's layers that make no difference in eval mode.
_TRAINING = ("p", "dropout", "momentum", "inplace")
_ARRAYS = (np.ndarray, np.memmap)
#: It looks at no more of a container's entries, of an array's elements, and of things in all.
_ENTRIES, _ELEMENTS, _THINGS = 2**8, 2**14, 2**15


class Unsent:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._calls = spec, {False: 0, True: 0}
        self._at_start = self._marks(spec.policy, ())

    def check(
        self, policies: Sequence[Any], settings: Collection[str], evaluating: bool = False
    ) -> None:
        """Call it whenever some are published or evaluated. It looks the 1st, 2nd, 4th ... time."""
        calls = self._calls[evaluating] = self._calls[evaluating] + bool(policies)
        for policy in policies if calls.bit_count() == 1 else ():
            if calls == 1 and not (evaluating or settings or hasattr(owner(policy), "state_dict")):
                log.warning("The policy has no state_dict, so it stays as it was in the workers.")
            self._compare(policy, settings)

    def _compare(self, policy: Any, settings: Collection[str]) -> None:
        now = self._marks(policy, settings) if self._at_start else {}
        if changed := [name for name, x in now.items() if self._at_start.get(name, x) != x]:
            self._at_start = {k: x for k, x in self._at_start.items() if k not in changed}
            log.warning(
                "%s has changed, but is not in the policy's state_dict, so workers still have its "
                "first value. Make it a layer or a buffer of the policy, or send it as a "
                "setting for a `configure` method.",
                changed[0],
            )

    def _marks(self, policy: Any, settings: Collection[str]) -> dict[str, Any]:
        """What stands for each number, string, array and function in use, by the way to it."""
        spec, policy = self._spec, local(policy)
        if type(spec.policy) is MethodType:
            policy = MethodType(spec.policy.__func__, owner(policy))
        weights = (*state_of(owner(policy)).values(), *state_of(owner(spec.policy)).values())
        sent = {memory_of(x) for x in weights if is_plain_tensor(x)}
        roots = [("policy", policy), *((f"enrich[{i}]", x) for i, x in enumerate(spec.enrichments))]
        used = _in_use(roots, {*_ACTING, *_SENDING, *_ENRICHING * bool(roots[1:])}, settings)
        marks: dict[str, Any] = {}
        for name, x in used + _in_use([("env", spec.env)], {*_ACTING, *_STEPPING}, settings):
            with suppress(RuntimeError):  # torch has kinds of tensor that cannot be read as bytes
                if not (is_plain_tensor(x) and memory_of(x) in sent) and (mark := _mark(x)):
                    marks.setdefault(name, mark)  # an object's own value hides its class's
        return marks


def _mark(x: Any) -> object:
    if x is None or issubclass(type(x), (int, float, str, np.number)):
        return (x if x == x else "NaN",)
    if type(x) is BuiltinFunctionType or (type(x) is FunctionType and is_installed(x.__globals__)):
        return x.__name__ != "forward" and not x.__name__.startswith("_") and (x.__qualname__,)
    if not (type(x) in _ARRAYS or (is_plain_tensor(x) and x.is_leaf)):
        return None
    while math.prod(x.shape) > _ELEMENTS:
        x = x.swapaxes(0, x.shape.index(max(x.shape)))[::2]
    return x.shape, hash(x.tobytes()) if type(x) in _ARRAYS else checksum(x)


def _in_use(roots: list[Named], methods: set[str], settings: Collection[str]) -> list[Named]:
    methods, read = {*methods, *["configure"] * bool(settings)}, set[str]()
    written, known = {"training", *settings}, -1
    while known < len(read):
        known, found = len(read), _walk(roots, methods, read, written)
    return [(name, x) for name, x in found if written.isdisjoint(re.findall(r"\w+", name))]


def _walk(roots: list[Named], methods: set[str], read: set[str], written: set[str]) -> list[Named]:
    """Adds to the names that are `read` and `written`, as it meets more code."""
    found, seen = list(roots), set()
    for name, x in found:
        if id(x) in seen or len(found) > _THINGS:
            continue
        seen.add(id(x))
        if type(x) is not FunctionType:
            found += _parts(name, x, methods, read)
        elif not is_installed(x.__globals__):
            found += _variables(x, read, written)
    return found


def _variables(function: FunctionType, read: set[str], written: set[str]) -> list[Named]:
    if function.__name__ in _SENDING:
        written.update(function.__code__.co_names)
        return []
    for before, (op, name) in pairwise(instructions(function.__code__)):
        if op in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            if not (function.__name__ == "__init__" and before[0].startswith("LOAD_FAST")):
                written.add(name)
        elif op in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "LOAD_CONST") and type(name) is str:
            read.add(name)
            if name.endswith("_") and before[0] == "LOAD_ATTR":  # torch's in-place calls
                written.add(before[1])
    enclosed = [(name, value) for name, _, value in enclosed_by(function)]
    return [(name, value) for _, name, value in named_by(function)] + enclosed


def _parts(name: str, x: Any, methods: set[str], read: set[str]) -> list[Named]:
    kind = type(x)
    if kind in (MethodType, partial, property, staticmethod, torch.Tensor, nn.Parameter):
        links = ("__self__", "__func__", "func", "args", "fget")
        return [(name, getattr(x, key)) for key in links if hasattr(x, key)]
    if kind in (list, tuple, dict) and len(x) <= _ENTRIES:
        entries = x.items() if kind is dict else enumerate(x)
        return [(f"{name}[{k!r}]", v) for k, v in entries if type(k) is not str or k in read]
    own = attributes(x)
    if kind is ModuleType and is_installed(own):
        return []
    scopes = [own, *map(vars, (x if issubclass(kind, type) else kind).__mro__)]
    parts = [(key, scope[key]) for scope in scopes for key in sorted(read & scope.keys())]
    called = ((key, scope[key]) for scope in scopes for key in sorted(methods & scope.keys()))
    parts += [(key, value) for key, value in called if callable(value)]
    if issubclass(kind, nn.Module):  # a library's layer reads its own, in code that is not followed
        parts += [*own["_modules"].items(), *own["_parameters"].items()]
        constants = () if own["_parameters"] else getattr(kind, "__constants__", ())
        parts += [(key, own[key]) for key in constants if key in own and key not in _TRAINING]
        unkept = own["_non_persistent_buffers_set"] - read
        parts += [each for each in own["_buffers"].items() if each[0] not in unkept]
    return [(f"{name}.{key}", value) for key, value in parts]
