"""Networks that are global variables of users' modules, which a worker's import makes anew."""

import importlib
import sys
from collections.abc import Callable
from types import FunctionType, NoneType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from torch import Tensor, nn

from pipeline.data.spec import Spec, owner
from pipeline.policy.references import attributes, networks_in, reachable, users_scopes, variables

#: The script's name, also in a process that `multiprocessing` started. No worker imports it.
SCRIPT = ("__main__", "__mp_main__")
_SETTINGS = (bool, int, float, str, NoneType, np.ndarray)
#: By module and variable.
_Placed = dict[tuple[str, str], Any]


class Imported(NamedTuple):
    #: What the policy and the enrichers hold, and the networks that share a part with that.
    held: _Placed
    #: Those that code only names. One that cannot be pickled is here as its `state_dict`.
    named: _Placed
    #: Modules with some of these, which a worker might import only after `install`.
    late: list[str]

    @classmethod
    def find(cls, spec: Spec, can_pickle: Callable[[Any], bool]) -> "Imported":
        agent = {id(x) for x in [owner(spec.policy)] if hasattr(x, "state_dict")}
        found = {
            (scope["__name__"], name): x
            for scope in users_scopes(list(sys.modules))
            if scope.get("__name__", "__main__") not in SCRIPT
            for name, x in list(scope.items())
            if id(x) in agent or issubclass(type(x), (nn.Module, Tensor))
        }
        if not found:  # which saves the searches
            return cls({}, {}, [])
        code, (makers, late) = (spec.policy, *spec.enrichments), _entry_points(spec.env)
        parts = agent.union(*map(_parts, networks_in(reachable(*code))))
        used = list(reachable(spec.env, *makers, *code, classes=True))
        networks, held, named = set(map(id, networks_in(used))), _Placed(), _Placed()
        for place, x in found.items():
            if id(x) in parts:
                held[place] = x
            elif id(x) in networks and not can_pickle(x):
                named[place] = x.state_dict()
            elif id(x) in networks:
                (named if parts.isdisjoint(_parts(x)) else held)[place] = x
        sent = held | named
        read = (v for x in used if type(x) is FunctionType for v in variables(x))
        places = ((at.get("__name__", ""), name) for at, name, _ in read if type(at) is dict)
        late += [module for module, name in places if (module, name) in sent]
        return cls(held, named, late if sent else [])

    def install(self) -> None:
        """Where it can, a module keeps its own network, which its hooks and optimizer refer to."""
        for module in self.late:
            importlib.import_module(module)
        #: The learner may have made two layers out of what the import makes as one.
        twins: dict[int, Any] = {}
        for (module, name), sent in (self.held | self.named).items():
            scope = attributes(sys.modules.get(module))
            made: Any = scope.get(name)
            if isinstance(sent, dict):
                if isinstance(made, nn.Module) and id(made) not in twins:
                    made.load_state_dict(sent)
                continue
            pairs = _pairs(made, sent)
            if any(twins.setdefault(id(ours), theirs) is not theirs for ours, theirs in pairs):
                scope[name] = sent
            elif (module, name) in self.named and pairs and _build(made) == _build(sent):
                made.load_state_dict(sent.state_dict())
                for ours, theirs in pairs:
                    vars(ours).update(x for x in vars(theirs).items() if type(x[1]) in _SETTINGS)
            else:
                scope[name] = sent
                for ours, theirs in pairs:  # as a default argument or a class may still have it
                    attributes(ours).update(attributes(theirs))


def _entry_points(env: object) -> tuple[list[Any], list[str]]:
    """For an id, what `gym.make` will call, and the users' modules that it will import for that."""
    wanted = env.rpartition(":")[2] if isinstance(env, str) else None
    makers: list[Any] = [x.entry_point for x in gym.registry.values() if wanted in (x.id, x.name)]
    modules = []
    for module, _, name in [x.partition(":") for x in makers if isinstance(x, str)]:
        if name in (scope := attributes(sys.modules.get(module))) and users_scopes([module]):
            makers.append(scope[name])
            modules += [module] * (module not in SCRIPT)
    return makers, modules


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
