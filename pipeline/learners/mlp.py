"""Multilayer perceptrons with a backward pass of their own.

At these sizes, autograd's bookkeeping takes as long as the arithmetic. A learner that knows its
loss's slope can do without it: see `trace`.
"""

from collections.abc import Callable
from functools import cache
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends.cpu import get_cpu_capability

_AVX512 = get_cpu_capability() == "AVX512"
_MINUS_ONE = torch.tensor(-1.0, device="cpu")


class MLP(nn.Sequential):
    """Linear layers of these sizes with an activation between them, for `[batch, size]` inputs."""

    def __init__(self, *sizes: int, activation: type[nn.Tanh | nn.ReLU]) -> None:
        layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
        super().__init__(*layers[:-1])
        self.tanh = activation is nn.Tanh

    def forward(self, input: Tensor) -> Any:
        if torch.is_grad_enabled():
            return super().forward(input)
        return _forward(self, input).values[-1]

    def tensors(self) -> list[Tensor]:
        """The same as `parameters`, but several times as quick."""
        tensors: list[Any] = []
        for layer in islice(self, 0, None, 2):
            tensors += layer.weight, layer.bias
        return tensors


def trace(x: Tensor, *networks: MLP) -> tuple[list[Tensor], Callable[..., None]]:
    """The networks' outputs for `x`, and their backward pass. Call both in inference mode.

    The pass takes a loss's slope with respect to each output, and sets every parameter's `grad`.
    It can run once. If `x` was made with autograd, that takes over from there.
    """
    passes = [_forward(network, x) for network in networks]

    def backward(*slopes: Tensor) -> None:
        onward = []
        for (tensors, values, tanh), slope in zip(passes, slopes, strict=True):
            for i in reversed(range(1, len(tensors) // 2)):
                weight, bias = tensors[2 * i : 2 * i + 2]
                weight.grad, bias.grad = _linear(slope.t(), values[i].t()), slope.sum(0)
                slope = _back(slope, weight, values[i], tanh)
            weight, bias = tensors[:2]
            # The first layer is narrow, which makes the transpose quicker.
            weight.grad, bias.grad = x.t().mm(slope).t(), slope.sum(0)
            if x.requires_grad:
                onward.append(slope.mm(weight))
        if onward:
            torch.autograd.backward([x] * len(onward), onward)

    return [each.values[-1] for each in passes], backward


def lowest(x: Tensor, *networks: MLP) -> tuple[Tensor, Tensor]:
    """The lowest of the networks' single outputs for each row, and its slope with respect to `x`.

    A row goes back through that network alone. Call it in inference mode.
    """
    passes, of_x = [_forward(network, x) for network in networks], torch.empty_like(x)
    least, chosen = torch.cat([each.values[-1] for each in passes], 1).min(1)
    for k, (tensors, values, tanh) in enumerate(passes):
        rows = (chosen == k).nonzero().squeeze(1)
        slope = x.new_ones(len(rows), 1)
        for i in reversed(range(1, len(tensors) // 2)):
            slope = _back(slope, tensors[2 * i], values[i].index_select(0, rows), tanh)
        of_x.index_copy_(0, rows, slope.mm(tensors[0]))
    return least, of_x


class _Pass(NamedTuple):
    #: The weight and the bias of each layer.
    tensors: list[Tensor]
    #: The input of each layer, and then the output of the last.
    values: list[Tensor]
    tanh: bool


def _forward(network: MLP, x: Tensor) -> _Pass:
    tensors, values, tanh = network.tensors(), [x], network.tanh
    for i in range(0, len(tensors), 2):
        if i and tanh:
            _tanh_(x)
        elif i:
            x.relu_()
        x = _linear(x, tensors[i], tensors[i + 1])
        values.append(x)
    return _Pass(tensors, values, tanh)


def _back(slope: Tensor, weight: Tensor, x: Tensor, tanh: bool) -> Any:
    """Takes a slope back through a layer, and through the activation that made its input `x`.

    The result replaces `x`, so that a large batch touches less memory.
    """
    slope = _linear(slope, weight.t())
    if tanh:
        return torch.ops.aten.tanh_backward.grad_input(slope, x, grad_input=x)
    return torch.ops.aten.threshold_backward.grad_input(slope, x, 0, grad_input=x)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    large = x.shape[0] * weight.numel() >= 2**21 and min(weight.shape) >= 64
    if large and x.is_cpu and _prefers_one_dnn():
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


@cache
def _prefers_one_dnn() -> bool:
    """torch's usual products leave an AMD processor's AVX-512 unused, and take twice oneDNN's time.

    On Intel's, or with only AVX2, they are the faster ones.
    """
    from llvmlite.binding import get_host_cpu_features

    amd = bool(get_host_cpu_features().get("sse4a"))  # which no Intel processor has
    return amd and _AVX512 and torch.backends.mkldnn.is_available()


def _tanh_(x: Tensor) -> None:
    """On AMD processors, torch's own is slower than these."""
    if not x.is_cpu:
        x.tanh_()
    elif _AVX512 or x.numel() < 2**12:
        np.tanh(array := x.numpy(), out=array)
    else:  # 2 * sigmoid(2 * x) - 1
        torch.add(_MINUS_ONE, x.add_(x).sigmoid_(), alpha=2, out=x)
