"""Published weights and settings reach a policy, however its code gets at them."""

import threading
from functools import partial
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import pipeline as pl
from pipeline.policy.versions import LoadedPolicy, Snapshotter
from tests.helpers import assert_same
from tests.toys import Counter, Sampler, Stamp

OBS = torch.ones(1, 1)
named = None


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = Stamp(1), 1

    def configure(self, scale):
        self.scale = scale

    def forward(self, obs):
        return self.route(obs)

    def route(self, obs):
        return self.net(obs) * self.scale


def by_name(obs):
    return named.net(obs) * named.scale


class ByName(Scaled):
    def route(self, obs):
        return by_name(obs)


def hooked(policy):
    def keep(module, args, output):
        policy.kept = output * policy.scale

    policy.net.register_forward_hook(keep)
    return lambda obs: (policy.net(obs), policy.kept)[1]


def beside_a_lock(policy):
    lock, number = threading.Lock(), policy.net.number

    def route(obs):
        with lock:
            return number * policy.scale

    return route


ROUTES = {
    "closure": lambda policy: lambda obs: Scaled.route(policy, obs),
    "default": lambda policy: lambda obs, nets=(policy.net,), *, p=policy: nets[0](obs) * p.scale,
    "method": lambda policy: MethodType(lambda self, obs: self.net(obs) * self.scale, policy),
    "vmap": lambda policy: partial(torch.vmap(MethodType(Scaled.route, policy))),
    "global": lambda policy: by_name,
    "hook": hooked,
    "lock": beside_a_lock,
}


def loaded_with(spec, number, scale):
    loaded = LoadedPolicy(spec)
    loaded.load(1, torch.tensor([float(number)]).view(torch.uint8), {"scale": scale})
    return loaded


@pytest.mark.parametrize("route", [*ROUTES, "global in a method"])
def test_each_copy_acts_with_its_own_weights_and_settings(route, monkeypatch):
    policy = Scaled() if route in ROUTES else ByName()
    monkeypatch.setitem(globals(), "named", policy)
    if route in ROUTES:
        policy.route = ROUTES[route](policy)
    spec = pl.Spec(Counter, policy)
    copies = loaded_with(spec, 2, 10), loaded_with(spec, 3, 100)
    assert [each.call(OBS).item() for each in copies] == [20, 300]
    assert policy(OBS).item() == 1


def test_an_enricher_that_holds_the_policy_gets_its_weights_and_other_variables_stay_shared():
    policy, calls = Scaled(), []
    enrich = [policy.route, lambda obs: calls.append(policy(obs).item())]
    method, closure = loaded_with(pl.Spec(Counter, policy, enrich=enrich), 2, 10).enrichments
    closure(OBS)
    assert (method(OBS).item(), calls) == (20, [20])


def test_a_callable_that_cannot_be_copied_is_shared():
    holding = partial(lambda lock, obs: obs, threading.Lock())
    assert LoadedPolicy(pl.Spec(Counter, holding)).call is holding
    loaded = loaded_with(pl.Spec(Counter, Scaled(), enrich=holding), 2, 10)
    assert loaded.call(OBS).item() == 20 and loaded.enrichments == [holding]


@pytest.mark.parametrize("kind", ["function", "object", "module"])
def test_a_network_outside_the_state_dict_is_in_eval_mode_and_cannot_be_published(kind):
    agent = SimpleNamespace(nets=[nn.Sequential(nn.Dropout(1), Stamp())])

    class Plain:
        def __call__(self, obs):
            return agent.nets[0](obs)

    class Empty(nn.Module):
        def forward(self, obs):
            return agent.nets[0](obs)

    policy = {"function": lambda obs: agent.nets[0](obs), "object": Plain(), "module": Empty()}
    spec = pl.Spec(Counter, policy[kind])
    with pytest.raises(TypeError, match="in no state_dict of its own"):
        Snapshotter(spec).copy(spec.policy)
    LoadedPolicy(spec)
    assert kind == "module" or not agent.nets[0].training


def test_a_compiled_policy_and_the_plain_one_have_the_same_weights():
    plain = Sampler()
    plain.register_buffer("strided", torch.tensor([[0.0, 1.0]])[:, 1])
    wrapper = nn.Module()
    wrapper._orig_mod = plain  # as torch.compile makes it, without its seconds of imports
    first = Snapshotter(pl.Spec(Counter, plain)).first().tensors
    for own, given in ((plain, wrapper), (wrapper, plain)):
        assert_same(Snapshotter(pl.Spec(Counter, own)).copy(given, same_code=True), first)


def test_closures_parametrizations_and_the_default_dtype_reach_workers(request):
    request.addfinalizer(partial(torch.set_default_dtype, torch.get_default_dtype()))
    torch.set_default_dtype(torch.float64)

    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = parametrizations.weight_norm(nn.GRU(4, 2), "weight_ih_l0")
            self.head = parametrizations.orthogonal(nn.Linear(2, 2))
            self.logits = lambda obs: self.head(self.cell(obs + torch.zeros(4))[0])

        def forward(self, obs):
            return obs[:, 0] > 0, {"logits": self.logits(obs.double()), "zeros": torch.zeros(1)}

    sizes = {"workers": 1, "envs_per_worker": 1, "horizon": 1, "prefetch": 0}
    with pl.Pipeline("CartPole-v1", Policy(), **sizes) as pipe:
        for policy in (pipe.spec.policy, Policy(), Policy()):
            pipe.publish(policy)
            rows = next(pipe).transitions()
            extras = policy(rows["obs"])[1]
            torch.testing.assert_close({name: rows[name] for name in extras}, extras)
