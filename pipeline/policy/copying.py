"""Copies of a spec's policy and enrichments, for a process that runs one of them at a time.

`copy.deepcopy` shares functions and classes. A hook, a lambda or a method that names a global
variable thus goes on using the original. So the copies share their weights with it, and any way to
them finds those that were loaded last. For settings and the rest, every variable outside the policy
that is found to point into it is made to point into whichever copy is in use. The copies also share
its random generators, which are seeded along with the global ones.
"""

import copy
import logging
import threading
from collections.abc import Callable
from functools import cached_property, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from pipeline.data.spec import Spec, owner, state_of
from pipeline.policy.generators import Generators
from pipeline.policy.references import (
    Variable,
    assign,
    fingerprints,
    is_plain_tensor,
    networks_of,
    used_by,
    variables,
)
from pipeline.policy.weights import SharedWeights, among, move, separate

log = logging.getLogger("pipeline")

#: As `copy.deepcopy` keeps it: the copies, by their originals' ids.
Memo = dict[int, Any]


class Copy(NamedTuple):
    policy: Any
    enrichments: list[Callable[..., Any]]
    #: What the policy acts with.
    networks: list[nn.Module]
    pointers: list[Variable]
    #: Where its layers hold shared buffers.
    places: list[Variable]

    def use(self) -> None:
        for pointer in self.pointers:
            assign(*pointer)

    def share_again(self) -> None:
        """A layer may have replaced a buffer while acting."""
        for place in self.places:
            assign(*place)


class Original:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._code = [spec.policy, *spec.enrichments]
        self._used = list(used_by(*self._code))
        self.generators = Generators(self._used, spec.env, torch.device(spec.policy_device))
        self._pointers: list[Variable] | None = None
        self._checked = False

    def copy(self) -> Copy:
        """With the starting weights, as an earlier copy may have changed even their shapes."""
        shared: Memo = {id(x): x for x in self.weights.tensors}
        memo = shared | self.generators.held
        self.weights.back_to_start()
        for x in self._tensors:
            if not x.is_leaf and id(x) not in memo:  # which torch would refuse to copy
                memo[id(x)] = x.detach().clone()
        copies: list[Any] = []
        for code in self._code:
            finished = len(memo)
            try:
                copies.append(copy.deepcopy(code, memo))
            except TypeError:  # a callable that holds a lock or a file can only be shared
                if not copies and hasattr(owner(code), "state_dict"):
                    raise
                copies.append(code)
                while len(memo) > finished:
                    memo.popitem()
        if self._pointers is None:
            inside = memo.keys() - self.generators.held.keys()
            outside = (x for x in self._used if id(x) not in inside)
            self._pointers = [v for x in outside for v in variables(x) if _points(v[2], inside)]
        pointers = [(holder, key, copy.deepcopy(x, memo)) for holder, key, x in self._pointers]
        self.generators.note_spaces(memo.values())
        networks = [memo.get(id(x), x) for x in self._networks]
        for network in networks:
            _prepare(network, self.spec.policy_device)
        for network in self._enrichers_networks:
            memo.get(id(network), network).eval()
        holders = [layer._buffers for network in networks for layer in network.modules()]
        places = [each for x in holders for each in variables(x) if id(each[2]) in shared]
        return Copy(copies[0], copies[1:], networks, pointers, places)

    @cached_property
    def weights(self) -> SharedWeights:
        """The original's, made ready for acting."""
        if threading.current_thread() is not threading.main_thread():
            return SharedWeights([])  # the learner may be training these very ones
        if isinstance(policy := owner(self.spec.policy), nn.Module):
            separate(policy)
        move(shared := among(self._tensors, state_of(policy).values()), self.spec.policy_device)
        for network in self._networks:
            _prepare(network, self.spec.policy_device)
        return SharedWeights(shared)

    def check_fingerprints(self, learners: list[int]) -> None:
        """Once. A network that differs may be one that is never called, so it is no error."""
        if not self._checked and not fingerprints(self._networks).issubset(learners):
            log.warning(
                "A network that the policy refers to has other weights here than in the learner. "
                "To have them sent, make the policy an nn.Module, with the network as a layer."
            )
        self._checked = True

    @cached_property
    def _networks(self) -> list[nn.Module]:
        return networks_of(self.spec.policy)

    @cached_property
    def _enrichers_networks(self) -> list[nn.Module]:
        return [network for each in self.spec.enrichments for network in networks_of(each)]

    @cached_property
    def _tensors(self) -> list[torch.Tensor]:
        own = (x for net in self._networks for x in (*net.parameters(), *net.buffers()))
        return list({id(x): x for x in (*self._used, *own) if is_plain_tensor(x)}.values())


@torch.no_grad()  # a recurrent layer computes its parametrized weights anew
def _prepare(network: nn.Module, device: str) -> None:
    if not any(x.is_meta for x in network.parameters()):  # a template for `functional_call`
        network.to(device)
    network.eval()


def _points(value: Any, copied: set[int]) -> bool:
    """Whether it has been copied, or is an unchangeable wrapper around something that has."""
    if id(value) in copied:
        return True
    if type(value) is MethodType:
        value = (value.__self__,)
    elif type(value) is partial:
        value = (value.func, *value.args)
    return type(value) is tuple and any(_points(each, copied) for each in value)
