"""A gradient step for small networks, where the time goes to bookkeeping and not to arithmetic."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


def flatten(parameters: Iterable[nn.Parameter]) -> Tensor:
    """One vector, of which the parameters become views."""
    parameters = list(parameters)
    vector = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(vector, parameters)
    return vector


class Descent(nn.Module):
    """Adam, with clipping, on all parameters as one vector. Its `state_dict` holds the moments."""

    mean: Tensor
    square: Tensor
    steps: Tensor

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        lr: float,
        max_norm: float | None = None,
        eps: float = 1e-8,
    ) -> None:
        super().__init__()
        self.lr, self.max_norm, self.eps = lr, max_norm, eps
        self._inputs = list(parameters)
        self.weights = flatten(self._inputs)
        self.register_buffer("mean", torch.zeros_like(self.weights))
        self.register_buffer("square", torch.zeros_like(self.weights))
        self.register_buffer("steps", self.weights.new_zeros(()))

    @torch.inference_mode()
    def step(self) -> None:
        """Uses up every parameter's `grad`."""
        gradients = []
        for parameter in self._inputs:
            assert parameter.grad is not None
            gradients.append(parameter.grad.ravel())
            parameter.grad = None
        gradient = torch.cat(gradients)
        if self.max_norm is not None:
            gradient /= (torch.linalg.vector_norm(gradient) / self.max_norm).clamp_(min=1)
        adam(
            [self.weights], [gradient], [self.mean], [self.square], [], [self.steps],
            fused=True, lr=self.lr, beta1=0.9, beta2=0.999, eps=self.eps,
            amsgrad=False, weight_decay=0, maximize=False,
        )  # fmt: skip
