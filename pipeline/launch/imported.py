"""Networks that are global variables of users' modules, which a worker's import makes anew."""

import gc
import importlib
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import gymnasium as gym
from torch import Tensor, nn

from pipeline.data.spec import Spec, local, owner
from pipeline.policy.references import (
    attributes,
    networks_in,
    reachable,
    used_by,
    users_scopes,
    variables,
)

#: The script's name, also in a process that `multiprocessing` started. No worker imports it.
SCRIPT = ("__main__", "__mp_main__")
#: What every layer has, for its weights, layers and hooks.
_MACHINERY = vars(nn.Module()).keys() - {"training"}
#: By module and variable.
_Placed = dict[tuple[str, str], Any]


class Imported(NamedTuple):
    #: The policy's parts, and the networks that have one or that its or an enricher's code names.
    own: _Placed
    #: Those that only an environment or a helper class names, and the `state_dict` of any network
    #: that cannot be pickled.
    others: _Placed
    #: The places of those that something else holds too, such as a class or a default argument.
    aliased: set[tuple[str, str]]
    #: Modules with some of these, which a worker might import only after `install`.
    late: list[str]

    @classmethod
    def find(cls, spec: Spec, can_pickle: Callable[[Any], bool]) -> "Imported":
        agent = {id(x) for x in [owner(spec.policy)] if hasattr(x, "state_dict")}
        found = {
            (scope["__name__"], name): local(x)
            for scope in users_scopes(list(sys.modules))
            if scope.get("__name__", "__main__") not in SCRIPT
            for name, x in list(scope.items())
            if id(x) in agent or issubclass(type(x), (nn.Module, Tensor))
        }
        if not found:  # which saves the searches
            return cls({}, {}, set(), [])
        code, (makers, late) = (spec.policy, *spec.enrichments), _entry_points(spec.env)
        parts = agent.union(*map(_parts, networks_in(reachable(owner(spec.policy)))))
        named = list(reachable(spec.env, *makers, *code, classes=True))
        used = set(map(id, networks_in(used_by(*code))))
        networks, own, others = used.union(map(id, networks_in(named))), _Placed(), _Placed()
        for place, x in found.items():
            if id(x) in networks and not can_pickle(x):
                others[place] = x.state_dict()
            elif id(x) in parts or id(x) in used:
                own[place] = x
            elif id(x) in networks:
                (others if parts.isdisjoint(_parts(x)) else own)[place] = x
        sent, held = own | others, set(map(id, gc.get_referents(*named)))
        read = (v for x in named if type(x) is FunctionType for v in variables(x))
        places = ((at.get("__name__", ""), name) for at, name, _ in read if type(at) is dict)
        late += [module for module, name in places if (module, name) in sent]
        aliased = {place for place, x in sent.items() if id(x) in held}
        return cls(own, others, aliased, late if sent else [])

    def install(self) -> None:
        """Where it can, a module keeps its own network, which its hooks and optimizer refer to."""
        for module in self.late:
            importlib.import_module(module)
        #: The learner may have made two layers out of what the import makes as one.
        twins: dict[int, Any] = {}
        for place, sent in (self.own | self.others).items():
            scope, name = attributes(sys.modules.get(place[0])), place[1]
            made: Any = scope.get(name)
            if place in self.others and isinstance(sent, dict):
                if isinstance(made, nn.Module) and id(made) not in twins:
                    made.load_state_dict(sent)
                continue
            pairs = _pairs(made, sent)
            if any(twins.setdefault(id(ours), theirs) is not theirs for ours, theirs in pairs):
                scope[name] = sent
            elif place in self.others and pairs and _build(made) == _build(sent):
                _load(made, sent)
            else:
                scope[name] = sent
                for ours, theirs in pairs if place in self.aliased else ():
                    attributes(ours).update(attributes(theirs))


def _entry_points(env: object) -> tuple[list[Any], list[str]]:
    """What `gym.make` may call, and the users' modules that it would import for that."""
    wanted = env.rpartition(":")[2] if isinstance(env, str) else None
    entries = (x for x in gym.registry.values() if wanted in (None, x.id, x.name))
    makers: list[Any] = [x.entry_point for x in entries]
    modules = []
    for module, _, name in [x.partition(":") for x in makers if isinstance(x, str)]:
        if name in (scope := attributes(sys.modules.get(module))) and users_scopes([module]):
            makers.append(scope[name])
            modules += [module] * (module not in SCRIPT)
    return makers, modules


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
