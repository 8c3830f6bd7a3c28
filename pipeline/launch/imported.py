"""Networks that are global variables of users' modules, which a worker's import makes anew."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from pipeline.data.spec import Spec, owner
from pipeline.policy import references

#: By module and variable.
_Placed = dict[tuple[str, str], Any]


class Imported(NamedTuple):
    #: The policy's parts, and the networks that hold one or that its or an enricher's code names.
    own: _Placed
    #: Those that only an environment or a helper class names.
    others: _Placed

    @classmethod
    def find(cls, spec: Spec, can_pickle: Callable[[Any], bool]) -> "Imported":
        parts = {x for net in references.networks_in([owner(spec.policy)]) for x in _parts(net)}
        found = {
            (scope["__name__"], name): x
            for scope in references.users_scopes(list(sys.modules))
            for name, x in list(scope.items())
            if id(x) in parts or issubclass(type(x), nn.Module)
            if scope.get("__name__", "__main__") != "__main__"
        }
        if all(id(x) in parts for x in found.values()):
            return cls(found, {})
        code, own, others = (spec.policy, *spec.enrichments), _Placed(), _Placed()
        used = set(map(id, references.used_by(*code)))
        named = set(map(id, references.reachable(spec.env, *code, classes=True)))
        for place, x in found.items():
            if id(x) in parts or id(x) in used:
                own[place] = x
            # One on a GPU would arrive on `policy_device`, where an environment may not expect it.
            elif id(x) in named and all(p.is_cpu for p in x.parameters()) and can_pickle(x):
                (others if parts.isdisjoint(_parts(x)) else own)[place] = x
        return cls(own, others)

    def install(self) -> None:
        """Where it can, a module keeps its own network, which its hooks and optimizer refer to."""
        for (module, name), sent in (self.own | self.others).items():
            made: Any = getattr(sys.modules.get(module), name, None)
            kept = (module, name) in self.others and type(made) is type(sent)
            if kept and _kinds(made) == _kinds(sent):
                made.load_state_dict(sent.state_dict())
                for layer, theirs in zip(made.modules(), sent.modules(), strict=False):
                    layer.training = theirs.training
            elif module in sys.modules:
                setattr(sys.modules[module], name, sent)


def _parts(network: nn.Module) -> set[int]:
    return set(map(id, (*network.modules(), *network.parameters(), *network.buffers())))


def _kinds(network: nn.Module) -> dict[str, Any]:
    """Unlike `describe_weights`, it allows extra state that is no tensor."""
    state = network.state_dict().items()
    return {name: (x.dtype, x.shape) if isinstance(x, Tensor) else None for name, x in state}
