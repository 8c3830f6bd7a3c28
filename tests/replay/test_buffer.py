from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import pipeline as pl
from tests.helpers import assert_same, episode

EXACT = partial(pl.Prioritized, alpha=1, eps=0)


def total_mass(buffer):
    return buffer._store.tree.total


def test_the_last_observation_survives_a_reset(device):
    buffer = pl.ReplayBuffer(10, device)
    first = episode([0, 0, 0], "truncated")
    assert buffer.add(first) == range(3)
    assert buffer.add(episode([0], start=100, after=first)) == range(3, 4)
    rows = buffer.all()
    assert rows["next_obs"].tolist() == [1, 2, 3, 101]
    assert [rows[name].dtype for name in ("discount", "id")] == [torch.float32, torch.int64]


@pytest.mark.parametrize(
    ("end", "discounts"), [("terminated", [0, 0, 0]), ("truncated", [0.125, 0.25, 0.5])]
)
def test_n_step_at_an_end(end, discounts, device):
    buffer, first = pl.ReplayBuffer(10, device, gamma=0.5, n_step=3), episode([1])
    buffer.add(first)
    assert buffer.all()["discount"].tolist() == [0.5]
    buffer.add(episode([2, 4], end, start=1, after=first))
    assert buffer.all()["reward"].tolist() == [3, 4, 4]
    assert buffer.all()["discount"].tolist() == discounts


def test_chunks_that_nothing_continues_are_forgotten_with_their_rows():
    buffer = pl.ReplayBuffer(10)
    for _ in range(100):
        buffer.add(episode([1, 1]))
    assert len(buffer._store._open) == 5


def test_n_step_never_crosses_environments():
    buffer, chunk, zeros = pl.ReplayBuffer(99, gamma=0.5, n_step=3), None, np.zeros((2, 2))
    same = dict.fromkeys(["obs", "next_obs", "action", "terminated", "truncated"], zeros)
    for _ in range(5):
        buffer.add(chunk := pl.Chunk.from_arrays(reward=[[1, 100]] * 2, after=chunk, **same))
    assert buffer.all()["reward"][:-4].tolist() == [1.75, 175] * 8


def test_rows_that_do_not_follow_are_not_linked():
    buffer, first = pl.ReplayBuffer(10, gamma=1, n_step=9), episode([1, 1])
    second = episode([1], start=50, after=first)
    for chunk in (first, second, episode([1], start=51)):
        buffer.add(chunk)
    assert buffer.all()["reward"].tolist() == [2, 1, 1, 1]


@pytest.mark.parametrize("read_every", [1, 7, 1000])
def test_single_steps_give_what_chunks_give(read_every, device):
    env, rng = gym.make("CartPole-v1", max_episode_steps=15), np.random.default_rng(0)
    by_step, by_chunk = (pl.ReplayBuffer(400, device, n_step=3, priority=EXACT()) for _ in range(2))
    obs, steps = env.reset(seed=0)[0], []
    for i in range(600):
        after, reward, terminated, truncated, _ = env.step(action := int(rng.integers(2)))
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": after}
        steps.append(step | {"terminated": terminated, "truncated": truncated, "priority": 1.0 + i})
        assert by_step.add_step(**steps[-1]) == range(i, i + 1)
        obs = env.reset()[0] if terminated or truncated or i % 50 == 0 else after
        if i % read_every == 0:
            assert len(by_step) == min(400, i + 1)
    columns = {name: np.array([step[name] for step in steps])[:, None] for name in steps[0]}
    by_chunk.add(pl.Chunk.from_arrays(**columns))
    assert_same(by_step.all(), by_chunk.all())
    assert by_step.priorities([599]).tolist() == [600]


def test_a_late_priority_is_ignored(device):
    buffer = pl.ReplayBuffer(4, device, priority=EXACT())
    buffer.add(episode([0] * 4))
    old = buffer.sample(1)["id"]
    buffer.add(episode([0] * 4))
    buffer.update_priorities(old, [1000])
    buffer.add(episode([0]))
    assert total_mass(buffer) == 4
    for call in (buffer.priorities, buffer.total_reward, buffer.repeat):
        with pytest.raises(LookupError, match="has been evicted"):
            call(old)
    with pytest.raises(LookupError, match="9 was never given out"):
        buffer.update_priorities([8, 9], [5, 5])
    assert total_mass(buffer) == 4


