import os
import signal
from functools import partial

import gymnasium as gym
import imageio.v2 as imageio
import pytest

import pipeline as pl
from tests.helpers import eventually
from tests.toys import ENV, LIFE, SMALL, Counter, Stamp, T, Trail


class Paid(Counter):
    """Episodes last 1 step in env 0 and 10 elsewhere, and pay the action."""

    def __init__(self):
        super().__init__(10 if pl.context().env_index else 1)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, action * pl.context().evaluating, *rest


@pytest.mark.parametrize(("workers", "envs"), [(1, 2), (2, 1)])
def test_short_episodes_are_not_favoured(workers, envs):
    sizes = {"workers": workers, "envs_per_worker": envs, "horizon": 4}
    with pl.Pipeline(Paid, Stamp(1), prefetch=0, **sizes) as pipe:
        trail = Trail()
        trail.check(next(pipe))
        stats = pipe.evaluate(episodes=10)
        assert (stats.episodes, stats.steps) == (10, 55)
        assert (stats.mean_length, stats.mean_return) == (5.5, 5.5)
        assert pipe.evaluate(episodes=1).episodes == 1
        assert trail.check(next(pipe)).index == 1
        assert pipe.stats().steps == 8 * envs


def test_a_population_fills_one_buffer_with_fresh_whole_episodes():
    with pl.Pipeline(Paid, Stamp(), enrich=pl.GAE(), enrichers=1, **SMALL) as pipe:
        buffer = pl.ReplayBuffer(1000, n_step=50, gamma=1)
        buffer.add(next(pipe))
        results = pipe.evaluate([Stamp(n) for n in (1, 2, 3)], episodes=5, into=buffer)
        results.append(pipe.evaluate(Stamp(4), episodes=5, into=buffer))
        assert pipe.evaluate([]) == []
        with pytest.raises(TypeError, match="never code"):
            pipe.evaluate(lambda obs: obs)
    rows = buffer.all()
    for n, stats in enumerate(results, 1):
        assert sorted(record.length for record in stats.records) == [1, 1, 10, 10, 10]
        assert stats.ids == range(8 + 32 * (n - 1), 8 + 32 * n)
        assert buffer.total_reward(stats.ids) == 32 * n
        assert rows["reward"][stats.ids].max() == 10 * n
        assert rows["obs"][stats.ids, ENV].unique().tolist() == [0, 1, 2, 3]
    assert len(rows["obs"][:, LIFE].unique()) == 2 + 4 + 4  # a population meets the same episodes


def test_a_policys_rows_enter_the_buffer_before_the_last_policy_has_played(tmp_path):
    def note(env):
        if env.total == 0:
            (tmp_path / str(len(list(tmp_path.iterdir())))).touch()

    class Watching(pl.ReplayBuffer):
        def add(self, chunk):
            begun.append(len(list(tmp_path.iterdir())))
            return super().add(chunk)

    begun = []
    with pl.Pipeline(lambda: Counter(3, note), Stamp(), workers=1) as pipe:
        pipe.evaluate([Stamp()] * 6, episodes=1, into=Watching(99))
    assert len(begun) == 6 and all(count <= i + 2 for i, count in enumerate(begun))


def test_a_long_episode_costs_the_other_environments_no_steps_and_no_rows():
    def make():
        length = 3 if pl.context().env_index else 128

        def check(env):
            assert env.total < length

        return Counter(length, check)

    def size(chunk, policy):
        valid = chunk.tensors(columns=["valid"])["valid"]
        return {"rows": valid * valid.numel()}

    with pl.Pipeline(make, enrich=size, workers=1) as pipe:
        stats = pipe.evaluate(episodes=8, into=(buffer := pl.ReplayBuffer(999)))
    assert [(r.env, r.length) for r in stats.records] == list(enumerate([128] + [3] * 7))
    assert buffer.all()["rows"].tolist() == [149] * 149
    assert buffer.all()["next_obs"][:, T].tolist() == [*range(1, 129), *[1, 2, 3] * 7]


def test_settings_reach_every_wrapper_and_an_evaluations_do_not_stay_in_what_is_shared():
    shared = {}

    class Inner(Counter):
        def configure(self, level):
            shared["level"] = level

        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, shared["level"], *rest

    class Outer(gym.RewardWrapper):
        def configure(self, level):
            self.level = level

        def reward(self, reward):
            return 10 * self.level + reward

    with pl.Pipeline(lambda: Outer(Inner(1)), workers=1, prefetch=0, **SMALL) as pipe:
        pipe.publish(level=2)
        for _ in range(2):
            assert next(pipe).tensors()["reward"].unique() == 22
            assert pipe.evaluate(episodes=1, level=9).mean_return == 99


def test_an_evaluation_outlives_a_worker(tmp_path):
    def die_once(env):
        if env.total == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    with pl.Pipeline(lambda: Counter(on_step=die_once)) as pipe:
        assert pipe.evaluate(episodes=7).steps == 35
        eventually(lambda: pipe.stats().restarts)  # the other worker may finish the job first


def test_video(tmp_path):
    with pl.Pipeline("CartPole-v1", Stamp(), workers=1, envs_per_worker=1) as pipe:
        with pytest.raises(ValueError, match=r".mp4 or a .gif"):
            pipe.evaluate(video=tmp_path / "a.txt")
        stats = pipe.evaluate(episodes=2, video=tmp_path / "new" / "a.mp4")
        played = pipe.evaluate([Stamp(0), Stamp(1)], episodes=1, video=tmp_path / "b.gif")
    assert (tmp_path / "b-0.gif").read_bytes().startswith(b"GIF")
    assert len(imageio.mimread(tmp_path / "b-0.gif")) == played[0].steps
    frames = imageio.mimread(tmp_path / "new" / "a.mp4")
    assert (len(frames), frames[0].shape) == (stats.steps, (400, 600, 3))
    assert (tmp_path / "b-0.gif").read_bytes() != (tmp_path / "b-1.gif").read_bytes()


@pytest.mark.parametrize("env", [Counter, partial(gym.make, "CartPole-v1")], ids=["none", "unset"])
def test_a_video_of_an_environment_without_pictures_leaves_the_stream_usable(env, tmp_path):
    with pl.Pipeline(env, Stamp(), **SMALL) as pipe:
        with pytest.raises(ValueError, match="render_mode"):
            pipe.evaluate([None, None], episodes=2, video=tmp_path / "a.gif")
        assert next(pipe).index == 0 and pipe.evaluate(episodes=3).episodes == 3
    assert not list(tmp_path.iterdir())


def test_evaluation_has_its_own_copy_of_a_callable():
    class Counting:
        calls = 0

        def __call__(self, obs):
            self.calls += 1
            return [self.calls]

    sizes = {"workers": 1, "envs_per_worker": 1, "horizon": 1}
    with pl.Pipeline(Counter, Counting(), prefetch=0, **sizes) as pipe:
        next(pipe)
        pipe.evaluate(episodes=2)
        assert next(pipe).tensors()["action"].item() == 2


def test_a_method_can_be_the_policy_but_other_code_cannot_stand_in():
    class Agent(Stamp):
        def act(self, obs):
            return self(obs) + 100 * self.training

    with pl.Pipeline(Paid, Agent(1).act, enrich=pl.GAE(), workers=1) as pipe:
        pipe.publish(Agent(2))
        assert next(pipe).tensors()["action"].unique() == 2
        assert pipe.evaluate(Agent(3).act, episodes=1).mean_return == 3
        with pytest.raises(TypeError, match="Stamp cannot stand in for the run's own Agent"):
            pipe.evaluate(Stamp())
