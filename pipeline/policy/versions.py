"""A policy's weights and settings: snapshotted by the learner, loaded by workers and enrichers."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.data.schema import differences
from pipeline.data.spec import Spec, describe_weights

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
        self._policy = spec.policy
        self._described = describe_weights(spec.policy)
        self._kinds = {name: (x.dtype, x.shape) for name, x in _state(spec.policy).items()}

    def copy(self, policy: Any) -> torch.Tensor:
        """The copy stays on the policy's device, so a version that is never sent costs no sync."""
        if policy is not self._policy and not hasattr(policy, "state_dict"):
            raise TypeError(
                f"{policy!r:.80} has no state_dict. Only weights and settings are sent to "
                "workers, never code: pass a module built like the one that the run started with."
            )
        state = _state(policy)
        if {name: (x.dtype, x.shape) for name, x in state.items()} != self._kinds:
            different = differences(describe_weights(policy), self._described, "the run's policy")
            raise ValueError(f"These weights do not fit: {different}.")
        pieces = [state[name].contiguous().view(-1).view(torch.uint8) for name in sorted(state)]
        if not pieces:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        return torch.cat([piece.to(pieces[0].device) for piece in pieces])


class LoadedPolicy:
    """A private copy of the spec's policy, in eval mode, at one version."""

    def __init__(self, spec: Spec) -> None:
        self.device = torch.device(spec.policy_device)
        has_state = hasattr(spec.policy, "state_dict") or hasattr(spec.policy, "configure")
        self.policy = copy.deepcopy(spec.policy) if has_state else spec.policy
        if isinstance(self.policy, torch.nn.Module):
            self.policy.to(self.device).eval()
        self.version = 0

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
        configure(getattr(self.policy, "configure", None), settings)
        self.version = version


def configure(method: Callable[..., Any] | None, settings: Settings) -> None:
    """Calls a `configure` method with the settings that it takes, if there are any."""
    if method is None or not settings:
        return
    parameters = inspect.signature(method).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        settings = {name: value for name, value in settings.items() if name in parameters}
    if settings:
        method(**copy.deepcopy(settings))


def check_publishable(policy: Any) -> None:
    """A function around a network has no `state_dict`, so workers would never see it learn."""
    if hasattr(policy, "state_dict"):
        return
    inside = [getattr(policy, "__self__", None), *getattr(policy, "__dict__", {}).values()]
    if isinstance(policy, functools.partial):
        inside += [policy.func, *policy.args, *policy.keywords.values()]
    elif inspect.isfunction(policy):
        names = inspect.getclosurevars(policy)
        inside += [*names.nonlocals.values(), *names.globals.values()]
    if any(isinstance(value, torch.nn.Module) for value in inside):
        raise TypeError(
            "The policy uses a network but has no state_dict, so its weights cannot be sent. "
            "Make the policy itself an nn.Module."
        )


def _state(policy: Any) -> dict[str, torch.Tensor]:
    return policy.state_dict() if hasattr(policy, "state_dict") else {}
