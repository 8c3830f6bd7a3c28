"""Published weights and settings reach a policy, however its code gets at them."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import MethodType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import pipeline as pl
from pipeline.policy.copying import Original
from pipeline.policy.pulse import Pulse
from pipeline.policy.references import used_by
from pipeline.policy.usercode import UserCode
from pipeline.policy.versions import LoadedPolicy, Snapshot, Snapshotter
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
    loaded.load(Snapshot(1, torch.tensor([float(number)]).view(torch.uint8), {"scale": scale}))
    return loaded


@pytest.mark.parametrize("route", [*ROUTES, "global in a method"])
def test_each_copy_acts_with_its_own_weights_and_settings(route, monkeypatch):
    policy = Scaled() if route in ROUTES else ByName()
    monkeypatch.setitem(globals(), "named", policy)
    if route in ROUTES:
        policy.route = ROUTES[route](policy)
    original = Original(pl.Spec(Counter, policy))
    lasting = at(LoadedPolicy(original), 2, 10)
    for n in (3, 4):
        with original.weights.kept():
            assert at(LoadedPolicy(original), n, 100).call(OBS).item() == n * 100
        lasting.use()
        assert lasting.call(OBS).item() == 20
    assert LoadedPolicy(original).policy.scale == 1


def test_weights_reach_code_that_no_search_would_find():
    policy = Stamp(1)

    class Hidden:
        net = policy

    class SelfPlay(Counter):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, Hidden.net.number.item(), *rest

    with pl.Pipeline(lambda: SelfPlay(1), policy, workers=1, prefetch=0) as pipe:
        pipe.publish(Stamp(7))
        for _ in range(2):
            assert next(pipe).tensors()["reward"].unique() == 7
            assert pipe.evaluate(Stamp(9), episodes=1).mean_return == 9


def test_an_opponent_that_an_environment_copies_has_the_starting_weights():
    policy = Stamp(1)

    class Game(Counter):
        def __init__(self):
            super().__init__(1)
            self.opponent = copy.deepcopy(policy)
            nn.init.constant_(policy.number, -3)  # nor does this reach the acting weights

        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, 100 * action + self.opponent.number.item(), *rest

    with pl.Pipeline(Game, policy, workers=1, envs_per_worker=1) as pipe:
        pipe.publish(Stamp(5))
        assert next(pipe).tensors()["reward"].unique() == 501
        played = pipe.evaluate([Stamp(7), Stamp(8)], episodes=1)
    assert [stats.mean_return for stats in played] == [701, 801]


def test_weights_that_another_copy_replaces_are_put_back():
    original = Original(pl.Spec(Counter, Scaled()))
    lasting = at(LoadedPolicy(original), 2, 1)
    with original.weights.kept():
        nn.utils.vector_to_parameters(torch.zeros(1), LoadedPolicy(original).policy.parameters())
    with original.weights.kept():
        LoadedPolicy(original).policy.net.number.detach().resize_(9).zero_()
    assert lasting.call(OBS).item() == 2
    lasting.policy.net.number.data = torch.zeros(5)
    assert LoadedPolicy(original).call(OBS).item() == 1


def test_loading_leaves_alone_the_weights_of_a_learner_in_this_process_or_in_shared_memory():
    policy = Scaled().share_memory()
    learners = policy.net.number.detach()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: at(load(policy), 2, 1).call(OBS)).result().item() == 2
    assert policy.training and policy(OBS).item() == 1
    assert at(load(policy), 3, 1).call(OBS).item() == 3 and learners.item() == 1


def test_an_older_version_has_none_of_a_newer_ones_settings():
    code = UserCode(Original(pl.Spec(Counter, Scaled())), "enricher", Pulse())
    for version, settings in enumerate([{}, {"scale": 5}, {}]):
        code.receive(version % 2, np.ones(1, np.float32).view(np.uint8), settings, ())
        assert code.policy().call(OBS).item() == settings.get("scale", 1)


def test_a_function_whose_network_is_not_the_learners_gets_a_warning(caplog):
    def spec(number):
        net = Stamp(number)
        return pl.Spec(Counter, lambda obs: net(obs))

    first = Snapshotter(spec(1)).first()
    LoadedPolicy(Original(spec(1))).load(first)
    assert not caplog.text
    LoadedPolicy(Original(spec(2))).load(first)
    assert "other weights here than in the learner" in caplog.text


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
    nested = [[[] for _ in range(400)] for _ in range(400)]
    assert len(list(used_by(lambda obs: nested))) < 100_000


def test_a_pruned_layer_that_keeps_its_distribution_is_copied():
    layer = prune.l1_unstructured(nn.Linear(1, 4), "weight", 0.5)
    layer.latest = torch.distributions.Normal(layer(OBS), 1)
    assert_same(load(layer).call(OBS), layer(OBS))


def test_a_template_on_the_meta_device_stays_there():
    policy = Scaled()
    template = Stamp().to("meta")
    policy.route = lambda obs: torch.func.functional_call(template, policy.net.state_dict(), obs)
    assert at(load(policy), 2, 1).call(OBS).item() == 2


def sent(own, published):
    """A worker's copy of `own`, once it has been sent the other's weights."""
    snapshot = Snapshotter(pl.Spec(Counter, own)).take(1, published, {})
    loaded = load(own)
    loaded.load(snapshot)
    return loaded


def test_a_target_network_that_starts_on_the_same_memory_is_kept_apart():
    def pair(*numbers):
        return nn.ModuleDict({"online": Stamp(numbers[0]), "target": Stamp(numbers[1])})

    own = pair(1, 0)
    own.target.load_state_dict(own.online.state_dict(), assign=True)
    assert [x.item() for x in sent(own, pair(2, 3)).policy.state_dict().values()] == [2, 3]
    own.target = own.online
    assert sent(own, pair(4, 4)).policy.target(OBS).item() == 4
    with pytest.raises(ValueError, match=r"online.number and target.number were one tensor"):
        sent(own, pair(2, 3))


class Folding(Stamp):
    """In eval mode it adds `extra` into its number, as LoRA's layers do."""

    def __init__(self, extra):
        super().__init__(1)
        self.extra = nn.Parameter(torch.tensor(float(extra)))

    def train(self, mode=True):
        self.number.data += (self.training - mode) * self.extra.data
        return super().train(mode)

    def eval(self):
        return self.train(False)


