"""Noticing when the learner changes something that workers use, but that `publish` does not send.

From the methods that workers call, it follows the names that users' code reads. What that code
also assigns is its own scratch space, and is left out. This only ever leads to a warning.
"""

import logging
import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from pipeline.data.spec import Spec, owner, state_of
from pipeline.policy.references import (
    MOST_ENTRIES,
    MOST_OBJECTS,
    attributes,
    checksum,
    instructions,
    is_installed,
    is_plain_tensor,
    memory_of,
    named_by,
)

log = logging.getLogger("pipeline")

_ACTING = ("__call__", "forward", "initial_state")
_ENRICHING = ("value", "q_values", "scale_reward")
_SAMPLED = 2**14  # elements of an array


class Unsent:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._publishes = spec, 0
        self._at_start = _marks(spec.policy, spec, configured=False)

    def check(self, policy: Any, configured: bool) -> None:
        """Looks at the 1st, 2nd, 4th, ... call. `configured` is whether there are any settings."""
        self._publishes += 1
        if self._publishes.bit_count() > 1:
            return
        if self._publishes == 1 and not (configured or hasattr(owner(policy), "state_dict")):
            log.warning("The policy has no state_dict, so it stays as it was in the workers.")
        now = _marks(policy, self._spec, configured) if self._at_start else {}
        if changed := [name for name, x in now.items() if self._at_start.get(name, x) != x]:
            self._at_start = {}
            log.warning(
                "%s has changed, but is not in the policy's state_dict, so workers still have its "
                "first value. Make it a layer or a buffer of the policy, or publish it as a "
                "setting for a `configure` method.",
                changed[0],
            )


def _marks(policy: Any, spec: Spec, configured: bool) -> dict[str, Any]:
    """What stands for each number, string and array in use, by the way to it."""
    if type(spec.policy) is MethodType:
        policy = MethodType(spec.policy.__func__, owner(policy))
    roots = [("policy", policy), *((f"enrich[{i}]", x) for i, x in enumerate(spec.enrichments))]
    read = {*_ACTING, *_ENRICHING * bool(spec.enrichments), *["configure"] * configured}
    written, known = {"training"}, 0
    while known < len(read):
        known, found = len(read), list(_walk(roots, read, written))
    sent = {memory_of(x) for x in state_of(owner(policy)).values() if is_plain_tensor(x)}
    marks: dict[str, Any] = {}
    for name, x in found:
        if not written.isdisjoint(name.replace("[", ".").split(".")):
            continue
        if x is None or issubclass(type(x), (int, float, str, np.number)):
            marks[name] = x if type(x) is int else repr(x)  # so that NaN is like NaN
        elif type(x) is np.ndarray:
            marks[name] = hash(x.flat[:: math.ceil(x.size / _SAMPLED) or 1].tobytes())
        elif is_plain_tensor(x) and x.is_leaf and memory_of(x) not in sent:
            marks[name] = checksum(x.detach().ravel()[:: math.ceil(x.numel() / _SAMPLED) or 1])
    return marks


def _walk(roots: list[tuple[str, Any]], read: set[str], written: set[str]) -> Iterator[Any]:
    """Adds to the names that are `read` and `written`, as it meets more code."""
    queue = deque(roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < MOST_OBJECTS:
        name, x = queue.popleft()
        yield name, x
        if id(x) in seen:
            continue
        seen[id(x)] = x
        if type(x) is not FunctionType:
            queue += _parts(name, x, read)
        elif not is_installed(x.__globals__):
            for op in instructions(x.__code__):
                if op.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "LOAD_CONST"):
                    read.update([op.argval] if type(op.argval) is str else [])
                elif op.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
                    written.add(op.argval)
            queue += [(key, value) for _, key, value in named_by(x)]
            for key, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
                with suppress(ValueError):  # it is empty
                    queue.append((key, cell.cell_contents))


def _parts(name: str, x: Any, read: set[str]) -> list[tuple[str, Any]]:
    kind = type(x)
    if kind in (MethodType, partial, property, staticmethod, torch.Tensor, nn.Parameter):
        links = ("__self__", "__func__", "func", "args", "fget")
        return [(name, getattr(x, key)) for key in links if hasattr(x, key)]
    if kind in (list, tuple, dict) and len(x) <= MOST_ENTRIES:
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
