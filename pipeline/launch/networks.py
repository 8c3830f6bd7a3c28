"""Networks that are global variables of users' modules, which a worker's import makes anew."""

import gc
import logging
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from pipeline.data.spec import Spec, local, owner
from pipeline.launch.usage import Usage
from pipeline.policy.references import (
    attributes,
    instructions,
    is_installed,
    networks_in,
    reachable,
    used_by,
)
from pipeline.policy.versions import unwrapped

log = logging.getLogger("pipeline")

_PLAIN = (bool, int, float, str, tuple, np.ndarray, np.float32, np.float64, Tensor)


class Network(NamedTuple):
    name: str
    #: The `state_dict`, if the network cannot be pickled, or would arrive on another device.
    sent: Any
    #: Whether it has a part of the policy, or the policy's or an enricher's code names it.
    own: bool
    #: Whether something else holds it too, such as a class or a default argument.
    aliased: bool = False

    def install(self, scope: dict[str, Any], twins: dict[int, Any]) -> None:
        """Where it can, a module keeps the network it made, which hooks and optimizers refer to.

        `twins` has the learner's layer for each that has been dealt with, as the learner may have
        made two out of one.
        """
        made, sent = scope.get(self.name), self.sent
        if isinstance(sent, dict) and not self.own:
            if isinstance(made, nn.Module) and id(made) not in twins:
                _load_weights(made, sent, self.name)
            return
        pairs = _pairs(made, sent)
        if any(twins.setdefault(id(x), (x, theirs))[1] is not theirs for x, theirs in pairs):
            scope[self.name] = sent
        elif isinstance(made, nn.Module) and not self.own and _build(made) == _build(sent):
            _load(made, sent)
        else:
            scope[self.name] = sent
            for ours, theirs in pairs if self.aliased else ():
                attributes(ours).update(attributes(theirs))


def find_networks(
    scopes: dict[str, dict[str, Any]],
    named: list[Any],
    usage: Usage,
    spec: Spec,
    can_pickle: Callable[[Any], bool],
) -> Iterator[tuple[str, Network]]:
    """Those of these modules that are in the policy or among the `named`, each with its module."""
    agent = {id(x) for x in [owner(spec.policy)] if hasattr(x, "state_dict")}
    found = [
        (module, name, local(x))
        for module, scope in scopes.items()
        for name, x in list(scope.items())
        if id(x) in agent or issubclass(type(x), (nn.Module, Tensor))
    ]
    if not found:  # which saves the searches
        return
    parts = agent.union(*map(_parts, networks_in(reachable(owner(spec.policy)))))
    used = set(map(id, networks_in(used_by(spec.policy, *spec.enrichments))))
    networks = used.union(map(id, networks_in(named)))
    held = set(map(id, gc.get_referents(*named)))
    for module, name, x in found:
        if id(x) in parts and id(x) not in networks:
            yield module, Network(name, x, own=True, aliased=id(x) in held)
        elif id(x) in networks and (id(x) in parts or not usage.changes(name, "")):
            own = id(x) in parts or id(x) in used or not parts.isdisjoint(_parts(x))
            if can_pickle(x) and (own or all(weight.is_cpu for weight in x.parameters())):
                yield module, Network(name, x, own, id(x) in held)
            else:
                yield module, Network(name, unwrapped(x).state_dict(), own=False)


def _load(made: nn.Module, sent: nn.Module) -> None:
    """Its weights, and the plain attributes that its own code does not set as it runs."""
    made.load_state_dict(sent.state_dict())
    for weight, theirs in zip(made.parameters(), sent.parameters(), strict=False):
        weight.requires_grad_(theirs.requires_grad)
    for ours, layer in _pairs(made, sent):
        own = (x for kind in type(ours).__mro__ for x in vars(kind).values())
        methods = (x for x in own if type(x) is FunctionType and not is_installed(x.__globals__))
        code = (
            each for x in methods if x.__name__ != "__init__" for each in instructions(x.__code__)
        )
        working = {name for op, name in code if op == "STORE_ATTR"}
        unsaved = {name: layer._buffers[name] for name in layer._non_persistent_buffers_set}
        for name, x in (vars(layer) | unsaved).items():
            if type(x) in _PLAIN and name not in working and not name.startswith("_"):
                setattr(ours, name, x)


def _load_weights(made: nn.Module, state: dict[str, Any], name: str) -> None:
    if (made := unwrapped(made)).state_dict().keys() == state.keys():
        made.load_state_dict(state)
    else:
        log.warning("Workers make their own %s, as the learner's cannot be copied to them.", name)


def _parts(network: nn.Module) -> set[int]:
    return set(map(id, (*network.modules(), *network.parameters(), *network.buffers())))


def _pairs(made: Any, sent: Any) -> list[tuple[Any, Any]]:
    """The two themselves and their layers, wherever those have the same name and type."""
    ours, theirs = (
        dict(x.named_modules()) if isinstance(x, nn.Module) else {"": x} for x in (made, sent)
    )
    return [(x, theirs[name]) for name, x in ours.items() if _kind(x) == _kind(theirs.get(name))]


def _kind(layer: Any) -> str:
    """By name, as torch makes a class for each parametrized layer."""
    return type(layer).__qualname__


def _build(network: nn.Module) -> object:
    """Equal for networks that can take each other's weights as they are."""
    if any(map(nn.parameter.is_lazy, network.parameters())):
        return object()
    state = network.state_dict().items()
    weights = {k: (x.dtype, x.shape, x.device) if isinstance(x, Tensor) else None for k, x in state}
    return weights, list(map(_kind, network.modules()))