@pytest.mark.parametrize("at_start", [False, True])
@pytest.mark.parametrize("published", [False, True])
def test_weights_are_loaded_in_the_mode_that_they_were_taken_in(at_start, published):
    loaded = sent(*map(nn.Sequential, [Folding(2).train(at_start), Folding(4).train(published)]))
    assert loaded.call(OBS).item() == 5 and not loaded.policy[0].training


@pytest.mark.parametrize(
    "methods",
    [
        {"train": lambda self, batch, **options: 1 / 0, "eval": lambda self: self},
        {"train": lambda self, mode: nn.Module.train(self, mode)},
    ],
)
def test_a_method_named_train_is_called_only_as_a_mode_switch(methods):
    agent = type("Agent", (Stamp,), methods)
    assert sent(agent(1), agent(2)).call(OBS).item() == 2


def test_expanded_weights_and_conjugate_views_follow_a_version():
    def policy(number):
        made = nn.Module()
        made.register_buffer("wide", torch.tensor(number).expand(2))
        made.register_buffer("complex", torch.tensor([number * 1j]))
        made.views = made.complex.conj(), made.complex.conj().imag
        return made

    loaded = sent(policy(1.0), policy(2.0)).policy
    assert loaded.wide.tolist() == [2, 2] and [x.item() for x in loaded.views] == [-2j, -2]


def test_a_policy_that_keeps_and_changes_what_it_loads_spoils_no_later_version():
    class Keeping:
        number = torch.zeros(1)

        def state_dict(self):
            return {"number": self.number}

        def load_state_dict(self, state):
            self.number = state["number"]

        def __call__(self, obs):
            return self.number.add_(1).long().expand(len(obs))

    with pl.Pipeline(Counter, Keeping(), workers=1, horizon=2) as pipe:
        pipe.evaluate(episodes=1)
        assert next(pipe).tensors()["action"][:, 0].tolist() == [1, 2]


def test_a_buffer_that_acting_replaces_is_shared_again_by_the_next_version():
    policy = Scaled()
    policy.net = nn.Module()
    policy.net.register_buffer("number", torch.zeros(1))
    loaded = load(policy)
    loaded.policy.net.number = loaded.policy.net.number + 1
    assert at(loaded, 3, 1).policy.net.number == policy.net.number == 3


def test_only_the_runs_own_method_can_be_evaluated():
    policy = Scaled()
    for own, given in [(policy, policy.forward), (policy.route, Scaled().route)]:
        assert Snapshotter(pl.Spec(Counter, own)).take(-1, given, {}).version == -1
    with pytest.raises(TypeError, match="method route cannot stand in for the run's own forward"):
        Snapshotter(pl.Spec(Counter, policy)).take(-1, policy.route, {})


def test_only_a_policy_with_the_runs_own_layers_can_be_evaluated():
    snapshotter = Snapshotter(pl.Spec(Counter, nn.Sequential(Stamp(), nn.Tanh())))
    snapshotter.take(-1, nn.Sequential(Stamp(1), nn.Dropout(), nn.Tanh()), {})
    snapshotter.take(1, nn.Sequential(Stamp(1)), {})
    for other, why in [
        (nn.Sequential(Stamp(), nn.ReLU()), "this ReLU .* own Tanh"),
        (nn.Sequential(Stamp(), nn.Tanh(), nn.Tanh()), "this Tanh .* own lack of a layer"),
        (nn.ModuleList([Stamp()]), "a list of them"),
        (Stamp().state_dict(), "not a policy"),
    ]:
        with pytest.raises(TypeError, match=why):
            snapshotter.take(-1, other, {})


def test_an_enrichers_networks_are_in_eval_mode():
    own, outside = nn.Sequential(nn.Dropout(1)), nn.Dropout(1)
    first, second = load(None, enrich=[own, lambda x: outside(x)]).enrichments
    assert first(OBS) == second(OBS) == 1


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
    (snapshotter := Snapshotter(spec)).first()
    snapshotter.take(-1, spec.policy, {})  # the workers have it as it is
    nn.init.ones_(agent.nets[0][1].number)
    with pytest.raises(TypeError, match="in no state_dict of its own"):
        snapshotter.take(1, spec.policy, {})
    load(spec.policy)
    assert not agent.nets[0].training


def test_a_compiled_policy_and_the_plain_one_have_the_same_weights():
    plain = Sampler()
    plain.register_buffer("strided", torch.tensor([[0.0, 1.0]])[:, 1])
    wrapper = nn.Module()
    wrapper._orig_mod = plain  # as torch.compile makes it, without its seconds of imports
    first = Snapshotter(pl.Spec(Counter, plain)).first().tensors
    for own, given in ((plain, wrapper), (wrapper, plain)):
        assert_same(Snapshotter(pl.Spec(Counter, own)).take(-1, given, {}).tensors, first)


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
