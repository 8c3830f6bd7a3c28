import copy
import weakref
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, prune, vector_to_parameters

import pipeline as pl
from pipeline.policy.copying import Original
from pipeline.policy.shortcuts import add_shortcuts
from pipeline.policy.versions import LoadedPolicy


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def network():
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU(inplace=True), Doubled(8, 8))
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), inner, nn.LayerNorm(8), nn.Linear(8, 2))


def plain_weight(net):
    del net[0].weight
    net[0].weight = torch.ones(8, 3)


CHANGES = {
    "none": lambda net: None,
    "hook": lambda net: net[1].register_forward_hook(lambda _, __, out: out + 1),
    "outer hook": lambda net: net.register_forward_pre_hook(lambda _, args: -args[0]),
    "global hook": lambda net: register_module_forward_hook(lambda _, __, out: out + 1),
    "forward": lambda net: setattr(net[4], "forward", torch.neg),
    "class": lambda net: patch.object(nn.Linear, "forward", lambda own, x: x @ own.weight.T.sign()),
    "function": lambda net: patch.object(nn.functional, "linear", lambda x, w, b: x @ w.T.sign()),
    "layer": lambda net: net.__setitem__(1, nn.Sigmoid()),
    "longer": lambda net: net[2].append(nn.Tanh()),
    "parameter": lambda net: setattr(net[0], "bias", nn.Parameter(torch.ones(8))),
    "data": lambda net: vector_to_parameters(torch.arange(32.0), net[0].parameters()),
    "plain weight": plain_weight,
    "parametrized": lambda net: parametrizations.weight_norm(net[0]),
    "pruned": lambda net: prune.l1_unstructured(net[0], "weight", 0.5),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_network_gives_the_same_bits_however_it_is_changed_afterwards(change):
    plain, short, outputs = network(), network(), []
    add_shortcuts(short, short)
    inputs = [torch.randn(shape) for shape in [(3,), (5, 3), (2, 5, 3)]]
    for net in (plain, short):
        handle = change(net)
        with handle if hasattr(handle, "__exit__") else nullcontext(), torch.inference_mode():
            outputs.append([net(x) for x in inputs])
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_copies_borrowed_weights_and_gradients_go_their_own_way():
    net, x, seen = network(), torch.randn(5, 3), []
    add_shortcuts(net, net)
    twin = copy.deepcopy(net)
    with torch.no_grad():
        twin[4].bias += 1
        assert torch.allclose(twin(x), net(x) + 1)
        assert torch.equal(torch.func.functional_call(net, twin.state_dict(), x), twin(x))
    net[4].register_full_backward_hook(lambda *_: seen.append("backward"))
    net(input=x).sum().backward()
    assert seen == ["backward"]


def test_hooks_get_their_arguments_and_compiled_layers_stay_compiled():
    hooked, compiled, x = network(), network(), torch.randn(5, 3)
    compiled[4]._compiled_call_impl = torch.zeros_like  # as `compile` would set it
    add_shortcuts(hooked, hooked)
    add_shortcuts(compiled, compiled)
    hooked.register_forward_pre_hook(lambda _, a, k: ((a[0] * k["by"],), {}), with_kwargs=True)
    with torch.no_grad():
        assert torch.equal(hooked(x, by=3), network()(3 * x))
        assert not compiled(x).any()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_network_can_still_be_scripted():
    net, x = nn.Sequential(nn.Linear(3, 8), nn.Tanh()), torch.randn(5, 3)
    add_shortcuts(net, net)
    with torch.no_grad():
        assert torch.equal(torch.jit.script(net)(x), net(x))


def test_a_workers_copy_has_shortcuts_and_is_freed_as_soon_as_it_is_dropped():
    spec = pl.Spec("CartPole-v1", network())
    loaded = LoadedPolicy(Original(spec))
    assert loaded.policy[0]._compiled_call_impl and not spec.policy[0]._compiled_call_impl
    layer = weakref.ref(loaded.policy[0])
    del loaded
    assert layer() is None
