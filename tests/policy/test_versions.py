"""Published weights and settings reach a policy, however its code gets at them."""

import importlib
import threading
from functools import partial
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import pipeline as pl
from pipeline.policy.copying import Original
from pipeline.policy.references import used_by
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
    @property
    def route(self):
        return by_name


def through(holder):
    holder.lock = threading.Lock()
    return lambda obs: Scaled.route(holder.p, obs)


def viewing(policy):
    state = policy.state_dict()
    return lambda obs: state["net.number"] * policy.scale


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
    "object": lambda policy: through(SimpleNamespace(p=policy)),
    "view": viewing,
    "hook": hooked,
    "lock": beside_a_lock,
}


def load(*args, **options):
    return LoadedPolicy(Original(pl.Spec(Counter, *args, **options)))


def at(loaded, number, scale):
    loaded.load(1, torch.tensor([float(number)]).view(torch.uint8), {"scale": scale})
    return loaded


@pytest.mark.parametrize("route", [*ROUTES, "global in a method"])
def test_each_copy_acts_with_its_own_weights_and_settings(route, monkeypatch):
    policy = Scaled() if route in ROUTES else ByName()
    monkeypatch.setitem(globals(), "named", policy)
    if route in ROUTES:
        policy.route = ROUTES[route](policy)
    original = Original(pl.Spec(Counter, policy))
    copies = {n: at(LoadedPolicy(original), n, 10**n) for n in (2, 3)}
    for n in (2, 3, 2):
        copies[n].use()
        assert copies[n].call(OBS).item() == n * 10**n
    assert LoadedPolicy(original).call(OBS).item() == 1


def test_enrichers_that_hold_the_policy_get_its_weights_even_if_they_cannot_be_copied():
    policy, calls = Scaled(), []
    logged = partial(lambda pair, obs: pair.policy(obs), SimpleNamespace(policy=policy))
    logged.args[0].lock = threading.Lock()
    enrich = [logged, policy.route, lambda obs: calls.append(policy(obs).item())]
    shared, method, closure = at(load(policy, enrich=enrich), 2, 10).enrichments
    closure(OBS)
    assert shared is logged and (shared(OBS).item(), method(OBS).item(), calls) == (20, 20, [20])


def test_a_policy_without_weights_that_cannot_be_copied_is_shared():
    holding = partial(lambda lock, obs: obs, threading.Lock())
    assert load(holding).call is holding


def test_the_search_for_references_leaves_out_libraries_and_data():
    table = {i: [i] for i in range(10_000)}
    assert len(list(used_by(Sampler(), pl.GAE(), lambda obs: table[pl.gae(obs)]))) < 2000


def test_a_pruned_layer_is_copied():
    layer = prune.l1_unstructured(nn.Linear(1, 4), "weight", 0.5)
    assert_same(load(layer).call(OBS), layer(OBS))


def test_publishing_warns_once_of_what_it_leaves_out(caplog):
    listed = Stamp()
    listed.heads = [nn.Linear(3, 1, bias=False)]
    assert Snapshotter(pl.Spec(Counter, Sampler())).unsent(False) is None
    assert "no state_dict" in Snapshotter(pl.Spec(Counter, abs)).unsent(False)
    with pl.Pipeline(Counter, listed, workers=1) as pipe:
        pipe.publish(), pipe.publish(listed)
    assert caplog.text.count("tensor of shape [1, 3] outside its state_dict") == 1


def test_an_imported_module_has_the_learners_arguments_and_networks(tmp_path, monkeypatch):
    (tmp_path / "experiment.py").write_text(
        "import sys\nfrom tests.toys import Stamp\nnet, extra = Stamp(), int(sys.argv[1])\n"
        "def act(obs): return net(obs) + extra\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py", "100"])
    experiment = importlib.import_module("experiment")
    nn.init.constant_(experiment.net.number, 7)
    with pl.Pipeline(Counter, experiment.act, workers=1) as pipe:
        assert next(pipe).tensors()["action"].unique() == 107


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
    load(spec.policy)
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
