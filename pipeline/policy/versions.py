"""A policy's weights and settings: snapshotted by the learner, loaded by workers and enrichers."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from types import GeneratorType
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn

from pipeline.data.blocks import BYTE, empty
from pipeline.data.schema import differences
from pipeline.data.spec import Spec, describe_weights, local, owner, state_of
from pipeline.data.tensors import bytes_of
from pipeline.policy.copying import Original
from pipeline.policy.references import fingerprints, networks_of
from pipeline.policy.shortcuts import add_shortcuts

Settings = dict[str, Any]
_UNLOADED = 2**63  # no version has this number
_IDLE = (nn.Identity, nn.Sequential, nn.modules.dropout._DropoutNd, nn.modules.loss._Loss)


@dataclass(frozen=True, eq=False)
class Snapshot:
    version: int
    #: The bytes of every tensor in the `state_dict`, by sorted name. If there are none, the int64
    #: fingerprints of any weights that the policy uses all the same.
    tensors: torch.Tensor
    settings: Settings
    #: The mode of each of the policy's `_modal_layers`.
    training: tuple[bool, ...] = ()
    #: On a GPU, passes when the tensors have been written, on whichever stream that was.
    written: torch.cuda.Event | None = None
    #: The version that the tensors were taken for. Later ones may differ only in settings.
    origin: int = 0

    def array(self) -> np.ndarray:
        if self.written:
            self.written.synchronize()
        return self.tensors.numpy(force=True)


class Snapshotter:
    """Copies the weights of policies that are built like the spec's."""

    def __init__(self, spec: Spec) -> None:
        self._policy, self._method = unwrapped(spec.policy), _method(spec.policy)
        self._has_modes = bool(_modal_layers(self._policy))
        self._functions = _functions(self._policy)
        self._described = describe_weights(self._policy)
        self._kinds = {name: (x.dtype, x.shape) for name, x in state_of(self._policy).items()}

    def first(self) -> Snapshot:
        marks = {"": torch.tensor(sorted(self._unsent_weights), dtype=torch.int64, device="cpu")}
        return self._snapshot(0, self._policy, state_of(self._policy) or marks, {})

    def take(self, version: int, policy: Any, settings: Settings) -> Snapshot:
        """The copy stays on the policy's device, so a version that is never sent costs no sync.

        A negative version is to be evaluated, and so must be of the code that workers have.
        """
        if version < 0 and inspect.ismethod(policy) and _method(policy) != self._method:
            raise _other_code(f"method {_method(policy)}", self._method)
        policy, expected = unwrapped(policy), type(self._policy).__name__
        stateless = not hasattr(policy, "state_dict")
        if type(policy) in (dict, OrderedDict, GeneratorType, map, nn.ModuleList):
            raise TypeError(
                f"This {type(policy).__name__} is not a policy. Give the {expected} itself or, to "
                "evaluate several, a list of them."
            )
        if (stateless and policy is not self._policy) or (
            version < 0 and type(policy).__name__ != expected
        ):
            raise _other_code(type(policy).__name__, expected)
        if self._unsent_weights and self._unsent_weights != fingerprints(networks_of(policy)):
            raise TypeError(
                "The policy uses a network that is in no state_dict of its own, so those weights "
                "cannot be sent. Make the policy itself an nn.Module, with the network as a layer."
            )
        state = state_of(policy)
        if {name: (x.dtype, x.shape) for name, x in state.items()} != self._kinds:
            different = differences(describe_weights(policy), self._described, "the run's policy")
            raise ValueError(f"These weights do not fit: {different}.")
        if version < 0 and (its := _functions(policy)) != self._functions:
            self._refuse_other_layers(its)
        return self._snapshot(version, policy, state, settings)

    def _refuse_other_layers(self, functions: list[str]) -> None:
        if functions != _functions(self._policy):  # which may have gained one for its loss
            pairs = zip_longest(functions, self._functions, fillvalue="lack of a layer")
            raise _other_code(*next((given, own) for given, own in pairs if given != own))

    def _snapshot(self, version: int, policy: Any, state: Any, settings: Settings) -> Snapshot:
        flat, layers = _flatten(state), _modal_layers(policy) if self._has_modes else ()
        written = torch.cuda.current_stream(flat.device).record_event() if flat.is_cuda else None
        training = tuple(bool(layer.training) for layer in layers)
        return Snapshot(version, flat, settings, training, written, version)

    @cached_property
    def _unsent_weights(self) -> set[int]:
        """If the policy has no weights of its own, the fingerprints of those that it uses."""
        return set() if self._kinds else fingerprints(networks_of(self._policy))


