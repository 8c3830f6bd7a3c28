"""The random generators that user code draws from, in a worker or an enricher.

Beside the global ones, there are those that it made before the process started. Every process has
a copy of these in the same state, so unless they were seeded too, all would draw the same numbers.
"""

import os
import random
import secrets
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import gymnasium as gym
import numpy as np
import torch

from pipeline.policy.references import attributes, owned_by, users_scopes

_entropy = random.Random()
os.register_at_fork(after_in_child=_entropy.seed)
_GLOBAL = (torch.default_generator, random.seed.__self__, np.random.rand.__self__, _entropy)  # type: ignore[attr-defined]
_KINDS = (random.Random, torch.Generator, np.random.Generator, np.random.RandomState)


class _Controls(NamedTuple):
    seed: Callable[[int], object]
    save: Callable[[], Any]
    restore: Callable[[Any], object]


class Generators:
    def __init__(self, used: Iterable[Any], env: Any, device: torch.device) -> None:
        """`used` is all that the policy and the enrichers lead to."""
        #: By id.
        self.held: dict[int, Any] = {id(x): x for x in _GLOBAL}
        #: Each with what sets its seed apart.
        self._global = [] if device.type == "cpu" else [(0, _of_accelerator(device))]
        self._global += [(i << 30, _controls_of(x)) for i, x in enumerate(_GLOBAL)]
        self._own: list[tuple[int, _Controls]] = []
        self._spaces = WeakValueDictionary[int, Any]()
        self._names, self._modules = Counter[str](), set[str]()
        entries = gym.registry.values()
        makers = (x for e in entries for x in (e.entry_point, e.vector_entry_point, e.kwargs))
        self._hold([*used, *owned_by(env, *makers)])
        self.search_new_modules()

    def search_new_modules(self) -> None:
        if new := sys.modules.keys() - self._modules:
            self._modules |= new
            self._hold(list(owned_by(*users_scopes(sorted(new)))))

    def note_spaces(self, things: Iterable[Any]) -> None:
        self._spaces.update({id(x): x for x in things if issubclass(type(x), gym.Space)})

    def seed_global(self, seed: int) -> None:
        for salt, each in self._global:
            each.seed(seed ^ salt)

    def seed(self, seed: int) -> None:
        self.seed_global(seed)
        for salt, each in self._own:
            each.seed(seed ^ salt)
        for space in self._spaces.values():
            space._np_random = None  # its next `sample` seeds it, as in `seedable_entropy`

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Runs a block on fresh seeds, and then puts the old states back."""
        states = [(each, each.save()) for _, each in self._global + self._own]
        spaces = [(space, space._np_random) for space in self._spaces.values()]
        self.seed(seed)
        try:
            yield
        finally:
            for each, state in states:
                each.restore(state)
            for space, generator in spaces:
                space._np_random = generator

    def _hold(self, things: list[Any]) -> None:
        """Seeds go by name, as a spec's file may have generators that only some processes get."""
        self.note_spaces(things)
        new = {id(x): x for x in things if _can_seed(x) and id(x) not in self.held}
        scopes = (x if type(x) is dict else attributes(x) for x in reversed(things) if new)
        names = {id(x): key for scope in scopes for key, x in [*scope.items()] if type(key) is str}
        for at, x in new.items():
            self._names[name := names.get(at, "")] += 1
            salt = zlib.crc32(ascii((name, self._names[name])).encode())
            self._own.append((salt, _controls_of(x)))
        self.held |= new


@contextmanager
def seedable_entropy() -> Iterator[None]:
    """In the block, a NumPy generator that is made without a seed takes one that follows ours."""
    vars(np.random.bit_generator)["randbits"] = _entropy.getrandbits
    try:
        yield
    finally:
        vars(np.random.bit_generator)["randbits"] = secrets.randbits


def _can_seed(x: Any) -> bool:
    return issubclass(type(x), _KINDS) and not isinstance(x, random.SystemRandom)


def _controls_of(x: Any) -> _Controls:
    if isinstance(x, random.Random):
        return _Controls(x.seed, x.getstate, x.setstate)
    if isinstance(x, torch.Generator):
        return _Controls(x.manual_seed, x.get_state, x.set_state)
    bits = x._bit_generator
    if isinstance(x, np.random.RandomState) and type(bits) is np.random.MT19937:
        return _Controls(x.seed, x.get_state, x.set_state)

    def restore(saved: tuple[Any, Any]) -> None:
        bits.__init__(saved[0] or 0)  # nothing else sets the sequence that `spawn` draws on
        bits.state = saved[1]

    return _Controls(bits.__init__, lambda: (bits.seed_seq, bits.state), restore)


def _of_accelerator(device: torch.device) -> _Controls:
    module = torch.get_device_module(device)
    restore = partial(module.set_rng_state, device=device)
    return _Controls(torch.manual_seed, partial(module.get_rng_state, device), restore)
