import contextlib
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium.envs.registration import EnvSpec

import pipeline as pl
from tests.helpers import PROGRAMS, alive, eventually
from tests.toys import Counter, Sampler, Stamp


@pytest.mark.cold
@pytest.mark.parametrize("ending", ["return", "SIGINT", "SIGTERM", "SIGKILL"])
def test_no_exit_leaves_anything_behind(ending, python):
    shared = set(os.listdir("/dev/shm"))
    learner = python(PROGRAMS / "hung_learner.py", stdin=subprocess.PIPE, start_new_session=True)
    folder = Path(learner.stdout.readline().strip().removeprefix("ipc://")).parent
    assert folder.stat().st_mode & 0o777 == 0o700
    children = psutil.Process(learner.pid).children(recursive=True)
    assert len(children) == 6
    for process in (psutil.Process(learner.pid), *children):  # named memory would outlive a kill
        held = [*process.memory_maps(), *process.open_files()]
        assert not [each for each in held if each.path.startswith("/dev/shm")]
    if ending == "return":
        print(file=learner.stdin, flush=True)
    else:
        os.killpg(learner.pid, getattr(signal, ending))
    eventually(lambda: not any(map(alive, children)), 5)
    learner.wait(60)  # unloading torch takes Python seconds more
    assert not folder.exists()
    new = set(os.listdir("/dev/shm")) - shared  # another test's go when it ends, but ours could not
    eventually(lambda: new.isdisjoint(os.listdir("/dev/shm")), 120)
    assert learner.stderr.read().count("Traceback") == (ending == "SIGINT")


def test_each_environment_is_closed_once(tmp_path):
    class Closing(Counter):
        def close(self):
            with open(tmp_path / "closed", "a") as file:
                print(self.state[0], file=file)

    with pl.Pipeline(Closing, envs_per_worker=2) as pipe:
        next(pipe.rollouts())
        pipe.close()
    assert sorted((tmp_path / "closed").read_text().split()) == list("0123")


def test_a_request_to_stop_that_lands_in_a_finalizer_is_not_lost(tmp_path):
    class Litter:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    class Littering(Counter):
        def step(self, action):
            Litter()
            time.sleep(60)

        def close(self):
            (tmp_path / "closed").touch()

    sizes = {"workers": 1, "envs_per_worker": 1, "max_restarts": 0}
    with pl.Pipeline(Littering, **sizes) as pipe, pytest.raises(pl.WorkerError, match="status 143"):
        pipe.next(timeout=30)
    assert (tmp_path / "closed").exists()


@pytest.mark.cold
def test_the_callers_state_is_left_alone_and_workers_have_one_thread(request):
    def state():
        process = psutil.Process()
        return {
            "random": random.getstate(),
            "numpy": np.random.get_state()[1].tolist(),
            "torch": torch.get_rng_state().tolist(),
            "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            "resources": (process.children(), process.num_fds(), threading.active_count()),
            "variables": dict(os.environ),
            "threads": torch.get_num_threads(),
            "scheduling": os.sched_getscheduler(0),
            "training": policy.training,
        }

    def threads(chunk, policy):
        return {"threads": np.full((64, 8), torch.get_num_threads() + policy.training)}

    policy = Sampler()
    torch.set_num_threads(3)
    request.addfinalizer(partial(torch.set_num_threads, 1))
    before = state()
    with pl.Pipeline("CartPole-v1", policy, enrich=threads) as pipe:
        assert (next(next(pipe).minibatches(8))["threads"] == 1).all()
        pipe.publish(policy)
        pipe.evaluate(episodes=1)
        assert os.sched_getscheduler(pipe.stats().worker_pids[0]) == os.SCHED_BATCH
    assert state() == before


@pytest.mark.cold
def test_an_id_registered_at_run_time_and_an_environment_with_a_lock(monkeypatch):
    class Locked(Counter):
        def __init__(self, length):
            super().__init__(length)
            self.lock = threading.Lock()

    entry = EnvSpec("Local-v0", Locked, max_episode_steps=2, kwargs={"length": 9})
    monkeypatch.setitem(gym.registry, "Local-v0", entry)
    for env in ("Local-v0", lambda: gym.make("Local-v0")):
        with pl.Pipeline(env) as pipe:
            assert pipe.collect(episodes=1).mean_length == 2


