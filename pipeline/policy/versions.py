"""A policy's weights and settings: snapshotted by the learner, loaded by workers and enrichers."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.data.blocks import BYTE, empty
from pipeline.data.schema import differences
from pipeline.data.spec import Spec, describe_weights, owner
from pipeline.policy.shortcuts import add_shortcuts

Settings = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Snapshot:
    version: int
    #: The bytes of every tensor in the `state_dict`, by sorted name.
    tensors: torch.Tensor
    settings: Settings


class Snapshotter:
    """Copies the weights of policies that are built like the spec's."""

    def __init__(self, spec: Spec) -> None:
        self._policy = owner(spec.policy)
        self._plain = not hasattr(self._policy, "_orig_mod")
        self._described = describe_weights(self._policy)
        self._kinds = {name: (x.dtype, x.shape) for name, x in _state(self._policy).items()}

    def first(self) -> Snapshot:
        return Snapshot(0, _flatten(_state(self._policy)), {})

    def copy(self, policy: Any, same_code: bool = False) -> torch.Tensor:
        """The copy stays on the policy's device, so a version that is never sent costs no sync."""
        policy = getattr(policy, "_orig_mod", policy) if self._plain else policy  # torch.compile
        policy, expected = owner(policy), type(self._policy).__name__
        stateless = not hasattr(policy, "state_dict")
        if (stateless and policy is not self._policy) or (
            same_code and type(policy).__name__ != expected
        ):
            raise TypeError(
                f"Only weights and settings are sent to workers, never code, so this "
                f"{type(policy).__name__} cannot stand in for the run's own {expected}."
            )
        if stateless and networks_of(policy):
            raise TypeError(
                "The policy uses a network but has no state_dict, so its weights cannot be sent. "
                "Make the policy itself an nn.Module."
            )
        state = _state(policy)
        if {name: (x.dtype, x.shape) for name, x in state.items()} != self._kinds:
            different = differences(describe_weights(policy), self._described, "the run's policy")
            raise ValueError(f"These weights do not fit: {different}.")
        return _flatten(state)


class LoadedPolicy:
    """A private copy of the spec's policy and enrichments, in eval mode, at one version."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.device, self.version = spec, torch.device(spec.policy_device), 0
        self.call, self.enrichments = _private(spec.policy), _private(spec.enrichments)
        self.policy = owner(self.call)
        self.configured: set[str] = set()
        for network in networks_of(self.policy):
            network.to(self.device).eval()
            add_shortcuts(network, self)

    @torch.inference_mode()  # the policy may have replaced its buffers while acting
    def load(self, version: int, tensors: torch.Tensor, settings: Settings) -> None:
        if state := _state(self.policy):
            names = sorted(state)
            pieces = tensors.split([state[name].nbytes for name in names])
            for name, piece in zip(names, pieces, strict=True):
                like = state[name]
                aligned = piece.clone() if piece.storage_offset() % like.itemsize else piece
                state[name] = aligned.view(like.dtype).view(like.shape)
            self.policy.load_state_dict(state)
        self.configured = configure(getattr(self.policy, "configure", None), settings)
        self.version = version


def configure(method: Callable[..., Any] | None, settings: Settings) -> set[str]:
    """Returns the names of the settings that it passed."""
    taken = taken_by(method, settings) if method and settings else {}
    if method and taken:
        method(**copy.deepcopy(taken))
    return set(taken)


def taken_by(method: Callable[..., Any], settings: Settings) -> Settings:
    """The settings that a `configure` method has parameters for."""
    parameters = inspect.signature(method).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return settings
    return {name: value for name, value in settings.items() if name in parameters}


def _state(policy: Any) -> dict[str, torch.Tensor]:
    return policy.state_dict() if hasattr(policy, "state_dict") else {}


def _flatten(state: dict[str, torch.Tensor]) -> torch.Tensor:
    pieces = [state[name].ravel().view(torch.uint8) for name in sorted(state)]
    if all(piece.is_cpu for piece in pieces):
        flat = torch.from_numpy(empty((sum(piece.nbytes for piece in pieces),), BYTE))
        return torch.cat(pieces, out=flat) if pieces else flat
    return torch.cat([piece.to(pieces[0].device) for piece in pieces])


def _private(code: Any) -> Any:
    try:
        return copy.deepcopy(code)
    except TypeError:  # a callable that holds a lock or a connection can only be shared
        if hasattr(owner(code), "state_dict"):
            raise
        return code


def networks_of(policy: Any) -> list[torch.nn.Module]:
    """The policy if it is a module, or else the modules that it refers to directly."""
    if isinstance(policy, torch.nn.Module):
        return [policy]
    inside = list(getattr(policy, "__dict__", {}).values())
    if isinstance(policy, functools.partial):
        inside += [owner(policy.func), *policy.args, *policy.keywords.values()]
    elif inspect.isfunction(policy):
        names = inspect.getclosurevars(policy)
        inside += [*names.nonlocals.values(), *names.globals.values()]
    return [value for value in inside if isinstance(value, torch.nn.Module)]
