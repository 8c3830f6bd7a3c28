"""A policy's weights and settings: snapshotted by the learner, loaded by workers and enrichers."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pipeline.data.blocks import BYTE, empty
from pipeline.data.schema import differences
from pipeline.data.spec import Spec, describe_weights, owner, state_of
from pipeline.data.tensors import bytes_of
from pipeline.policy.copying import Original
from pipeline.policy.references import fingerprints, is_plain_tensor, networks_of, reachable
from pipeline.policy.shortcuts import add_shortcuts

Settings = dict[str, Any]
#: The methods that workers call. Others may well name a network that only the learner needs.
_CALLED = ("__call__", "forward", "value", "q_values")


@dataclass(frozen=True, eq=False)
class Snapshot:
    version: int
    #: The bytes of every tensor in the `state_dict`, by sorted name. If there are none, the int64
    #: fingerprints of any weights that the policy uses all the same.
    tensors: torch.Tensor
    settings: Settings


class Snapshotter:
    """Copies the weights of policies that are built like the spec's."""

    def __init__(self, spec: Spec) -> None:
        self._policy, self._enrichments = _uncompiled(spec.policy), spec.enrichments
        self._described = describe_weights(self._policy)
        self._kinds = {name: (x.dtype, x.shape) for name, x in state_of(self._policy).items()}

    def first(self) -> Snapshot:
        marks = {"": torch.tensor(sorted(self._unsent_weights), dtype=torch.int64, device="cpu")}
        return Snapshot(0, _flatten(state_of(self._policy) or marks), {})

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
        if self._unsent_weights:
            raise TypeError(
                "The policy uses a network that is in no state_dict of its own, so those weights "
                "cannot be sent. Make the policy itself an nn.Module, with the network as a layer."
            )
        state = state_of(policy)
        if {name: (x.dtype, x.shape) for name, x in state.items()} != self._kinds:
            different = differences(describe_weights(policy), self._described, "the run's policy")
            raise ValueError(f"These weights do not fit: {different}.")
        return _flatten(state)

    @cached_property
    def _unsent_weights(self) -> set[int]:
        """If the policy has no weights of its own, the fingerprints of those that it uses."""
        return set() if self._kinds else fingerprints(networks_of(self._policy))

    def unsent(self, with_settings: bool) -> str | None:
        """What a user who publishes the policy may believe to be sent, though it is not."""
        if not hasattr(self._policy, "state_dict"):
            return None if with_settings else "The policy has no state_dict, so it stays as it was"
        sent = {x.data_ptr() for x in state_of(self._policy).values()}
        acting = [getattr(type(self._policy), name, None) for name in _CALLED]
        for x in filter(is_plain_tensor, reachable(self._policy, *acting, *self._enrichments)):
            if x.requires_grad and x.is_leaf and x.data_ptr() not in sent:
                return (
                    f"The policy or an enricher uses a trainable tensor of shape {list(x.shape)} "
                    "outside the policy's state_dict, such as a layer in a plain list or a global "
                    "network. That stays as it was"
                )
        return None


class LoadedPolicy:
    """A copy of the spec's policy and enrichments, in eval mode, at one version.

    Use another copy only under `Original.weights.kept`, and call `use` when coming back from it.
    """

    def __init__(self, original: Original) -> None:
        self.spec, self.version, self._original = original.spec, 0, original
        self.device, made = torch.device(self.spec.policy_device), original.copy()
        self.call, self.enrichments, self.use = made.policy, made.enrichments, made.use
        self.policy = owner(self.call)
        self.configured: set[str] = set()
        self.use()
        for network in made.networks:
            add_shortcuts(network, self)

    @torch.inference_mode()  # the policy may have replaced its buffers while acting
    def load(self, version: int, tensors: torch.Tensor, settings: Settings) -> None:
        if state := state_of(self.policy):
            names = sorted(state)
            pieces = tensors.split([state[name].nbytes for name in names])
            for name, piece in zip(names, pieces, strict=True):
                like = state[name]
                aligned = piece.clone() if piece.storage_offset() % like.itemsize else piece
                state[name] = aligned.view(like.dtype).view(like.shape)
            self.policy.load_state_dict(state)
        elif len(tensors):
            self._original.check_fingerprints(tensors.numpy().view(np.int64).tolist())
        self.configure(settings)
        self.version = version

    @torch.inference_mode()
    def configure(self, settings: Settings) -> None:
        self.configured = configure(getattr(self.policy, "configure", None), settings)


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


def _flatten(state: dict[str, torch.Tensor]) -> torch.Tensor:
    pieces = [bytes_of(state[name]) for name in sorted(state)]
    if all(piece.is_cpu for piece in pieces):
        flat = torch.from_numpy(empty((sum(piece.nbytes for piece in pieces),), BYTE))
        return torch.cat(pieces, out=flat) if pieces else flat
    return torch.cat([piece.to(pieces[0].device) for piece in pieces])


def _uncompiled(policy: Any) -> Any:
    return getattr(owner(policy), "_orig_mod", owner(policy))