@pytest.mark.parametrize("mapped", [False, True])
def test_large_arrays_reach_workers_as_they_were_and_are_theirs_to_change(mapped, tmp_path):
    np.save(tmp_path / "table.npy", np.asfortranarray(np.arange(2**18).reshape(-1, 4)))
    table = np.load(tmp_path / "table.npy", "r+" if mapped else None)

    def policy(obs):
        table[-1, 0] += 1
        return torch.full([len(obs)], table[-1, 0] - table[-2, 0])

    with pl.Pipeline(Counter, policy, horizon=3) as pipe:
        table[-1] = 0
        for _ in range(2):
            assert next(pipe).tensors()["action"][:, 0].tolist() == [5, 6, 7]


def test_a_file_that_a_worker_never_closed_is_whole(tmp_path):
    def make():
        sys.log = log = open(tmp_path / "log", "w")  # noqa: SIM115
        return Counter(on_step=lambda _: log.write("."))

    with pl.Pipeline(make, workers=1, envs_per_worker=1, prefetch=0) as pipe:
        steps = next(pipe).steps
    assert len((tmp_path / "log").read_text()) == steps


def test_what_cannot_be_copied_is_explained():
    with pytest.raises(TypeError, match=r"copied to other processes.*lock"):
        pl.Pipeline(partial(Counter, on_step=threading.Lock()))


@pytest.mark.skipif(
    subprocess.run(["sh", "-c", "unshare -rm true"]).returncode, reason="needs namespaces"
)
def test_large_chunks_need_no_room_in_dev_shm(tmp_path):
    code = (
        "import pipeline as pl; from tests.toys import Counter\n"
        "with pl.Pipeline(lambda: Counter(999, size=25_000), total_steps=5_000) as pipe:\n"
        "    print(sum(chunk.steps for chunk in list(pipe)))"
    )
    shell = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$0" -c "$1"'
    command = ["unshare", "-rm", "sh", "-c", shell, sys.executable, code]
    assert subprocess.check_output(command, text=True).strip() == "5120"


@pytest.mark.cuda
@pytest.mark.parametrize("policy_device", ["cpu", "cuda"])
@pytest.mark.cold
def test_cuda_in_the_parent(policy_device):
    class Probe(Stamp):
        def forward(self, obs):
            return super().forward(obs), {"cuda": np.full(len(obs), torch.cuda.is_initialized())}

    options = {"enrich": pl.GAE(), "prefetch": 0, "policy_device": policy_device}
    with pl.Pipeline(Counter, Probe().cuda(), **options) as pipe:
        next(pipe.rollouts())
        os.kill(pipe.stats().worker_pids[0], signal.SIGKILL)
        pipe.publish(Probe(3).cuda())
        rows = next(pipe.rollouts()).tensors("cuda")
    assert (rows["action"] == 3).all() and (rows["cuda"] == (policy_device == "cuda")).all()


@pytest.mark.cuda
@pytest.mark.parametrize("learner", ["cpu", "cuda"])
@pytest.mark.cold
def test_a_policy_on_cuda_has_its_views_plain_tensors_and_recurrent_weights(learner):
    class Probe(Stamp):
        def __init__(self, number):
            super().__init__(number)
            self.cell = torch.nn.GRU(1, 2)
            self.to(learner)
            self.view, self.ones = self.number.detach(), torch.ones(2, device="cuda")

        def forward(self, obs):
            return super().forward(obs), {"seen": self.seen(obs[:, :1].float()) * self.ones}

        def seen(self, x):
            return self.cell(x[None])[0][0] + self.view

    with pl.Pipeline(Counter, Probe(1), policy_device="cuda", workers=1, prefetch=0) as pipe:
        later = Probe(3)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            pipe.publish(later)
        rows = next(pipe).transitions(learner)
    assert (rows["seen"] - later.seen(rows["obs"][:, :1].float())).abs().max() < 0.01


@pytest.mark.cold
def test_a_jupyter_kernel_can_interrupt_and_rerun_a_cell(run_python):
    pytest.importorskip("ipykernel")
    assert "Traceback" not in run_python(PROGRAMS / "notebook.py")


@pytest.mark.cold
def test_a_pipeline_that_is_dropped_stops_even_after_an_error():
    pipe = pl.Pipeline(Counter, lambda obs: 1 / 0)
    with contextlib.suppress(pl.WorkerError):
        next(pipe)
    children = psutil.Process(pipe.stats().worker_pids[0]).parent().children()
    del pipe
    gc.collect()
    assert len(children) == 3 and not any(map(alive, children))
