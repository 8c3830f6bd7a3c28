"""The warning about changes that `publish` does not send."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import pipeline as pl
from pipeline.policy.unsent import Unsent
from tests.toys import Counter, Stamp

CONFIG, VISITS = {"noise": 0.1, "level": 1, "updates": 0}, SimpleNamespace(count=0, step=0)
world = Stamp().requires_grad_(False)
normalize, frozen, critic = pl.ObsNormalizer(1), Stamp().requires_grad_(False), Stamp()


class Moments:
    def __init__(self):
        self.mean, self.count = np.zeros(1), 0

    def centre(self, obs):
        return obs - self.mean


class Agent(nn.Module):
    epsilon = 1.0

    def __init__(self):
        super().__init__()
        self.net, self.heads = nn.Linear(1, 1), [nn.Linear(1, 1)]
        self.scale = self.level = self.calls = self.updates = self.extra = 1
        self.scratch, self.odd = torch.zeros(1), torch.ones(2, dtype=torch.cfloat).conj()
        self.table = torch.zeros(1).expand(2**20, 2**20)
        self.squash, self.leak = torch.tanh, nn.Sequential(nn.LeakyReLU(), nn.Dropout())
        self.moments, self.args = Moments(), SimpleNamespace(temperature=np.nan, lr=1)
        self.register_buffer("mask", torch.ones(1), persistent=False)

    def configure(self, scale):
        self.scale = scale

    def get_extra_state(self):
        return torch.tensor(self.extra)

    def set_extra_state(self, state):
        self.extra = state.item()

    def features(self, obs):
        return normalize(self.moments.centre(obs)) * self.mask * self.args.temperature

    def act(self, obs):
        self.calls += self.level + self.extra
        obs = self.squash(self.leak(obs))
        obs = obs + self.scratch.zero_() + self.table[0, 0] + self.odd[0].imag
        return self.heads[0](self.net(self.features(obs))) * self.epsilon * self.scale

    def loss(self, obs):
        return critic(obs) * self.updates * self.args.lr


def bonus(chunk, policy):
    return {"bonus": frozen(chunk) * CONFIG["noise"]}


class Dream(Counter):
    def reset(self, **options):
        VISITS.count += 1
        return world(VISITS.count) * CONFIG["level"], {}


def warning(caplog, change, settings=()):
    agent = Agent()
    unsent = Unsent(pl.Spec(lambda: Dream(agent.net), agent.act, enrich=bonus))
    with torch.no_grad():
        change(agent)
    unsent.check([agent], settings)
    return caplog.text


CHANGES = {
    "policy.epsilon": lambda agent: setattr(agent, "epsilon", 0.5),
    "policy.scale": lambda agent: agent.configure(2),
    "policy.heads[0].bias": lambda agent: agent.heads[0].bias.data.add_(1),
    "policy.squash": lambda agent: setattr(agent, "squash", nn.functional.relu),
    "policy.leak.0.negative_slope": lambda agent: setattr(agent.leak[0], "negative_slope", 0.5),
    "policy.mask": lambda agent: agent.mask.zero_(),
    "policy.moments.mean": lambda agent: setattr(agent.moments, "mean", np.ones(1)),
    "policy.args.temperature": lambda agent: setattr(agent.args, "temperature", 2),
    "normalize.": lambda _: normalize.update(torch.ones(2, 1)),
    "frozen.number": lambda _: frozen.number.add_(1),
    "CONFIG['noise']": lambda _: CONFIG.update(noise=0.2),
    "CONFIG['level']": lambda _: CONFIG.update(level=2),
    "world.number": lambda _: world.number.add_(1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_it_names_what_has_changed(name, caplog):
    assert f" {name}" in warning(caplog, CHANGES[name])


def test_what_is_sent_or_is_the_learners_own_business_gets_none(caplog):
    def train(agent):
        agent.eval().net.weight.add_(1), critic.number.add_(1), agent.configure(2)
        agent.calls = agent.updates = agent.args.lr = agent.moments.count = CONFIG["updates"] = 7
        VISITS.count = VISITS.step = agent.leak[1].p = 7
        agent.level, agent.extra, agent.scratch[0] = 7, 7, 7

    assert not warning(caplog, train, ["level"])


def test_a_late_change_is_noticed_and_reported_once(caplog):
    agent = Agent()
    with pl.Pipeline(Counter, agent.act, workers=1) as pipe:
        for version in range(40):
            agent.epsilon -= version > 10
            pipe.publish(agent)
    assert caplog.text.count("policy.epsilon has changed") == 1


def test_a_member_of_a_population_that_differs_in_an_attribute_is_noticed(caplog):
    class Scaled(Stamp):
        scale = 1

        def forward(self, obs):
            return super().forward(obs) * self.scale

    first, second = Scaled(), Scaled(1)
    second.scale = 2
    with pl.Pipeline(Counter, first, workers=1) as pipe:
        pipe.evaluate([first, first, second], episodes=1)
    assert "policy.scale has changed" in caplog.text


def test_publishing_a_policy_without_weights_says_that_it_does_nothing(caplog):
    Unsent(pl.Spec(Counter, abs)).check([abs], ["level"])
    assert not caplog.text
    Unsent(pl.Spec(Counter, abs)).check([abs], ())
    assert "no state_dict" in caplog.text
