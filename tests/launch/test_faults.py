import ctypes
import os
import signal
import sys
import time
from functools import partial
from itertools import islice

import psutil
import pytest

import pipeline as pl
from pipeline.launch.orders import Event, Post
from pipeline.launch.pipeline import _LaunchedCrew
from pipeline.wire.messages import Roster
from tests.helpers import alive, eventually
from tests.toys import LIFE, SMALL, Counter, Stamp, Trail


def family(pipe):
    """The supervisor, then its children in order of starting."""
    supervisor = psutil.Process(pipe.stats().worker_pids[0]).parent()
    return [supervisor, *sorted(supervisor.children(), key=lambda p: (p.create_time(), p.pid))]


def explode(env):
    if pl.context().env_index == 3 and env.total == 9:
        raise KeyError("boom")


def test_an_exception_arrives_in_order_with_its_traceback_and_ends_the_stream():
    with pl.Pipeline(partial(Counter, on_step=explode), prefetch=3, **SMALL) as pipe:
        assert len(list(islice(pipe, 5))) == 5
        for _ in range(2):
            with pytest.raises(pl.WorkerError, match=r"(?s)worker 1, env 1: KeyError.*in explode"):
                next(pipe)


def test_an_enrichers_exception_arrives_in_order():
    def fail(chunk, policy):
        return {} if chunk.index < 3 else 1 / 0

    with pl.Pipeline(Counter, enrich=fail, enrichers=2, **SMALL) as pipe:
        assert len(list(islice(pipe, 3))) == 3
        with pytest.raises(pl.WorkerError, match=r"(?s)an enricher.*ZeroDivisionError.*in fail"):
            next(pipe)


def test_on_error_restart_carries_on_with_fresh_seeds(caplog):
    with pl.Pipeline(partial(Counter, on_step=explode), on_error="restart", **SMALL) as pipe:
        trail = Trail()
        for chunk in islice(pipe, 12):
            trail.check(chunk)
        assert pipe.stats().restarts == 2
    assert (len(trail.lives[0]), len(trail.lives[3])) == (1, 3)
    assert "KeyError" in caplog.text


def test_a_worker_too_busy_to_rejoin_a_new_collector_is_not_given_up():
    slow = partial(Counter, on_step=lambda env: time.sleep(2 * (env.total == 1)))
    with pl.Pipeline(slow, workers=1, envs_per_worker=1, horizon=1, vacancy_timeout=0.1) as pipe:
        trail = Trail()
        trail.check(next(pipe))
        family(pipe)[1].kill()
        trail.check(next(pipe))
        assert (len(trail.lives[0]), pipe.stats().restarts) == (1, 1)


@pytest.mark.parametrize("how", ["ZeroDivisionError", "status 3", "no licence"])
def test_restarts_are_not_endless(how, tmp_path):
    def crash(env):
        with open(tmp_path / "attempts", "a") as file:
            print(env.state[LIFE], file=file)
        1 / 0 if "Error" in how else sys.exit(3 if "3" in how else how)

    options = {"workers": 1, "on_error": "restart", "max_restarts": 2}
    with pl.Pipeline(partial(Counter, on_step=crash), **options) as pipe:
        message = rf"(?s){how}.*max_restarts is 2"
        with pytest.raises(pl.WorkerError, match=message):
            next(pipe)
        assert pipe.stats().restarts == 2
    attempts = (tmp_path / "attempts").read_text().split()
    assert len(attempts) == len(set(attempts)) == 3


@pytest.mark.parametrize("order", ["strict", "arrival"])
def test_a_death_with_no_restarts_left_is_named_within_two_seconds(order):
    with pl.Pipeline(Counter, max_restarts=0, order=order, **SMALL) as pipe:
        next(pipe.rollouts())
        os.kill(pipe.stats().worker_pids[1], signal.SIGKILL)
        deadline = time.monotonic() + 2
        with pytest.raises(pl.WorkerError, match=r"worker 1 .* was killed by SIGKILL"):
            while time.monotonic() < deadline:
                pipe.next(timeout=2)


