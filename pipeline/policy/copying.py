"""Copies of a spec's policy and enrichments, for a process that runs one of them at a time.

`copy.deepcopy` shares functions. A hook, a lambda or a method that names a global variable would
thus go on using the original, which no published weights or settings ever reach. So every variable
outside the policy that points into it is made to point into whichever copy is in use.
"""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from pipeline.data.spec import Spec, owner
from pipeline.policy.references import Variable, assign, networks_in, used_by, variables

#: As `copy.deepcopy` keeps it: the copies, by their originals' ids.
Memo = dict[int, Any]
_PLAIN = (torch.Tensor, nn.Parameter)


class Copy(NamedTuple):
    policy: Any
    enrichments: list[Callable[..., Any]]
    #: What the policy acts with.
    networks: list[nn.Module]
    pointers: list[Variable]

    def use(self) -> None:
        for pointer in self.pointers:
            assign(*pointer)


class Original:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._code = [spec.policy, *spec.enrichments]
        self._used = list(used_by(*self._code))
        self._pointers: list[Variable] | None = None

    def copy(self) -> Copy:
        memo, copies = self._awkward_tensors(), []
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
            outside = (x for x in self._used if id(x) not in memo)
            self._pointers = [v for x in outside for v in variables(x) if _points(v[2], memo)]
        pointers = [(holder, key, copy.deepcopy(x, memo)) for holder, key, x in self._pointers]
        return Copy(copies[0], copies[1:], [memo.get(id(x), x) for x in self._networks], pointers)

    @cached_property
    def _networks(self) -> list[nn.Module]:
        policy = owner(self.spec.policy)
        return list(networks_in([policy])) or list(networks_in(used_by(policy)))

    def _awkward_tensors(self) -> Memo:
        """Copies of those that torch would refuse to copy, or would part from views of them."""
        held = (x for net in self._networks for each in net.modules() for x in vars(each).values())
        memo = {id(x): x.detach().clone() for x in held if torch.is_tensor(x) and not x.is_leaf}
        for x in self._viewed:
            twin = copy.deepcopy(x.detach(), memo)
            memo[id(x)] = nn.Parameter(twin, x.requires_grad) if type(x) is nn.Parameter else twin
        return memo

    @cached_property
    def _viewed(self) -> list[torch.Tensor]:
        """The weights that share their memory with other tensors, and those tensors."""
        tensors = [x for x in self._used if type(x) in _PLAIN and x.layout is torch.strided]
        networks = networks_in([owner(self.spec.policy)])
        weights = {id(x) for net in networks for x in (*net.parameters(), *net.buffers())}
        theirs = {_memory(x) for x in tensors if id(x) in weights}
        shared = theirs & {_memory(x) for x in tensors if id(x) not in weights}
        return [x for x in tensors if _memory(x) in shared]


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _points(value: Any, memo: Memo) -> bool:
    """Whether it has been copied, or is an unchangeable wrapper around something that has."""
    if id(value) in memo:
        return True
    if type(value) is MethodType:
        value = (value.__self__,)
    elif type(value) is partial:
        value = (value.func, *value.args)
    return type(value) is tuple and any(_points(each, memo) for each in value)
