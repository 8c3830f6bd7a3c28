import pytest
import torch
from torch import nn

from pipeline.learners.mlp import MLP, lowest, trace

pytestmark = [
    pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU]),
    pytest.mark.parametrize("width", [8, 200]),
]


@pytest.mark.parametrize("one_dnn", [False, torch.backends.mkldnn.is_available()])
def test_values_and_gradients_are_those_of_autograd(
    width, activation, one_dnn, device, monkeypatch
):
    monkeypatch.setattr("pipeline.learners.mlp._prefers_one_dnn", lambda: one_dnn)
    torch.manual_seed(0)
    mlp = MLP(3, 2 * width, width, 2, activation=activation).to(device)
    x = torch.randn(90, 3, device=device, requires_grad=True)
    output, inputs = mlp(x), [x, *mlp.parameters()]
    expected = output, *torch.autograd.grad(output.square().mean(), inputs)
    with torch.inference_mode():
        (traced,), backward = trace(x, mlp)
        backward(2 * traced / traced.numel())
        torch.testing.assert_close((traced, *(each.grad for each in inputs)), expected)
        torch.testing.assert_close(mlp(x), output)


@pytest.mark.parametrize("rows", [1, 300])
def test_each_row_has_the_slope_of_its_lowest_network(rows, width, activation, device):
    torch.manual_seed(0)
    networks = [MLP(3, width, width, 1, activation=activation).to(device) for _ in range(3)]
    x = (3 * torch.randn(rows, 3, device=device)).requires_grad_()
    least = torch.cat([network(x) for network in networks], 1).amin(1)
    expected = least, *torch.autograd.grad(least.sum(), x)
    with torch.inference_mode():
        torch.testing.assert_close(lowest(x, *networks), expected)
