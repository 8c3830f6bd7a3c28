"""A policy's weights and settings: snapshotted by the learner, loaded by workers and enrichers."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from pipeline.data.blocks import BYTE, empty
from pipeline.data.schema import differences
from pipeline.data.spec import Spec, describe_weights, owner
from pipeline.policy.copying import copy_around
from pipeline.policy.references import modules_in, networks_of, within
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
        self._policy = _uncompiled(spec.policy)
        self._described = describe_weights(self._policy)
        self._kinds = {name: (x.dtype, x.shape) for name, x in _state(self._policy).items()}

    def first(self) -> Snapshot:
        return Snapshot(0, _flatten(_state(self._policy)), {})

    def copy(self, policy: Any, same_code: bool = False) -> torch.Tensor:
        """The copy stays on the policy's device, so a version that is never sent costs no sync."""
        policy, expected = _uncompiled(policy), type(self._policy).__name__
        stateless = not hasattr(policy, "state_dict")
        if (stateless and policy is not self._policy) or (
            same_code and type(policy).__name__ != expected
        ):
            raise TypeError(
                f"Only weights and settings are sent to workers, never code, so this "
                f"{type(policy).__name__} cannot stand in for the run's own {expected}."
            )
        if not self._kinds and self._uses_weights:
            raise TypeError(
                "The policy uses a network that is in no state_dict of its own, so those weights "
                "cannot be sent. Make the policy itself an nn.Module, with the network as a layer."
            )
        state = _state(policy)
        if {name: (x.dtype, x.shape) for name, x in state.items()} != self._kinds:
            different = differences(describe_weights(policy), self._described, "the run's policy")
            raise ValueError(f"These weights do not fit: {different}.")
        return _flatten(state)

    @cached_property
    def _uses_weights(self) -> bool:
        return any(network.state_dict() for network in modules_in(within(self._policy)))


class LoadedPolicy:
    """A private copy of the spec's policy and enrichments, in eval mode, at one version."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.device, self.version = spec, torch.device(spec.policy_device), 0
        self.call, self.enrichments = _private(spec)
        self.policy = owner(self.call)
        self.configured: set[str] = set()
        for network in list(networks_of(self.policy)):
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
    # `ravel` leaves a single element its stride, which `view` would refuse.
    rows = [state[name].ravel() for name in sorted(state)]
    pieces = [row.as_strided(row.shape, (1,)).view(torch.uint8) for row in rows]
    if all(piece.is_cpu for piece in pieces):
        flat = torch.from_numpy(empty((sum(piece.nbytes for piece in pieces),), BYTE))
        return torch.cat(pieces, out=flat) if pieces else flat
    return torch.cat([piece.to(pieces[0].device) for piece in pieces])


def _private(spec: Spec) -> tuple[Any, list[Callable[..., Any]]]:
    """The policy and the enrichments are copied together, as one may refer to the other."""
    policy = owner(spec.policy)
    try:
        return copy_around(policy, (spec.policy, spec.enrichments))
    except TypeError:  # a callable that holds a lock or a connection can only be shared
        has_weights = hasattr(policy, "state_dict")
        return copy_around(policy, spec.policy) if has_weights else spec.policy, spec.enrichments


def _uncompiled(policy: Any) -> Any:
    return getattr(owner(policy), "_orig_mod", owner(policy))
