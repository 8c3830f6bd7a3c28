import multiprocessing
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

import pipeline as pl
from tests.helpers import episode, eventually


def check(batch):
    """In every row, all numbers follow from the first."""
    obs, reward = batch["obs"].numpy(), batch["reward"].numpy()
    assert (obs == obs[:, :1]).all() and (batch["action"].numpy() == obs[:, :50]).all()
    assert (batch["next_obs"].numpy() == obs + reward[:, None]).all()


def churn(buffer, name):
    chunk, flags = None, np.zeros((40, 1), bool)
    for start in count(name * 10**9, 40):
        obs = np.arange(start, start + 40).reshape(40, 1, 1).repeat(2000, 2)
        rows = {"obs": obs, "next_obs": obs + 1, "action": obs[..., :50], "reward": ~flags}
        chunk = pl.Chunk.from_arrays(**rows, terminated=flags, truncated=flags, after=chunk)
        for _ in range(8):  # most of the time is spent inside calls
            buffer.add(chunk)
        batch = buffer.sample(8)
        buffer.update_priorities(batch["id"], batch["reward"])
        check(batch)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kind", [pl.ReplayBuffer, pl.Pool])
def test_killing_a_process_in_a_call_blocks_no_one_and_corrupts_nothing(kind):
    options = {"shared": True, "n_step": 3, "gamma": 1, "priority": pl.Prioritized(alpha=1, eps=0)}
    buffer, rng, fork = kind(300, **options), random.Random(0), multiprocessing.get_context("fork")
    steady = multiprocessing.get_context("spawn").Process(target=churn, args=(buffer, 0))
    steady.start()  # before the buffer has columns
    try:
        eventually(lambda: len(buffer), 90)
        buffer.update_priorities(buffer.sample(1)["id"], [1])
        buffer.repeat([])
        pl.ReplayBuffer(1).add(episode([0]))  # so that forks find the kernels loaded
        for name in range(1, 40):
            victim, seen = fork.Process(target=churn, args=(buffer, name)), buffer.ids[-1]
            victim.start()
            eventually(lambda: buffer.ids[-1] > seen + 1000)  # noqa: B023
            time.sleep(rng.random() / 100)
            victim.kill()
            victim.join()
            assert victim.exitcode == -9
            check(buffer.all())
        assert steady.is_alive()
    finally:
        steady.kill()
        steady.join()
    priorities = buffer.priorities(buffer.ids)
    assert buffer._store.tree.total == priorities.sum()
    assert buffer.nbytes < 2 * 300 * 17_000  # no frames have leaked


def test_each_handle_sees_the_same_rows_and_draws_its_own():
    buffer = pl.ReplayBuffer(1000, shared=True)
    handles = [pickle.loads(pickle.dumps(buffer)) for _ in range(2)]
    handles[0].add(episode(range(999)))
    step = {"obs": 0, "action": 0, "reward": 0, "next_obs": 1, "terminated": 0, "truncated": 0}
    assert handles[1].add_step(**step) == range(999, 1000)
    assert len({tuple(each.sample(9)["id"].tolist()) for each in (buffer, *handles)}) == 3
    assert len(buffer) == 1000
    with pytest.raises(TypeError, match="shared=True"):
        pickle.dumps(pl.ReplayBuffer(1))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_each_fork_of_a_private_buffer_draws_its_own_rows_even_if_a_thread_had_the_lock():
    buffer, fork = pl.ReplayBuffer(1000), multiprocessing.get_context("fork")
    buffer.add(episode(range(1000)))
    drawn, queue = [buffer.sample(32)["id"].tolist() for _ in range(5)], fork.SimpleQueue()
    with ThreadPoolExecutor(1) as other:
        other.submit(buffer._memory._threads.acquire).result()
        for _ in range(2):
            fork.Process(target=lambda: queue.put(buffer.sample(32)["id"].tolist())).start()
            drawn.append(queue.get())
        other.submit(buffer._memory._threads.release).result()
    assert len(set(map(tuple, [*drawn, buffer.sample(32)["id"].tolist()]))) == 8


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("shared", [False, True])
def test_forks_of_forks_of_loaded_buffers_draw_their_own_rows_repeatably(shared, tmp_path):
    fork = multiprocessing.get_context("fork")
    queue = fork.SimpleQueue()

    def twice(call):
        for _ in range(2):
            (process := fork.Process(target=call)).start()
            process.join()

    def drawn(seed):
        (saved := pl.ReplayBuffer(1000, seed=seed)).add(episode(range(1000)))
        saved.sample(32)  # so that forks find the kernels loaded
        saved.save(tmp_path / "saved")
        buffer = pl.ReplayBuffer.load(tmp_path / "saved", shared=shared)
        twice(lambda: twice(lambda: queue.put(tuple(buffer.sample(32)["id"].tolist()))))
        return [queue.get() for _ in range(4)]

    assert drawn(1) == drawn(1) and len({*drawn(1), *drawn(2)}) == 8
