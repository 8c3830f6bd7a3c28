"""Runs torch's commonest layers by a shorter way, which gives the same bits.

On a batch of a few rows, calling a layer and finding its weights take as long as its arithmetic. A
shortcut makes the call that the layer's `forward` would. It sits where `Module.compile` puts its
result, so copies of the layer do not inherit it. It remembers nothing about the layer, and goes the
usual way if gradients are on, or if the layer has been hooked or patched.
"""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import is_grad_enabled, nn
from torch.nn import Linear, Sequential, functional
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

#: The layers that are understood, each with its `forward`, if that is still torch's own.
_KNOWN = {
    kind: kind.forward
    for kind in (Linear, Sequential, nn.Tanh, nn.ReLU)
    if getattr(kind.forward, "__globals__", {}).get("__name__") == kind.__module__
}


def add_shortcuts(network: nn.Module, owner: object) -> None:
    """They last as long as `owner`. A network with anything compiled in it gets none."""
    if any(layer._compiled_call_impl for layer in network.modules()):
        return
    for layer in network.modules():
        if type(layer) in (Linear, Sequential):
            layer._compiled_call_impl = partial(_shortcut, layer)
            # That is a cycle, which would keep the copy until the next full collection.
            weakref.finalize(owner, setattr, layer, "_compiled_call_impl", None)
            unscripted = getattr(layer, "__jit_ignored_attributes__", [])
            vars(layer)["__jit_ignored_attributes__"] = [*unscripted, "_compiled_call_impl"]


def _shortcut(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    watched = is_grad_enabled() or _global_forward_hooks or _global_forward_pre_hooks
    if watched or kwargs or len(args) != 1:
        return layer._call_impl(*args, **kwargs)
    return _run((layer,), args[0])


def _run(layers: Iterable[Any], x: Any) -> Any:
    for layer in layers:
        kind, own = type(layer), layer.__dict__
        plain = kind in _KNOWN and kind.forward is _KNOWN[kind] and "forward" not in own
        if not plain or own["_forward_hooks"] or own["_forward_pre_hooks"]:
            ours = type(own.get("_compiled_call_impl")) is partial  # which would lead back here
            x = layer._call_impl(x) if ours else layer(x)
        elif kind is Sequential:
            x = _run(own["_modules"].values(), x)
        elif kind is Linear and "weight" in (held := own["_parameters"]) and "bias" in held:
            x = functional.linear(x, held["weight"], held["bias"])
        else:
            x = kind.forward(layer, x)
    return x
