"""Workers import users' modules again, and must get the networks that the learner has in them."""

import importlib.util
import os
import signal
import sys
from argparse import Namespace
from functools import partial
from itertools import count
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from torch import nn

import pipeline as pl
from tests.toys import SMALL, Counter, Stamp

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
    size = cast.number.itemsize + sloped.extra
    return size + 10 * lazy(one) - 100 * sloped(-one) + 1000 * (left.number - right.number)
def make(): return paying(pay)
""")
    mine.cast.double()
    mine.lazy(mine.one)
    for weight in mine.lazy.parameters():
        nn.init.ones_(weight)
    mine.sloped, mine.left, mine.right = nn.LeakyReLU(3.0), Stamp(5), Stamp(1)
    mine.sloped.extra = mine.one / 2
    assert first("reward", mine.make) == 4328.5


def test_a_networks_working_state_stays_its_own(module):
    mine = module("""
class World(Stamp):
    calls = 0
    def forward(self): self.calls += 1; return self.number + self.calls
world = World()
def make(): return paying(world().clone)
""")
    nn.init.constant_(mine.world.number, 10)
    mine.world()
    assert first("reward", mine.make) == 11


def test_what_holds_a_network_that_the_learner_has_replaced_keeps_the_old_one(module):
    mine = module("pool = [best := Stamp(1)]\ndef make(): return paying(lambda: pool[0].number)")
    mine.best = Stamp(7)
    assert first("reward", mine.make, mine.best) == 1


@pytest.mark.cold
def test_a_spawned_learners_classes_and_a_fixed_hash_seed(tmp_path, run_python, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (tmp_path / "sweep.py").write_text("""
import multiprocessing, sys
class Policy:
    def __call__(self, obs): return (obs[:, 0] * 0).long() + 1 - sys.flags.hash_randomization
def trial():
    import cloudpickle, pipeline as pl
    with pl.Pipeline("CartPole-v1", Policy(), workers=1) as pipe:
        print(next(pipe).tensors()["action"].unique(), cloudpickle.list_registry_pickle_by_value())
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=trial).start()
""")
    assert run_python("sweep.py") == "tensor([1]) set()\n"


def test_configuration_that_was_set_after_its_import(module):
    config = module("""
import dataclasses
@dataclasses.dataclass
class Options: scale: float = 0
options, passed, table = Options(), Options(), {7: 0}
bonus, unset, args = 0, None, None
""")
    mine = module(f"""
import {config.__name__} as config
from {config.__name__} import options, passed, table
class Game:
    level = 0
    def __init__(self, given=passed): self.bonus, self.given = config.bonus, given
    def pay(self):
        total = options.scale + self.given.scale + table[7] + self.bonus + self.level
        return total + config.unset + config.args.sizes['n']
def make(): return paying(Game().pay)
""")
    config.options.scale, config.passed.scale, config.table[7] = 1, 10, 100
    config.bonus, mine.Game.level, config.unset = 1000, 10_000, torch.tensor(100_000)
    config.args = Namespace(sizes={"n": 1_000_000})
    assert first("reward", mine.make) == 1_111_111


def test_what_says_that_a_process_has_been_set_up_is_not_sent(module):
    mine = module(
        f"import os\nLEARNER = {os.getpid()}"
        + """
class Engine:
    count = 0
    def __init__(self): self.started = False
    def start(self): started, self.started = self.started, True; return started
ready = False
loaded = []
cache, engine, flags = {}, Engine(), {'up': False}
tally = {'n': 0}
class Mean:
    def __init__(self): self.count = 0
    def __call__(self): self.count += 1; return self.count - 1
mean = Mean()
if os.getpid() == LEARNER: drawn = True
else: drawn = False
def mark(given): given['up'] = True
def make():
    global ready
    tally['n'] += 1
    stale = tally['n'] - 1 + mean() + drawn
    stale += flags['up'] + ready + len(loaded) + len(cache) + engine.start() + Engine.count
    ready, cache[f'a{ready}'] = True, 1
    loaded.append(mark(flags))
    Engine.count += 1
    return paying(lambda: torch.tensor(stale))
"""
    )
    mine.make()
    assert first("reward", mine.make) == 0


def test_what_an_import_computes_stays_and_is_named_if_it_differs(module, capfd):
    mine = module("""
import os
pid = _quiet = os.getpid()
def make(): return paying(lambda: torch.tensor(pid == _quiet == os.getpid()))
""")
    assert first("reward", mine.make) == 1
    assert f"their own {mine.__name__}.pid, and" in capfd.readouterr().err


def test_workers_keep_the_learners_code_until_it_reloads_a_file(module):
    mine = module("def make(): return paying(lambda: torch.tensor(1))")
    with pl.Pipeline(mine.make, workers=1, prefetch=0, **SMALL) as pipe:
        next(pipe)
        Path(mine.__file__).write_text(PREAMBLE + "def make(): return paying(Stamp(20).number.abs)")
        os.kill(pipe.stats().worker_pids[0], signal.SIGKILL)
        assert next(pipe).tensors()["reward"].unique() == 1
    assert first("reward", mine.make) == 1
    assert first("reward", importlib.reload(mine).make) == 20


def test_a_file_that_was_loaded_by_its_path_is_not_confused_with_another(module, tmp_path):
    name = module("def make(): return paying(lambda: torch.tensor(1))").__name__
    (file := tmp_path / "hard.py").write_text(
        PREAMBLE + "def make(): return paying(Stamp(2).number.abs)"
    )
    spec = importlib.util.spec_from_file_location(name, file)
    sys.modules[name] = hard = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(hard)
    assert first("reward", hard.make) == 2


def test_a_module_that_starts_a_run_when_imported_is_refused(module):
    with pytest.raises(pl.WorkerError, match=r"import mine_\d+, which starts a Pipeline"):
        module("""
import pipeline as pl
class Mine(Counter): pass
with pl.Pipeline(Mine, workers=1, max_restarts=0) as pipe: next(pipe)
""")


def test_a_trainers_stream_and_buffer_stay_behind():
    class Trainer:
        def make(self):
            with pytest.raises(AttributeError, match="ReplayBuffer stays with the learner"):
                self.buffer.clear()
            return Counter()

    trainer = Trainer()
    trainer.buffer = pl.ReplayBuffer(9)
    with pl.Pipeline(Counter, workers=1) as trainer.pipe:
        assert first("reward", trainer.make) == 1
