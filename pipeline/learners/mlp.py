"""Multilayer perceptrons with a backward pass of their own.

At these sizes, autograd's bookkeeping takes as long as the arithmetic. So a whole MLP is one node
of its graph, and a learner that knows its loss's slope can do without the graph: see `trace`.
"""

from collections.abc import Callable, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.backends.cpu import get_cpu_capability

#: torch's usual products leave an AMD processor's AVX-512 unused, and take twice oneDNN's time.
#: With only AVX2 they are the faster ones.
_ONE_DNN = torch.backends.mkldnn.is_available() and get_cpu_capability() == "AVX512"
_MINUS_ONE = torch.tensor(-1.0, device="cpu")


class MLP(nn.Sequential):
    """Linear layers of these sizes with an activation between them, for `[batch, size]` inputs."""

    def __init__(self, *sizes: int, activation: type[nn.Tanh | nn.ReLU]) -> None:
        layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
        super().__init__(*layers[:-1])
        self.tanh = activation is nn.Tanh

    def forward(self, x: Tensor, frozen: bool = False) -> Any:
        """If `frozen`, gradients reach `x` but none are computed for the weights."""
        tensors = self.tensors()
        if not torch.is_grad_enabled():
            return _activations(x, tensors, self.tanh)[-1]
        return _Node.apply(self.tanh, x, *(map(Tensor.detach, tensors) if frozen else tensors))

    def tensors(self) -> list[Tensor]:
        """The same as `parameters`, but several times as quick."""
        tensors: list[Any] = []
        for layer in islice(self, 0, None, 2):
            tensors += layer.weight, layer.bias
        return tensors


def trace(x: Tensor, *networks: MLP) -> tuple[list[Tensor], Callable[..., None]]:
    """The networks' outputs for `x`, and their backward pass. Call both in inference mode.

    The pass takes a loss's slope with respect to each output, and sets every parameter's `grad`.
    If `x` was made with autograd, that takes over from there.
    """
    tensors = [network.tensors() for network in networks]
    values = [_activations(x, own, net.tanh) for net, own in zip(networks, tensors, strict=True)]

    def backward(*slopes: Tensor) -> None:
        onward = []
        for network, own, inputs, slope in zip(networks, tensors, values, slopes, strict=True):
            of_x, *gradients = _gradients(slope, inputs, own, network.tanh, x.requires_grad, True)
            onward.append(of_x)
            for tensor, gradient in zip(own, gradients, strict=True):
                tensor.grad = gradient
        if x.requires_grad:
            torch.autograd.backward([x] * len(onward), onward)

    return [own[-1] for own in values], backward


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tanh: bool, x: Tensor, *tensors: Tensor) -> Tensor:
        *inputs, output = _activations(x, tensors, tanh)
        ctx.tanh = tanh
        ctx.save_for_backward(*inputs, *tensors)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        saved, (_, of_x, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        return None, *_gradients(slope, saved, saved[-len(wanted) :], ctx.tanh, of_x, any(wanted))


def _activations(x: Tensor, tensors: Sequence[Tensor], tanh: bool) -> list[Tensor]:
    """The input of each layer, and then the output of the last."""
    values = [x]
    for i in range(0, len(tensors), 2):
        if i and tanh:
            _tanh_(x)
        elif i:
            x.relu_()
        x = _linear(x, tensors[i], tensors[i + 1])
        values.append(x)
    return values


def _gradients(
    slope: Tensor,
    inputs: Sequence[Tensor],
    tensors: Sequence[Tensor],
    tanh: bool,
    of_input: bool,
    of_tensors: bool,
) -> list[Any]:
    """The first input's and then each tensor's, or None for those that are not asked for."""
    gradients: list[Tensor | None] = [None] * len(tensors)
    for i in reversed(range(len(tensors) // 2)):
        x, weight = inputs[i], tensors[2 * i]
        if of_tensors:  # the first layer is narrow, which makes the transpose quicker
            gradients[2 * i] = _linear(slope.t(), x.t()) if i else x.t().mm(slope).t()
            gradients[2 * i + 1] = slope.sum(0)
        if i or of_input:
            slope = _linear(slope, weight.t())
        if i and tanh:
            slope = torch.ops.aten.tanh_backward.default(slope, x)
        elif i:
            slope = torch.ops.aten.threshold_backward.default(slope, x, 0)
    return [slope if of_input else None, *gradients]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if _ONE_DNN and x.is_cpu and len(weight) >= 128 and x.numel() >= 2**14:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


def _tanh_(x: Tensor) -> None:
    """On AMD processors, torch's own is slower than these."""
    if not x.is_cpu:
        x.tanh_()
    elif x.numel() < 2**12:
        np.tanh(array := x.numpy(), out=array)
    else:  # 2 * sigmoid(2 * x) - 1
        torch.add(_MINUS_ONE, x.add_(x).sigmoid_(), alpha=2, out=x)