class LoadedPolicy:
    """A copy of the spec's policy and enrichments, in eval mode, at one version.

    Use another copy only under `Original.weights.kept`, and call `use` when coming back from it.
    """

    def __init__(self, original: Original) -> None:
        self.spec, self.generators, self._original = original.spec, original.generators, original
        self.device, made = torch.device(self.spec.policy_device), original.copy()
        self.call, self.enrichments, self.use = made.policy, made.enrichments, made.use
        self.policy, self._share_again = owner(self.call), made.share_again
        self.version = _UNLOADED
        self.configured: set[str] = set()
        self._modal_layers = _modal_layers(unwrapped(self.policy))
        self.use()
        for network in made.networks:
            add_shortcuts(network, self)

    @torch.inference_mode()  # the policy may have replaced its weights' memory while acting
    def load(self, snapshot: Snapshot) -> None:
        self._share_again()
        if state := state_of(self.policy):
            for layer, training in zip(self._modal_layers, snapshot.training, strict=False):
                layer.train(True) if training else layer.eval()
            self.policy.load_state_dict(_unflatten(self._loadable(snapshot, state), state))
            for layer in self._modal_layers:
                layer.eval()
        elif len(snapshot.tensors):
            self._original.check_fingerprints(snapshot.tensors.numpy().view(np.int64).tolist())
        self.configure(snapshot.settings)
        self.version = snapshot.version

    @torch.inference_mode()
    def configure(self, settings: Settings) -> None:
        self.configured = configure(getattr(self.policy, "configure", None), settings)

    def _loadable(self, snapshot: Snapshot, names: Iterable[str]) -> torch.Tensor:
        """A user's own loader may keep and change what it is given, which later versions share."""
        usual = getattr(type(self.policy), "load_state_dict", None) is nn.Module.load_state_dict
        copied = usual and not any(name.endswith("_extra_state") for name in names)
        return snapshot.tensors if copied else snapshot.tensors.clone()


def configure(method: Callable[..., Any] | None, settings: Settings) -> set[str]:
    """Returns the names of the settings that it passed."""
    taken = taken_by(method, settings) if method and settings else {}
    if method and taken:
        method(**msgspec.msgpack.decode(msgspec.msgpack.encode(taken)))  # a quick deep copy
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


def _unflatten(flat: torch.Tensor, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Fills in `state`, which has the metadata that `load_state_dict` reads."""
    names = sorted(state)
    pieces = dict(zip(names, flat.split([state[name].nbytes for name in names]), strict=True))
    firsts: dict[object, str] = {}
    for name, piece in pieces.items():
        like = state[name]
        twin = firsts.setdefault((like.data_ptr(), like.dtype, like.shape, like.stride()), name)
        if twin != name and not piece.equal(pieces[twin]):
            raise ValueError(
                f"The policy's {twin} and {name} were one tensor when the run started, but have "
                "been published with different values. Make them separate from the start."
            )
        aligned = piece.clone() if piece.storage_offset() % like.itemsize else piece
        state[name] = aligned.view(like.dtype).view(like.shape)
    return state


def _other_code(given: str, own: str) -> TypeError:
    return TypeError(
        f"Only weights and settings are sent to workers, never code, so this {given} cannot "
        f"stand in for the run's own {own}."
    )


def _method(policy: Any) -> str:
    return str(policy.__name__) if inspect.ismethod(policy) else "forward"


def _functions(policy: Any) -> list[str]:
    """The types of the layers without weights, such as activations, that act in eval mode."""
    named = policy.named_modules(remove_duplicate=False) if isinstance(policy, nn.Module) else ()
    bare = (x for _, x in named if not (x._modules or x._parameters or x._buffers))
    return [type(x).__name__ for x in bare if not isinstance(x, _IDLE)]


def _modal_layers(policy: Any) -> list[nn.Module]:
    """Those that may keep their weights in another form in eval mode, as LoRA's do.

    In one that has its own `eval` too, `train` may be something other than a switch of mode.
    """
    layers = policy.modules() if isinstance(policy, nn.Module) else ()
    own = (x for x in layers if type(x).train is not nn.Module.train)
    return [
        x
        for x in own
        if type(x).eval is nn.Module.eval or "mode" in inspect.signature(x.train).parameters
    ]


def unwrapped(policy: Any) -> Any:
    inner = getattr(local(owner(policy)), "_orig_mod", None)  # where torch.compile keeps it
    return local(owner(policy) if inner is None else inner)
