"""Noticing when the learner changes something that workers use, but that `publish` does not send.

From the methods that workers call, it follows the names that users' code reads. What that code
also changes is its own scratch space, and is left out. This only ever leads to a warning.
"""

import logging
import math
import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from pipeline.data.spec import Spec, owner, state_of
from pipeline.policy.references import (
    attributes,
    checksum,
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
_SENDING = ("state_dict", "get_extra_state")
#: It looks at no more of a container's entries, of an array's elements, and of things in all.
_ENTRIES, _ELEMENTS, _THINGS = 2**8, 2**14, 2**15


class Unsent:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._publishes = spec, 0
        self._at_start = self._marks(spec.policy, ())

    def check(self, policy: Any, settings: Collection[str]) -> None:
        """Call it at every `publish`. It looks at the 1st, 2nd, 4th, ..."""
        self._publishes += 1
        if self._publishes.bit_count() > 1:
            return
        if self._publishes == 1 and not (settings or hasattr(owner(policy), "state_dict")):
            log.warning("The policy has no state_dict, so it stays as it was in the workers.")
        now = self._marks(policy, settings) if self._at_start else {}
        if changed := [name for name, x in now.items() if self._at_start.get(name, x) != x]:
            self._at_start = {}
            log.warning(
                "%s has changed, but is not in the policy's state_dict, so workers still have its "
                "first value. Make it a layer or a buffer of the policy, or publish it as a "
                "setting for a `configure` method.",
                changed[0],
            )

    def _marks(self, policy: Any, settings: Collection[str]) -> dict[str, Any]:
        """What stands for each number, string and array in use, by the way to it."""
        if type(self._spec.policy) is MethodType:
            policy = MethodType(self._spec.policy.__func__, owner(policy))
        sent = {memory_of(x) for x in state_of(owner(policy)).values() if is_plain_tensor(x)}
        marks: dict[str, Any] = {}
        for name, x in _in_use(policy, self._spec.enrichments, settings):
            with suppress(RuntimeError):  # torch has kinds of tensor that cannot be read as bytes
                if not (is_plain_tensor(x) and memory_of(x) in sent) and (mark := _mark(x)):
                    marks.setdefault(name, mark)  # an object's own value hides its class's
        return marks


def _mark(x: Any) -> object:
    if x is None or issubclass(type(x), (int, float, str, np.number)):
        return (x if x == x else "NaN",)
    if not (type(x) is np.ndarray or (is_plain_tensor(x) and x.is_leaf)):
        return None
    while math.prod(x.shape) > _ELEMENTS:
        x = x.swapaxes(0, x.shape.index(max(x.shape)))[::2]
    return x.shape, hash(x.tobytes()) if type(x) is np.ndarray else checksum(x)


def _in_use(policy: Any, enrichments: list[Any], settings: Collection[str]) -> list[Named]:
    roots = [("policy", policy), *((f"enrich[{i}]", x) for i, x in enumerate(enrichments))]
    read = {*_ACTING, *_SENDING, *_ENRICHING * bool(enrichments), *["configure"] * bool(settings)}
    written, known = {"training", *settings}, 0
    while known < len(read):
        known, found = len(read), _walk(roots, read, written)
    return [(name, x) for name, x in found if written.isdisjoint(re.findall(r"\w+", name))]


def _walk(roots: list[Named], read: set[str], written: set[str]) -> list[Named]:
    """Adds to the names that are `read` and `written`, as it meets more code."""
    found, seen = list(roots), set()
    for name, x in found:
        if id(x) in seen or len(found) > _THINGS:
            continue
        seen.add(id(x))
        if type(x) is not FunctionType:
            found += _parts(name, x, read)
        elif not is_installed(x.__globals__):
            found += _variables(x, read, written)
    return found


def _variables(function: FunctionType, read: set[str], written: set[str]) -> list[Named]:
    if function.__name__ in _SENDING:
        written.update(function.__code__.co_names)
        return []
    for before, op in pairwise(instructions(function.__code__)):
        if op.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            written.add(op.argval)
        elif op.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "LOAD_CONST") and type(op.argval) is str:
            read.add(op.argval)
            if op.argval.endswith("_") and before.opname == "LOAD_ATTR":  # torch's in-place calls
                written.add(before.argval)
    variables = [(key, value) for _, key, value in named_by(function)]
    for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            variables.append((key, cell.cell_contents))
    return variables


def _parts(name: str, x: Any, read: set[str]) -> list[Named]:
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
    if issubclass(kind, nn.Module):  # a library's layer reads its own, in code that is not followed
        parts += [*own["_modules"].items(), *own["_parameters"].items()]
        unkept = own["_non_persistent_buffers_set"] - read
        parts += [each for each in own["_buffers"].items() if each[0] not in unkept]
    return [(f"{name}.{key}", value) for key, value in parts]
