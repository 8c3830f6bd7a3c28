import pytest
import torch
from torch import nn

from pipeline.learners.mlp import MLP


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize("width", [8, 200])
def test_values_and_gradients_are_those_of_plain_layers(width, activation, device):
    torch.manual_seed(0)
    mlp = MLP(3, 2 * width, width, 2, activation=activation).to(device)
    x = torch.randn(90, 3, device=device, requires_grad=True)

    def results(output, inputs):
        return output, *torch.autograd.grad(output.square().mean(), inputs)

    inputs = [x, *mlp.parameters()]
    expected = results(nn.Sequential.forward(mlp, x), inputs)
    torch.testing.assert_close(results(mlp(x), inputs), expected)
    torch.testing.assert_close(results(mlp(x.detach()), inputs[1:])[1:], expected[2:])
    torch.testing.assert_close(results(mlp(x, frozen=True), [x]), expected[:2])
    assert not mlp(x.detach(), frozen=True).requires_grad
    mlp[0].weight.requires_grad_(False)
    torch.testing.assert_close(results(mlp(x), inputs[2:])[1:], expected[3:])
    with torch.inference_mode():
        torch.testing.assert_close(mlp(x), expected[0])
