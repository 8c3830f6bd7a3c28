"""The random generators that user code draws from, in a worker or an enricher.

Beside the global ones, there are those that it made before the process started. Every process has
a copy of these in the same state, so unless they were seeded too, all would draw the same numbers.
"""

import os
import random
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from pipeline.policy.references import owned_by, users_scopes

_entropy = random.Random()
os.register_at_fork(after_in_child=_entropy.seed)
_GLOBAL = (torch.default_generator, random.seed.__self__, np.random.rand.__self__, _entropy)  # type: ignore[attr-defined]
_ODD = 0x9E3779B9  # so its multiples are all different in 32 bits


class _Controls(NamedTuple):
    seed: Callable[[int], object]
    save: Callable[[], Any]
    restore: Callable[[Any], object]


class Generators:
    def __init__(self, used: Iterable[Any], env: Any, device: torch.device) -> None:
        """`used` is all that the policy and the enrichers lead to."""
        #: By id.
        self.held: dict[int, Any] = {}
        self._controls = [] if device.type == "cpu" else [_of_accelerator(device)]
        self._modules: set[str] = set()
        registered = (each.entry_point for each in gym.registry.values())
        self._hold(chain(_GLOBAL, used, owned_by(env, *registered)))
        self.search_new_modules()

    def search_new_modules(self) -> None:
        if new := sys.modules.keys() - self._modules:
            self._modules |= new
            self._hold(owned_by(*users_scopes(sorted(new))))

    def seed(self, seed: int) -> None:
        """Each differently."""
        for i, each in enumerate(self._controls):
            each.seed((seed + i * _ODD) % 2**32)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Runs a block on fresh seeds, and then puts the old states back."""
        states = [(each, each.save()) for each in self._controls]
        self.seed(seed)
        try:
            yield
        finally:
            for each, state in states:
                each.restore(state)

    def _hold(self, things: Iterable[Any]) -> None:
        for x in things:
            if id(x) not in self.held and (controls := _controls_of(x)):
                self.held[id(x)] = x
                self._controls.append(controls)


@contextmanager
def seedable_entropy() -> Iterator[None]:
    """In the block, a NumPy generator that is made without a seed takes one that follows ours.

    That is also how a space seeds itself, at its first `sample`.
    """
    vars(np.random.bit_generator)["randbits"] = _entropy.getrandbits
    try:
        yield
    finally:
        vars(np.random.bit_generator)["randbits"] = secrets.randbits


def _controls_of(x: Any) -> _Controls | None:
    kind = type(x)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _Controls(x.seed, x.getstate, x.setstate)
    if issubclass(kind, torch.Generator):
        return _Controls(x.manual_seed, x.get_state, x.set_state)
    if issubclass(kind, (np.random.Generator, np.random.RandomState)):
        bits = x._bit_generator
        if issubclass(kind, np.random.RandomState) and type(bits) is np.random.MT19937:
            return _Controls(x.seed, x.get_state, x.set_state)
        return _of_attribute(bits, "state", lambda seed: type(bits)(seed).state)
    if issubclass(kind, gym.Space):
        return _of_attribute(x, "_np_random", lambda _: None)
    return None


def _of_attribute(holder: Any, name: str, fresh: Callable[[int], Any]) -> _Controls:
    restore = partial(setattr, holder, name)
    return _Controls(lambda seed: restore(fresh(seed)), partial(getattr, holder, name), restore)


def _of_accelerator(device: torch.device) -> _Controls:
    module = torch.get_device_module(device)
    save, restore = (
        partial(f, device=device) for f in (module.get_rng_state, module.set_rng_state)
    )
    return _Controls(torch.manual_seed, save, restore)