@pytest.mark.parametrize("size", [4, 5000], ids=["inline", "shared-memory"])
def test_the_stream_survives_the_death_of_each_process(size, caplog):
    options = {"enrich": pl.GAE(), "enrichers": 1, "step_timeout": 3, "max_restarts": 9}
    with pl.Pipeline(partial(Counter, 1000, size=size), Stamp(), **SMALL, **options) as pipe:
        trail, buffer = Trail(), pl.ReplayBuffer(800, n_step=9, gamma=1)

        def read():
            for chunk in islice(pipe, 10):
                assert chunk.worker == chunk.index % 2
                assert (chunk.tensors()["action"] == chunk.policy_version).all()
                buffer.add(trail.check(chunk))
                pipe.publish(Stamp(chunk.index + 1))

        read()
        supervisor, collector, worker, other, enricher = family(pipe)
        for restarts, victim in enumerate((collector, enricher, worker), 1):
            victim.kill()
            eventually(lambda: pipe.stats().restarts == restarts)  # noqa: B023
            read()
        assert (len(trail.lives[0]), len(trail.lives[2])) == (2, 1)
        pids = pipe.stats().worker_pids
        assert pids[0] != worker.pid and pids[1] == other.pid
        other.suspend()
        read()
        supervisor.kill()
        eventually(lambda: pipe.stats().restarts == 8)
        read()
        assert not any(map(alive, (supervisor, collector, worker, other, enricher)))
    rows = buffer.all()
    assert (rows["next_obs"][:, LIFE] == rows["obs"][:, LIFE]).all()
    assert (rows["next_obs"][:, -1] - rows["obs"][:, -1] == rows["reward"]).all()
    assert not rows["truncated"].any() and (rows["discount"] == 1).all()
    assert "was killed by SIGKILL" in caplog.text and "was stopped for over" in caplog.text


def test_a_hung_environment_is_named_even_if_it_holds_the_gil(caplog):
    def hang(env):
        if pl.context().env_index == 3 and env.total == 5:
            ctypes.PyDLL(None).sleep(1000)

    env = partial(Counter, on_step=hang)
    message = r"worker 1 .* step_timeout \(0.5 s\) in one call to env 1"
    with pl.Pipeline(env, step_timeout=0.5, max_restarts=1, **SMALL) as pipe:
        with pytest.raises(pl.WorkerError, match=message):
            list(islice(pipe, 20))
        assert "Restarting, because worker 1" in caplog.text


def test_a_hung_enricher_is_replaced(tmp_path):
    def hang_once(chunk, policy):
        if not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            time.sleep(1000)
        return {}

    with pl.Pipeline(Counter, enrich=hang_once, enrichers=1, step_timeout=1, **SMALL) as pipe:
        Trail().check(next(pipe))
        assert pipe.stats().restarts == 1


def test_workers_whose_spaces_differ_are_named():
    with (
        pl.Pipeline(lambda: Counter(size=4 + pl.context().worker)) as pipe,
        pytest.raises(pl.WorkerError, match=r"obs is int64\[\d\], but in earlier ones"),
    ):
        next(pipe.rollouts())


def test_a_traceback_shows_the_line_of_a_local_function():
    def policy(obs):
        raise KeyError("local")

    with pl.Pipeline(Counter, policy) as pipe, pytest.raises(pl.WorkerError) as caught:
        next(pipe)
    assert __file__ in str(caught.value) and 'raise KeyError("local")' in str(caught.value)
    assert "usercode.py" not in str(caught.value)


@pytest.mark.parametrize("roster_first", [True, False])
def test_the_newest_pid_counts_whoever_names_it_first(roster_first):
    crew, post = _LaunchedCrew(pl.Spec(Counter, workers=1), local=False), Post("worker")
    crew.on_event(Event("started", post, 100))
    crew.on_event(Event("restarted", post))  # on a Ray node that is yet to be found
    crew.update(Roster((100,), 0))  # from before the loss
    assert crew.pids == [None]
    if roster_first:
        crew.update(Roster((200,), 0))
    else:
        crew.on_event(Event("started", post, 200))
        crew.update(Roster((100,), 0))
    assert crew.pids == [200]


@pytest.mark.cold
def test_what_a_worker_printed_outlives_it(capfd, monkeypatch):
    def die(env):
        print("last words")
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with (
        pl.Pipeline(partial(Counter, on_step=die), workers=1, max_restarts=0) as pipe,
        pytest.raises(pl.WorkerError),
    ):
        next(pipe)
    assert "last words" in capfd.readouterr().out
