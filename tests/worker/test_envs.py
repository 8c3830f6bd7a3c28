from functools import partial
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv

import pipeline as pl
from pipeline.data.tree import flatten
from tests.helpers import assert_same
from tests.toys import Counter, Stamp, T, Tally

ONE = {"workers": 1, "envs_per_worker": 2, "horizon": 5}
EVERYTHING = spaces.Dict(
    boxes=spaces.Tuple(
        spaces.Box(0, 1, (2,), dtype) for dtype in ("?", "u1", "i2", "u4", "f2", "f8")
    ),
    scalar=spaces.Box(-1, 1, ()),
    start=spaces.Discrete(3, start=-7),
    grid=spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [0, 0]]),
    bits=spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.Dict(deep=spaces.Discrete(2))]),
)


class Echo(gym.Env):
    observation_space = action_space = EVERYTHING
    rewards = (1, np.float64(1), np.array([1]), torch.tensor(1.0), np.array([[True]]))
    flags = (0, np.False_, np.array([False]), torch.tensor(False), np.array([1]))

    def reset(self, *, seed=None, options=None):
        self.t = -1
        return EVERYTHING.sample(), {}

    def step(self, action):
        assert EVERYTHING["start"].contains(action["start"])
        self.t += 1
        return action, self.rewards[self.t], self.flags[self.t], False, {}


@pytest.mark.parametrize("policy", [None, lambda obs: (obs, {"twice": {"a": obs["scalar"] * 2}})])
def test_every_space_passes_through_chunks_enrichers_and_replay(policy):
    def copy(chunk, policy):
        return {"copy": chunk.tensors()["next_obs"]}

    with pl.Pipeline(Echo, policy, enrich=copy, enrichers=1, **ONE) as pipe:
        chunk, buffer = next(pipe), pl.ReplayBuffer(10)
    buffer.add(chunk)
    for rows in (chunk.transitions(), next(chunk.minibatches(10)), buffer.all()):
        assert_same(rows["next_obs"], rows["action"])
        assert_same(rows["copy"], rows["action"])
        assert rows["reward"].tolist() == [1] * 10 and rows["terminated"].sum() == 2
        like = flatten(gym.vector.utils.batch_space(EVERYTHING, 10).sample())
        found = {path: (x.numpy().dtype, x.shape) for path, x in flatten(rows["obs"]).items()}
        assert found == {path: (x.dtype, x.shape) for path, x in like.items()}


def test_tuple_observations():
    with pl.Pipeline("Blackjack-v1", lambda obs: (obs[0] < 17).long(), **ONE) as pipe:
        obs = next(next(pipe).minibatches(8))["obs"]
    assert type(obs) is tuple and [(x.dtype, x.shape) for x in obs] == [(torch.int64, (8,))] * 3


def test_box_actions_are_clipped_for_the_environment_only():
    class Mirror(gym.Env):
        observation_space = action_space = spaces.Box(-1, 1, (2,))

        def reset(self, *, seed=None, options=None):
            return np.zeros(2), {}

        def step(self, action):
            seen, action[:] = action.copy(), 0
            return seen, 0, False, False, {}

    with pl.Pipeline(Mirror, lambda obs: torch.tensor([[5, -0.5]] * 2), **ONE) as pipe:
        rows = next(pipe).transitions()
    assert (rows["action"][0].tolist(), rows["next_obs"][0].tolist()) == ([5, -0.5], [1, -0.5])


class Chatty(Counter):
    def step(self, action):
        *result, _ = super().step(action)
        score = {"score": 2.5} if result[3] else {}
        return *result, {"history": [0] * self.total, "t": self.state[T], **score}


def vector(mode, kind=SyncVectorEnv, wrap=lambda env: env):
    return lambda: kind([lambda: wrap(Chatty(3))] * 2, autoreset_mode=mode)


def copying(env):
    return gym.wrappers.TransformObservation(env, np.copy, None)