def test_the_total_does_not_drift():
    buffer, rng = pl.ReplayBuffer(16, priority=EXACT()), np.random.default_rng(0)
    buffer.add(episode([0] * 10))
    for _ in range(10_000):
        buffer.update_priorities(rng.integers(10, size=10), 10 ** rng.uniform(-6, 6, 10))
    buffer.update_priorities(range(10), np.ones(10))
    assert total_mass(buffer) == 10
    assert buffer.sample(100_000)["id"].bincount().tolist() == [10_000] * 10


@pytest.mark.parametrize(("bad", "name"), [(np.nan, "NaN"), (np.inf, "inf"), (-1, "-1")])
def test_a_bad_priority_changes_nothing(bad, name):
    buffer = pl.ReplayBuffer(3, priority=pl.Prioritized())
    buffer.add(episode([1, 2, 3], priority=[0.0] * 3))
    with pytest.raises(ValueError, match=name):
        buffer.update_priorities([0, 1], [5, bad])
    with pytest.raises(ValueError, match=name):
        buffer.add(episode([7, 7], priority=[1.0, bad]))
    assert buffer.sample(300)["reward"].long().bincount().tolist() == [0, 100, 100, 100]


@pytest.mark.parametrize("capacity", [3, 5, 1000])
def test_draws_follow_the_priorities_at_any_capacity(capacity):
    buffer = pl.ReplayBuffer(capacity, priority=EXACT(beta=0))
    buffer.add(episode([0] * 3, priority=[1, 2, 5]))
    singles = torch.cat([buffer.sample(1)["id"] for _ in range(4000)])
    assert (singles.bincount() / 4000).tolist() == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.025)
    buffer.beta = 1
    assert buffer.sample(8)["weight"].tolist() == pytest.approx([1, 0.5, 0.5, *[0.2] * 5])
    with pytest.raises(AttributeError, match="only beta"):
        buffer.priority.alpha = 0.5


def test_uniform_draws_are_uniform_and_seeded():
    buffers = [pl.ReplayBuffer(7, seed=seed) for seed in (1, 1, 2)]
    draws = [buffer.add(episode([0] * 12)) and buffer.sample(70_000)["id"] for buffer in buffers]
    assert draws[0].bincount().tolist() == pytest.approx([0] * 5 + [10_000] * 7, abs=400)
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])


def test_windows_after_a_wrap(device):
    buffer = pl.ReplayBuffer(10, device, window=(1, 2))
    for start in (0, 100):
        buffer.add(episode([0] * 7, "terminated", start))
    rows = buffer.all()
    windows = [[4, 5, 6, 0], [4, 5, 6, 0], [5, 6, 0, 0], [100, 101, 102, 0]]
    assert rows["obs"][:4].tolist() == windows
    assert rows["mask"][:4].sum(1).tolist() == [3, 3, 2, 3]
    assert rows["anchor"][:4].tolist() == [0, 1, 1, 0]


