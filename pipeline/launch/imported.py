"""What the learner has in users' modules, and a worker's import of them would not give."""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from pipeline.data.spec import Spec
from pipeline.launch.networks import Network, find_networks
from pipeline.launch.values import Value, find_values
from pipeline.policy.references import attributes, reachable, users_scopes

#: The script's name, also in a process that `multiprocessing` started. No worker imports it.
SCRIPT = ("__main__", "__mp_main__")


class Imported:
    """Pickle it together with its spec, whose policy it may share networks with."""

    def __init__(self, spec: Spec, can_pickle: Callable[[Any], bool]) -> None:
        scopes = {x.get("__name__", "__main__"): x for x in users_scopes(list(sys.modules))}
        scopes = {name: scope for name, scope in scopes.items() if name not in SCRIPT}
        code = (spec.env, *_entry_points(spec.env), spec.policy, *spec.enrichments)
        named = list(reachable(*code, classes=True)) if scopes else []
        self._variables = defaultdict[str, list[Value | Network]](list)
        for module, value in find_values(scopes, named):
            self._variables[module].append(value)
        for module, network in find_networks(scopes, named, spec, can_pickle):
            self._variables[module].append(network)
        self._twins: dict[int, Any] = {}

    def install(self, *modules: str) -> None:
        """In these, which have been imported."""
        for name in filter(self._variables.__contains__, modules):
            for variable in self._variables.pop(name):
                if isinstance(variable, Network):
                    variable.install(attributes(sys.modules[name]), self._twins)
                else:
                    variable.install(sys.modules[name])


def _entry_points(env: object) -> list[Any]:
    """What `gym.make` may call, as far as it has been imported."""
    wanted = env.rpartition(":")[2] if isinstance(env, str) else None
    entries = [x.entry_point for x in gym.registry.values() if wanted in (None, x.id, x.name)]
    places = [x.partition(":") for x in entries if isinstance(x, str)]
    return entries + [x.get(name) for module, _, name in places for x in users_scopes([module])]