ENGINES = {"plain": partial(Chatty, 3), **{mode.name: vector(mode) for mode in AutoresetMode}}
ENGINES["listed info"] = lambda: gym.wrappers.vector.DictInfoToList(ENGINES["SAME_STEP"]())
ENGINES["async"] = vector(AutoresetMode.NEXT_STEP, kind=AsyncVectorEnv)
ENGINES["async same step"] = vector(AutoresetMode.SAME_STEP, AsyncVectorEnv, copying)


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_gives_the_same_transitions(engine):
    """With a recurrent policy, frame stacks, info columns and GAE, across the ends of chunks."""
    options = {"frame_stack": 3, "info": {"t": -1, "score": 0.0}, "enrich": pl.GAE(0.5, 0)}
    with pl.Pipeline(ENGINES[engine], Tally(), **ONE, **options) as pipe:
        chunks, buffer = list(islice(pipe, 5)), pl.ReplayBuffer(11)
        stats = pipe.stats()
        assert pipe.evaluate(episodes=5).steps == 15
        pipe.evaluate(episodes=45, into=(evaluated := pl.ReplayBuffer(200)))
    assert (stats.mean_length, stats.mean_return) == (3, 3)
    assert stats.steps == (38 if engine in ("NEXT_STEP", "async") else 50)

    def check(rows):
        t = rows["obs"][:, -1, T]
        stacks = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]
        assert rows["obs"][..., T].tolist() == [stacks[i] for i in t]
        assert rows["next_obs"][..., T].tolist() == [stacks[i + 1] for i in t]
        assert_same(rows["truncated"], t == 2)
        assert_same((rows["t"], rows["score"]), (t + 1, (t == 2).double() * 2.5))
        assert_same((rows["state"]["count"], rows["next_state"]["count"]), (t + 10.0, t + 11.0))
        assert rows["state"]["pair"][0].dtype == torch.float16
        assert_same(rows["value_target"], 1 + 0.5 * (t + 11.0))
        return t[::2].tolist()

    check(evaluated.all())
    assert evaluated.all()["t"].tolist() == [1, 2, 3] * 45
    times = []
    for chunk in chunks:
        times += check(chunk.transitions())
        buffer.add(chunk)
        check(buffer.all())
        assert not chunk.tensors()["advantage"][~chunk.tensors()["valid"]].any()
    assert times == [i % 3 for i in range(len(times))]


def test_frame_stack_equals_gymnasiums_wrapper():
    def run(env, **options):
        def policy(obs):
            return obs[:, 0, 2] > 0, {"seen": obs}

        with pl.Pipeline(env, policy, workers=1, envs_per_worker=3, horizon=2, **options) as pipe:
            return [chunk.tensors() for chunk in islice(pipe, 40)]

    wrapped = run(lambda: gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 4))
    assert_same(tuple(run("CartPole-v1", frame_stack=4)), tuple(wrapped))
    assert any(rows["terminated"].any() for rows in wrapped)


