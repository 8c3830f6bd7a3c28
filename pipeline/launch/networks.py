"""Networks that are global variables of users' modules, which a worker's import makes anew."""

import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from pipeline.data.spec import Spec, local, owner
from pipeline.policy.references import attributes, networks_in, reachable, used_by

#: What every layer has, for its weights, layers and hooks.
_MACHINERY = vars(nn.Module()).keys() - {"training"}


class Network(NamedTuple):
    name: str
    #: The `state_dict`, if the network cannot be pickled.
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
                made.load_state_dict(sent)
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
        if id(x) in networks and not can_pickle(x):
            yield module, Network(name, x.state_dict(), own=False)
        elif id(x) in parts or id(x) in networks:
            own = id(x) in parts or id(x) in used or not parts.isdisjoint(_parts(x))
            yield module, Network(name, x, own, id(x) in held)


def _load(made: nn.Module, sent: nn.Module) -> None:
    """Its weights, and the attributes that are data. On a GPU, those would lose their device."""
    made.load_state_dict(sent.state_dict())
    on_host = all(x.is_cpu for x in made.parameters())
    for ours, theirs in _pairs(made, sent):
        data = {k: x for k, x in vars(theirs).items() if k not in _MACHINERY and _is_data(x)}
        data |= {name: getattr(theirs, name) for name in theirs._non_persistent_buffers_set}
        for name, value in data.items() if on_host else [("training", theirs.training)]:
            setattr(ours, name, value)


def _is_data(x: Any) -> bool:
    return not any(callable(y) or isinstance(y, nn.Parameter) for y in reachable(x))


def _parts(network: nn.Module) -> set[int]:
    return set(map(id, (*network.modules(), *network.parameters(), *network.buffers())))


def _pairs(made: Any, sent: Any) -> list[tuple[Any, Any]]:
    """The two themselves and their layers, wherever those have the same name and type."""
    ours, theirs = (
        dict(x.named_modules()) if isinstance(x, nn.Module) else {"": x} for x in (made, sent)
    )
    return [(x, theirs[name]) for name, x in ours.items() if type(x) is type(theirs.get(name))]


def _build(network: nn.Module) -> object:
    """Equal for networks that can take each other's weights as they are."""
    if any(map(nn.parameter.is_lazy, network.parameters())):
        return object()
    state = network.state_dict().items()
    weights = {name: (x.dtype, x.shape) if isinstance(x, Tensor) else None for name, x in state}
    return weights, list(map(type, network.modules()))
