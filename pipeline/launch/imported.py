"""What the learner has in users' modules, and a worker's import of them would not give."""

import logging
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from pipeline.data.spec import Spec
from pipeline.launch.networks import find_networks
from pipeline.launch.usage import Usage
from pipeline.launch.values import find_values
from pipeline.policy.references import attributes, reachable, users_scopes

log = logging.getLogger("pipeline")

#: The script's name, also in a process that `multiprocessing` started. No worker imports it.
SCRIPT = ("__main__", "__mp_main__")


class Imported:
    """Pickle it together with its spec, whose policy it may share networks with."""

    def __init__(self, spec: Spec, can_pickle: Callable[[Any], bool]) -> None:
        scopes = {x.get("__name__", "__main__"): x for x in users_scopes(list(sys.modules))}
        scopes = {name: scope for name, scope in scopes.items() if name not in SCRIPT}
        code = (spec.env, *_entry_points(spec.env), spec.policy, *spec.enrichments)
        named = list(reachable(*code, classes=True)) if scopes else []
        self._values = list(find_values(scopes, named, usage := Usage(named)))
        self._networks = list(find_networks(scopes, named, usage, spec, can_pickle))
        self._twins: dict[int, Any] = {}
        self._claims: dict[Any, str] = {}

    def install(self, sources: list[bytes], warn: bool) -> None:
        """In the modules that have been imported since the last call."""
        values, self._values = _due(self._values)
        networks, self._networks = _due(self._networks)
        for module, network in networks:
            network.install(attributes(sys.modules[module]), self._twins)
        different = [
            ".".join(map(str, [module, *value.path]))
            for module, value in values
            if not value.install(sys.modules[module], sources, self._claims)
        ]
        if different and warn:
            log.warning(
                "Workers compute their own %s, and the learner's is different. To use the "
                "learner's, pass it to the environment or the policy. If each process should have "
                "its own, start its name with an underscore.",
                ", ".join(different[:8]),
            )


def _due[T](items: list[tuple[str, T]]) -> tuple[list[tuple[str, T]], list[tuple[str, T]]]:
    """Those whose module has been imported, and the rest."""
    return [x for x in items if x[0] in sys.modules], [x for x in items if x[0] not in sys.modules]


def _entry_points(env: object) -> list[Any]:
    """What `gym.make` may call, as far as it has been imported."""
    wanted = env.rpartition(":")[2] if isinstance(env, str) else None
    entries = [x.entry_point for x in gym.registry.values() if wanted in (None, x.id, x.name)]
    places = [x.partition(":") for x in entries if isinstance(x, str)]
    return entries + [x.get(name) for module, _, name in places for x in users_scopes([module])]
