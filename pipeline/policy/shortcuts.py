"""Runs torch's commonest layers by a shorter way, which gives the same bits.

On a batch of a few rows, calling a layer and finding its weights take as long as its arithmetic. A
shortcut makes the call that the layer's `forward` would. It sits where `Module.compile` puts its
result, so copies of the layer do not inherit it. It remembers nothing about the layer, and goes the
usual way if that has a hook or a `forward` of its own, or if gradients are on.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import is_grad_enabled, nn
from torch.nn import Linear, Sequential
from torch.nn.functional import linear
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

_KNOWN = frozenset({Linear, Sequential, nn.Tanh, nn.ReLU})


def add_shortcuts(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) in (Linear, Sequential) and "forward" not in vars(layer):
            layer._compiled_call_impl = partial(_shortcut, layer)
            vars(layer)["__jit_ignored_attributes__"] = ["_compiled_call_impl"]  # still scriptable


def _shortcut(layer: nn.Module, input: Any) -> Any:
    """Callers may name `input`, as in torch. A parametrization changes the layer's class."""
    watched = is_grad_enabled() or _global_forward_hooks or _global_forward_pre_hooks
    if watched or type(layer) not in _KNOWN:
        return layer._call_impl(input)
    return _run((layer,), input)


def _run(layers: Iterable[Any], x: Any) -> Any:
    for layer in layers:
        kind, own = type(layer), layer.__dict__
        if kind not in _KNOWN:
            x = layer(x)
        elif own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own:
            x = layer._call_impl(x)
        elif kind is Linear and "weight" in (held := own["_parameters"]) and "bias" in held:
            x = linear(x, held["weight"], held["bias"])
        elif kind is Sequential:
            x = _run(own["_modules"].values(), x)
        else:
            x = kind.forward(layer, x)
    return x
