"""Workers import users' modules again, and must get the networks that the learner has in them."""

import importlib
import sys
from functools import partial
from itertools import count

import gymnasium as gym
import pytest
from torch import nn

import pipeline as pl
from tests.toys import Counter, Stamp

PREAMBLE = """
import sys, gymnasium as gym, torch
from torch import nn
from tests.toys import Counter, Stamp
def paying(pay):
    return gym.wrappers.TransformReward(Counter(), lambda _: float(pay().detach()))
"""
_serials = count()


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes and imports a module."""

    def write(source):
        (tmp_path / f"{(name := f'mine_{next(_serials)}')}.py").write_text(PREAMBLE + source)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(name)

    yield write
    for name in [name for name in sys.modules if name.startswith("mine_")]:
        del sys.modules[name]


def first(column, env, policy=None, published=None, **options):
    with pl.Pipeline(env, policy, workers=1, envs_per_worker=1, horizon=2, **options) as pipe:
        if published:
            pipe.publish(published)
        return next(pipe).tensors()[column].unique()


def test_arguments_and_networks(module, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "100"])
    mine = module("""
net, extra = Stamp(), int(sys.argv[1])
def act(obs): return net(obs) + extra
model, frozen = Stamp(), Stamp(1)
frozen.unpicklable = (x for x in ())
(number,) = model.parameters()
def make(): return paying(lambda: model.number * number / frozen.number)
""")
    for network, number in ((mine.net, 7), (mine.model, 9), (mine.frozen, 3)):
        nn.init.constant_(network.number, number)
    assert first("action", mine.make, mine.act) == 107 and first("reward", mine.make) == 27

    def through_module(chunk, policy):
        return {"seen": chunk.tensors()["reward"] * mine.net.number}

    assert first("seen", Counter, mine.net, Stamp(8), enrich=through_module) == 8


@pytest.mark.parametrize(
    "source",
    [
        "import MODELS\ndef make(): return paying(lambda: MODELS.net.number)",
        "def make():\n from MODELS import net\n return paying(lambda: net.number)",
        "from MODELS import net\ndef make(rival=net): return paying(lambda: rival.number)",
        "import MODELS\nclass Game: rival = MODELS.net\n"
        "def make(): return paying(lambda: Game.rival.number)",
    ],
)
@pytest.mark.parametrize("registered", [False, True])
def test_each_way_to_a_network(source, registered, module, monkeypatch):
    models = module("net = Stamp()")
    env = module(source.replace("MODELS", models.__name__)).make
    if registered:
        entry = gym.envs.registration.EnvSpec("Mine", f"{env.__module__}:make")
        monkeypatch.setitem(gym.registry, env := "Mine", entry)
    nn.init.constant_(models.net.number, 5)
    assert first("reward", partial(gym.make, env) if registered else env) == 5
    assert first("reward", env, models.net, Stamp(7)) == 7


def test_a_policy_that_is_no_torch_module(module):
    mine = module("""
class Agent:
    def __init__(self, number=0): self.net = Stamp(number)
    def __call__(self, obs): return self.net(obs)
    def state_dict(self): return self.net.state_dict()
    def load_state_dict(self, state): self.net.load_state_dict(state)
agent = Agent()
def make(): return paying(lambda: agent.net.number)
""")
    assert first("reward", mine.make, mine.agent, mine.Agent(7)) == 7


def test_networks_that_were_changed_after_their_import(module):
    mine = module("""
cast, lazy, sloped = Stamp(), nn.Sequential(nn.LazyLinear(1)), nn.LeakyReLU(1.0)
left = right = Stamp()
one = torch.ones(1, 1)
def pay():
    size = cast.number.itemsize + sloped.extra["bonus"]
    return size + 10 * lazy(one) - 100 * sloped(-one) + 1000 * (left.number - right.number)
def make(): return paying(pay)
""")
    mine.cast.double()
    mine.lazy(mine.one)
    for weight in mine.lazy.parameters():
        nn.init.ones_(weight)
    mine.sloped, mine.left, mine.right = nn.LeakyReLU(3.0), Stamp(5), Stamp(1)
    mine.sloped.extra = {"bonus": mine.one / 2}
    assert first("reward", mine.make) == 4328.5


def test_what_holds_a_network_that_the_learner_has_replaced_keeps_the_old_one(module):
    mine = module("pool = [best := Stamp(1)]\ndef make(): return paying(lambda: pool[0].number)")
    mine.best = Stamp(7)
    assert first("reward", mine.make, mine.best) == 1


@pytest.mark.cold
def test_a_learner_that_multiprocessing_started_sends_its_scripts_classes(tmp_path, run_python):
    (tmp_path / "sweep.py").write_text("""
import multiprocessing
class Policy:
    def __call__(self, obs): return (obs[:, 0] * 0).long() + 1
def trial():
    import cloudpickle, pipeline as pl
    with pl.Pipeline("CartPole-v1", Policy(), workers=1) as pipe:
        print(next(pipe).tensors()["action"].unique(), cloudpickle.list_registry_pickle_by_value())
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=trial).start()
""")
    assert run_python("sweep.py") == "tensor([1]) set()\n"