class Party(ParallelEnv):
    """ann leaves after 2 steps and bob after 5. cat joins after 1, and leaves after 4."""

    possible_agents = ["ann", "bob", "cat"]
    metadata = {}

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,), np.int64)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["bob", "ann"]
        return dict.fromkeys(self.agents, np.array([0])), {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.t += 1
        seen = self.agents + ["cat"] * (self.t == 1)
        over = {name: self.t == {"ann": 2, "bob": 5, "cat": 4}[name] for name in seen}
        self.agents = [name for name in seen if not over[name]]
        obs, reward, truncated = (dict.fromkeys(seen, x) for x in (np.array([self.t]), 1, False))
        return obs, reward, over, truncated, {}


def test_agents_leave_and_join():
    with pl.Pipeline(Party, Stamp(), enrich=pl.GAE(1, 1), **ONE) as pipe:
        first, second = (chunk.tensors() for chunk in islice(pipe, 2))
        played = pipe.evaluate(episodes=3, into=(buffer := pl.ReplayBuffer(40, gamma=1, n_step=9)))
        assert pipe.stats().steps == 40
    records = [(record.env, record.length) for record in played.records]
    assert records == [(0, 2), (2, 3), (1, 5)] * 2 + [(3, 2), (5, 3), (4, 5)]
    assert buffer.all()["reward"].tolist() == [2, 5, 1, 4, 3, 3, 2, 2, 1, 1] * 3
    assert_same(buffer.all()["advantage"], buffer.all()["reward"])
    assert_same(first, second)
    assert first["valid"].T.tolist() == [[1, 1, 0, 0, 0], [1, 1, 1, 1, 1], [0, 1, 1, 1, 0]] * 2
    assert first["advantage"].T.tolist() == [[2, 1, 0, 0, 0], [5, 4, 3, 2, 1], [0, 3, 2, 1, 0]] * 2
    assert first["next_obs"][first["terminated"]].flatten().tolist() == [2, 2, 4, 4, 5, 5]


@pytest.mark.parametrize("wrapped", [False, True])
def test_envpool_is_seeded_apart_in_each_worker_and_repeatably(wrapped, tmp_path):
    envpool = pytest.importorskip("envpool")

    def make():
        if not wrapped:
            return envpool.make_gymnasium("CartPole-v1", num_envs=3)
        pool = envpool.make_gymnasium(
            "CartPole-v1", num_envs=3, seed=[1, 2, 3], render_mode="rgb_array"
        )
        return gym.wrappers.vector.TransformReward(gym.vector.VectorWrapper(pool), np.negative)

    def starts(video=None):
        with pl.Pipeline(make, horizon=99) as pipe:
            rollout = next(pipe.rollouts())
            pipe.evaluate(episodes=1, into=(played := pl.ReplayBuffer(500)), video=video)
        rows = rollout.transitions()
        assert rows["terminated"].any() and (rows["reward"] == 1 - 2 * wrapped).all()
        return torch.cat([rollout.tensors()["obs"][0], played.all()["obs"][:1]])

    first = starts(tmp_path / "a.mp4" if wrapped else None)
    assert len(first.unique(dim=0)) == 7 and torch.equal(first, starts())


@pytest.mark.parametrize("engine", ["envpool", "ale_py"])
def test_an_asynchronous_engine_is_refused(engine):
    def make():
        if engine == "ale_py":
            return __import__(engine).AtariVectorEnv("pong", 2, batch_size=1)
        return __import__(engine).make_gymnasium("CartPole-v1", num_envs=2, batch_size=1)

    pytest.importorskip(engine)
    with pl.Pipeline(make, workers=1) as pipe, pytest.raises(pl.WorkerError, match="batch_size"):
        next(pipe)


def test_a_misspelt_info_key_gets_one_warning(run_python):
    said = run_python(
        "-c",
        "import gymnasium as gym, pipeline as pl\n"
        "for env in 'FrozenLake-v1', lambda: gym.make_vec('FrozenLake-v1', 2):\n"
        "    with pl.Pipeline(env, info={'probs': 0.0, 'rare': 0}, horizon=4) as pipe:\n"
        "        pipe.collect(episodes=20), pipe.evaluate()\n",
    )
    assert said.splitlines() == ["No step's info has had 'probs' yet. Did you mean 'prob'?"] * 2


@pytest.mark.parametrize(
    ("wrap", "count"),
    [(gym.Wrapper, 2), (lambda env: env, 1), (lambda env: SyncVectorEnv([lambda: env] * 2), 1)],
    ids=["wrapped", "evaluated", "vector"],
)
def test_one_environment_cannot_stand_for_several(wrap, count):
    make = partial(wrap, Counter())
    with (
        pl.Pipeline(make, workers=1, envs_per_worker=count) as pipe,
        pytest.raises(pl.WorkerError, match="a new"),
    ):
        next(pipe), pipe.evaluate(episodes=1)


@pytest.mark.parametrize("depth", [0, 1])
def test_a_step_that_is_patched_onto_gymnasiums_own_wrappers_is_called(depth):
    def make():
        env = gym.make("CartPole-v1")
        layer = env.env if depth else env
        step = layer.step
        layer.step = lambda action: (step(action)[0], -3, False, False, {})
        return env

    with pl.Pipeline(make, **ONE) as pipe:
        assert next(pipe).tensors()["reward"].unique() == -3


def test_an_lstms_layers_are_not_taken_for_as_many_environments():
    policy = type("Layered", (Tally,), {"initial_state": lambda _, n: torch.zeros(2, n, 3)})()
    with pl.Pipeline(Counter, policy, **ONE) as pipe, pytest.raises(pl.WorkerError, match="axis"):
        next(pipe)


def test_a_time_limit_can_be_changed_while_running():
    def make():
        env = gym.wrappers.TimeLimit(Counter(99), 3)
        env.env.configure = lambda limit: setattr(env, "_max_episode_steps", limit)
        return env

    with pl.Pipeline(make, prefetch=0, **ONE) as pipe:
        next(pipe)
        pipe.publish(limit=7)
        pipe.collect(steps=30)
        assert [episode.length for episode in pipe.stats().records[::2]] == [3, 7, 7]
        assert pipe.evaluate(episodes=1, limit=9).mean_length == 9


def test_native_atari_in_both_its_modes():
    def run(mode):
        def make():
            import ale_py

            options = {"stack_num": 1, "max_num_frames_per_episode": 40, "noop_max": 0}
            return ale_py.AtariVectorEnv("pong", 2, autoreset_mode=mode, **options)

        with pl.Pipeline(make, Stamp(), workers=1, horizon=40) as pipe:
            rows = next(pipe).transitions()
        assert rows["truncated"][:40].sum() >= 2
        return {name: column[:40] for name, column in rows.items()}

    assert_same(run(AutoresetMode.NEXT_STEP), run(AutoresetMode.SAME_STEP))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_lost_life_may_end_an_atari_episode_only_with_a_reset(mode):
    def rows(option):
        def make():
            import ale_py

            return ale_py.AtariVectorEnv("breakout", 1, autoreset_mode=mode, **{option: True})

        with pl.Pipeline(make, Stamp(1), workers=1, horizon=60, info={"lives": -1}) as pipe:
            return next(pipe).transitions()

    ended = rows("episodic_life")
    last = 4 if mode is AutoresetMode.NEXT_STEP else -1
    assert set(ended["lives"][ended["terminated"]].tolist()) == {last}
    with pytest.raises(pl.WorkerError, match="life_loss_info"):
        rows("life_loss_info")


def test_settings_reach_a_pettingzoo_env_inside_its_conversion():
    def make():
        from mpe2.simple_spread.simple_spread import raw_env
        from pettingzoo.utils import aec_to_parallel

        env = raw_env()
        env.configure = lambda cycles: setattr(env, "max_cycles", cycles)
        return aec_to_parallel(env)

    with pl.Pipeline(make, **ONE) as pipe:
        assert pipe.evaluate(episodes=1, cycles=5).mean_length == 5


class Wrong(Counter):
    def __init__(self, obs):
        super().__init__()
        self.obs = obs

    def step(self, action):
        return self.obs if pl.context().env_index else self.state, 0, False, False, {}


class Vast(Counter):
    def __init__(self):
        self.observation_space = spaces.Discrete(2)

    def reset(self, **_):
        return 2**63, {}


class Wordy(Counter):
    def __init__(self):
        self.observation_space = spaces.Dict(mission=spaces.Text(5))


@pytest.mark.parametrize(
    ("env", "policy", "message"),
    [
        (
            partial(Wrong, np.zeros(1)),
            None,
            r"worker 0, env 1: .*obs has shape \(1,\), but its space says \(4,\)",
        ),
        (partial(Wrong, np.full(4, 0.5)), None, "obs holds 0.5, but its space says int64"),
        (Vast, None, f"obs holds {2**63}, but its space says int64"),
        (Wordy, None, r'obs\["mission"\] has the space Text'),
        (Counter, lambda obs: obs[:, :1], r"policy's action has shape \(2, 1\), .* says \(2,\)"),
        (Counter, lambda obs: obs[:, 0] - 1, r"from -1 to 0, which is outside Discrete\(1000\)"),
        (Counter, lambda obs: (obs[:, 0], {"reward": obs}), "'reward', but that name is taken"),
        (Counter, lambda obs: (obs[:, 0], {"v": obs[0]}), "first axis must be the batch of 2"),
        (lambda: 42, None, "env returned"),
        (vector(AutoresetMode.SAME_STEP, AsyncVectorEnv), None, "changes the array that step"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_cause(env, policy, message):
    with pl.Pipeline(env, policy, **ONE) as pipe, pytest.raises(pl.WorkerError, match=message):
        next(pipe)


@pytest.mark.parametrize(
    ("name", "policy"), [("state", Tally()), ("v", lambda obs: (obs[:, 0], {"v": obs}))]
)
def test_info_cannot_overwrite_the_policys_columns(name, policy):
    with (
        pl.Pipeline(Counter, policy, info={name: 0}) as pipe,
        pytest.raises(pl.WorkerError, match="is taken"),
    ):
        next(pipe)


@pytest.mark.parametrize("nested", [False, True])
def test_vector_observations_may_come_in_any_form_that_fits(nested):
    row, box = np.array([1.5, -2], "f4"), spaces.Box(-9, 9, (2,))
    forms = [row, row.astype("f8"), row.repeat(2)[::2], row.tolist(), torch.tensor(row), row[None]]

    def wrap(x, n):
        return {"n": n, "x": x} if nested else x

    class Fickle(gym.Env):
        action_space = spaces.Discrete(9)
        observation_space = spaces.Dict(n=action_space, x=box) if nested else box

        def reset(self, *, seed=None, options=None):
            self.forms = enumerate(forms)
            return wrap(row, 0), {}

        def step(self, action):
            n, x = next(self.forms)
            return wrap(x, n), 0.0, False, False, {}

    with pl.Pipeline(Fickle, **ONE) as pipe:
        expected = wrap(np.tile(row, (10, 1)), np.arange(5).repeat(2))
        assert_same(next(pipe).transitions()["next_obs"], expected)
        name = r'obs\["x"\]' if nested else "obs"
        with pytest.raises(pl.WorkerError, match=rf"{name} has shape \(1, 2\)"):
            next(pipe)


def test_without_a_policy_no_action_comes_twice():
    class Wide(Counter):
        action_space = spaces.Box(-1, 1, (300,))

    with pl.Pipeline(Wide, envs_per_worker=2, horizon=20) as pipe:
        actions = next(pipe.rollouts()).transitions()["action"]
    assert len(actions.unique(dim=0)) == 80 and actions.abs().max() <= 1
