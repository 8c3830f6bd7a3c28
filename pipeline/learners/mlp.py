"""Multilayer perceptrons that are a single node of autograd's graph.

At these sizes, calling each layer and recording it for autograd takes as long as the arithmetic.
"""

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


class MLP(nn.Sequential):
    """Linear layers of these sizes with an activation between them, for `[batch, size]` inputs."""

    def __init__(self, *sizes: int, activation: type[nn.Tanh | nn.ReLU]) -> None:
        layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
        super().__init__(*layers[:-1])
        self.tanh = activation is nn.Tanh

    def forward(self, x: Tensor, frozen: bool = False) -> Any:
        """If `frozen`, gradients reach `x` but none are computed for the weights."""
        tensors: list[Any] = []
        for layer in islice(self, 0, None, 2):
            tensors += layer.weight, layer.bias
        if not torch.is_grad_enabled():
            return _activations(x, tensors, self.tanh)[-1]
        return _Layers.apply(self.tanh, x, *(map(Tensor.detach, tensors) if frozen else tensors))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if _ONE_DNN and x.is_cpu and len(weight) >= 128 and x.numel() >= 2**14:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


def _activations(x: Tensor, tensors: Any, tanh: bool) -> list[Tensor]:
    """The input of each layer, and then the output of the last."""
    values = [x]
    for i in range(0, len(tensors), 2):
        if i and not tanh:
            x.relu_()
        elif i and x.is_cpu:  # torch's takes up to 12 times as long on AMD processors
            np.tanh(array := x.numpy(), out=array)
        elif i:
            x.tanh_()
        x = _linear(x, tensors[i], tensors[i + 1])
        values.append(x)
    return values


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tanh: bool, x: Tensor, *tensors: Tensor) -> Tensor:
        *inputs, output = _activations(x, tensors, tanh)
        ctx.tanh = tanh
        ctx.save_for_backward(*inputs, *tensors[::2])
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, (_, for_input, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        layers = len(saved) // 2
        gradients: list[Tensor | None] = [None] * len(saved)
        for i in reversed(range(layers)):
            x, weight = saved[i], saved[layers + i]
            if wanted[2 * i]:  # the first layer is narrow, which makes the transpose quicker
                gradients[2 * i] = _linear(gradient.t(), x.t()) if i else x.t().mm(gradient).t()
            if wanted[2 * i + 1]:
                gradients[2 * i + 1] = gradient.sum(0)
            if i or for_input:
                gradient = _linear(gradient, weight.t())
            if i and ctx.tanh:
                gradient = torch.ops.aten.tanh_backward.default(gradient, x)
            elif i:
                gradient = torch.ops.aten.threshold_backward.default(gradient, x, 0)
        return None, gradient if for_input else None, *gradients