class Screen(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((84, 84), np.uint8), {}

    def step(self, action):
        self.t += 1
        return np.full((84, 84), self.t % 256, np.uint8), 0, self.t == 700, False, {}


def test_each_frame_is_stored_once(device):
    buffer = pl.ReplayBuffer(10_000, device)
    with pl.Pipeline(Screen, frame_stack=4) as pipe:
        pipe.collect(steps=25_000, into=buffer)
    assert 70e6 < buffer.nbytes < 80e6
    batch = buffer.sample(32)
    assert batch["obs"].shape == (32, 4, 84, 84)
    assert torch.equal(batch["obs"][:, 1:], batch["next_obs"][:, :-1])


def test_memory_stays_near_the_raw_columns():
    rows, buffer = 2**16, pl.ReplayBuffer(2**16, priority=pl.Prioritized())
    obs, flags = np.zeros((rows // 64, 64, 17), "f4"), np.zeros((rows // 64, 64), bool)
    flags[::200] = True
    same = dict.fromkeys(["reward", "terminated", "truncated"], flags)
    for _ in range(3):
        buffer.add(pl.Chunk.from_arrays(obs=obs, next_obs=obs, action=obs[..., :6], **same))
    assert buffer.nbytes <= rows * (1.1 * (68 + 24 + 4 + 2) + 48)


@pytest.mark.filterwarnings("error")
def test_batches_are_yours_to_keep_and_to_edit(device):
    buffer = pl.ReplayBuffer(4)
    buffer.add(episode([1, 2, 3, 4]))
    kept, edited = buffer.all(device), buffer.all(device)
    for column in edited.values():
        column.zero_()
    assert_same(buffer.all(), kept)
    buffer.add(episode([9] * 4))
    assert buffer.sample(4, device)["reward"].device.type == device
    assert kept["reward"].tolist() == [1, 2, 3, 4]


def test_what_cannot_work_is_refused_and_changes_nothing():
    buffer = pl.ReplayBuffer(10**8)
    with pytest.raises(ValueError, match="the buffer is empty"):
        buffer.sample(1)
    scalars = dict.fromkeys(["action", "reward", "terminated", "truncated"], 0)
    huge = dict.fromkeys(["obs", "next_obs"], np.zeros(10**5)) | scalars
    with pytest.raises(MemoryError, match=r"needs 80,00\d.\d GB .* GB is free"):
        buffer.add_step(**huge)
    with pytest.raises(MemoryError, match="GB is free"):
        pl.ReplayBuffer(10**13)
    with pytest.raises(ValueError, match="'discount' of their own"):
        buffer.add(episode([1], discount=[1]))
    buffer.add(episode([1]))
    with pytest.raises(ValueError, match=r"extra is int64\[\], but in the buffer it is missing"):
        buffer.add(episode([1], extra=[1]))
    with pytest.raises(ValueError, match=r"obs has shape \(100000,\), but the buffer says \(\)"):
        buffer.add_step(**huge)
    with pytest.raises(ValueError, match="draws uniformly"):
        buffer.update_priorities([0], [1])
    assert buffer.ids == range(1)
    buffer.clear()
    assert (len(buffer), buffer.add(episode([1]))) == (0, range(1, 2))


@pytest.mark.cuda
def test_sampling_does_not_synchronize_cuda():
    buffer = pl.ReplayBuffer(100, "cuda", priority=pl.Prioritized(), n_step=3)
    buffer.add(episode([1] * 50))
    torch.cuda.set_sync_debug_mode("error")
    try:
        buffer.add(episode([1] * 70))
        batch = buffer.sample(16)
        buffer.update_priorities(batch["id"], batch["reward"] * 0 + 7)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (buffer.priorities(batch["id"]) == 7).all()


@pytest.mark.cuda
def test_samples_queue_up_behind_cuda_work():
    buffer = pl.ReplayBuffer(100, "cuda")
    buffer.add(episode([1] * 50))
    for cycles in (1, 2 * 10**9):  # first so that torch has the memory
        torch.cuda._sleep(cycles)
        free = torch.cuda.current_stream().record_event()
        for _ in range(50):
            buffer.sample(256)
    assert not free.query()


def test_a_very_large_batch_of_odd_sized_rows_is_exact():
    obs = np.random.default_rng(0).integers(256, size=(9, 1, 1031), dtype=np.uint8)
    same = dict.fromkeys(["action", "reward", "terminated", "truncated"], np.zeros((8, 1)))
    buffer = pl.ReplayBuffer(8)
    buffer.add(pl.Chunk.from_arrays(obs=obs[:-1], next_obs=obs[1:], **same))
    batch = buffer.sample(9000)
    assert_same((batch["obs"], batch["next_obs"]), (obs[batch["id"], 0], obs[batch["id"] + 1, 0]))


def test_a_steps_flag_is_read_inside_its_list():
    buffer, step = pl.ReplayBuffer(9), {"obs": 0, "action": 0, "reward": 0, "next_obs": 0}
    buffer.add_step(**step, terminated=[False], truncated=torch.ones(1))
    for flags in ([False, False], {"agent": False}):
        with pytest.raises((TypeError, ValueError), match="terminated"):
            buffer.add_step(**step, terminated=flags, truncated=False)
    rows = buffer.all()
    assert (rows["terminated"].tolist(), rows["truncated"].tolist()) == ([False], [True])


@pytest.mark.parametrize("mixed_up", [False, True])
def test_rows_that_do_not_follow_one_another_get_a_warning(mixed_up, caplog):
    obs = np.arange(900).reshape(3, 300)
    obs, flags = obs if mixed_up else obs.T, np.zeros(obs.shape if mixed_up else obs.T.shape, bool)
    rows = {"obs": obs, "next_obs": obs + 1, "action": obs, "reward": obs}
    rows |= {"terminated": flags, "truncated": flags}
    pl.ReplayBuffer(9, window=(1, 1)).add(pl.Chunk.from_arrays(**rows))
    stepped = pl.ReplayBuffer(9, n_step=2)
    for t in range(900):
        stepped.add_step(**{name: x.T.flat[t] for name, x in rows.items()})
    assert caplog.text.count("follows one environment") == 2 * mixed_up
