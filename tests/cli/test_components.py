import json
import os
import socket
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
import zmq
from click.testing import CliRunner

import pipeline as pl
from pipeline.cli.main import main
from pipeline.wire import codec, keys, sockets
from pipeline.wire import messages as m
from tests.cli import specs
from tests.helpers import ROOT, digest, eventually, free_tcp
from tests.toys import Stamp, Trail


@pytest.fixture
def start(python):
    def start(role, spec, endpoint, *flags, **options):
        args = [role, f"tests.cli.specs:{spec}", "--endpoint", endpoint, *flags]
        return python("-m", "pipeline", *args, **options)

    return start


def read(pipe, trail, n=10):
    return [trail.check(pipe.next(timeout=60)) for _ in range(n)]


def test_a_collector_comes_back_and_new_learners_take_over(start, endpoint):
    path, roles = Path(endpoint.removeprefix("ipc://")), ("worker", "enricher", "collector")
    worker, enricher, collector = (start(role, "enriched", endpoint) for role in roles)
    with pl.connect(specs.enriched, endpoint) as old:
        trail = Trail()
        first = read(old, trail)
        assert path.stat().st_mode & 0o777 == 0o600
        old.publish(Stamp(5))
        collector.kill()
        collector.wait()  # until then, its endpoint is in use
        collector = start("collector", "enriched", endpoint)
        assert (read(old, trail)[-1].tensors()["action"] == 5).all()
        assert len(trail.lives[0]) == 1

        with pl.connect(replace(specs.enriched, total_steps=40), endpoint) as new:
            again = read(new, Trail())
            with pytest.raises(pl.Refused, match="another learner has taken over"):
                read(old, trail)
    assert digest(again) == digest(first)
    assert [process.wait(10) for process in (worker, enricher, collector)] == [0, 0, 0]
    assert not os.listdir(path.parent)


def test_in_strict_order_a_vacancy_warns_and_then_raises(start, endpoint, caplog):
    start("collector", "endless", endpoint)
    workers = [start("worker", "endless", endpoint) for _ in range(2)]
    with pl.connect(specs.endless, endpoint) as pipe:
        read(pipe, Trail())
        extra = start("worker", "endless", endpoint)
        assert "all 2 worker slots are taken" in extra.communicate()[1] and extra.returncode == 1
        slot = pipe.stats().worker_pids.index(workers[0].pid)
        workers[0].kill()
        message = f"worker {slot} left, and none has taken its place in 1 s"
        with pytest.raises(pl.WorkerError, match=message):
            list(islice(pipe, 100))
    assert f"Worker {slot} (pid {workers[0].pid}) has left" in caplog.text


def test_in_arrival_order_workers_come_and_go(start, endpoint):
    start("collector", "arrival", endpoint)
    first, trail = start("worker", "arrival", endpoint), Trail()
    with pl.connect(specs.arrival, endpoint) as pipe:
        read(pipe, trail)
        start("worker", "arrival", endpoint)
        eventually(lambda: read(pipe, trail, 1)[0].worker == 1)
        first.kill()
        eventually(lambda: trail.check(next(pipe.rollouts())).steps == 4)
        assert pipe.evaluate(episodes=1).steps == 1000
        version = pipe.publish(Stamp())
        read(pipe, trail)
        start("worker", "arrival", endpoint)
        (chunk,) = eventually(lambda: [x for x in read(pipe, trail, 1) if x.worker == 0])
        assert chunk.policy_version == version  # not that of the tickets that its slot had
        assert (len(trail.lives[0]), len(trail.lives[1]), pipe.stats().restarts) == (2, 1, 1)


def test_strangers_are_refused_and_harm_no_one(start, endpoint, run_python):
    """The socket file beside the tcp port needs no key, and must not open that port."""
    near, endpoint = endpoint, free_tcp()
    collector = start("collector", "lone", endpoint, "--endpoint", near)
    start("worker", "lone", endpoint)
    with pl.connect(specs.lone, near) as pipe:
        trail = Trail()
        read(pipe, trail)
        wrong_key = os.environ | {"PIPELINE_KEY": "x" * 32}
        for stranger, message in [
            (start("worker", "lone", endpoint, env=wrong_key), "different keys"),
            (start("worker", "lone", endpoint, "--insecure"), "only one is insecure"),
            (start("worker", "longer", endpoint), "horizon is 9, but in the collector's it is 4"),
            (start("collector", "lone", endpoint), "Address already in use"),
        ]:
            said = stranger.communicate()[1]
            assert message in said and "Traceback" not in said and stranger.returncode == 1

        with zmq.Context() as context:
            # It knows the collector's public key, but has a key pair of its own.
            with context.socket(zmq.DEALER) as outsider:
                outsider.linger = 0
                outsider.curve_publickey, outsider.curve_secretkey = zmq.curve_keypair()
                outsider.curve_serverkey = keys.key_pair(keys.shared_secret(), "server").public
                outsider.connect(endpoint)
                outsider.send_multipart(codec.encode(m.Hello(m.PROTOCOL, "observer", 1)))
                assert not outsider.poll(500)
            with sockets.open_socket(context, zmq.DEALER) as insider:
                sockets.connect(insider, endpoint, insecure=False)
                insider.send_multipart(codec.encode(m.Stop()))
                insider.send(b"\xc1 not msgpack")
                assert "malformed" in codec.decode(insider.recv_multipart())[0].reason

        read(pipe, trail)
        figures = json.loads(run_python("-m", "pipeline", "top", endpoint, "--json"))
        assert (figures["refused"], figures["permits_in_use"], len(trail.lives[0])) == (3, 2, 1)
    collector.terminate()
    assert "wrong key" in collector.communicate()[1]


def test_insecure_works_when_both_sides_ask_for_it(start):
    endpoint = free_tcp()
    for role in ("collector", "worker"):
        start(role, "lone", endpoint, "--insecure", env=os.environ | {"PIPELINE_KEY": ""})
    with pl.connect(specs.lone, endpoint, insecure=True) as pipe:
        assert len(read(pipe, Trail())) == 10


def test_binding_takes_no_live_endpoint_and_deletes_no_file(endpoint):
    path = Path(endpoint.removeprefix("ipc://"))
    path.write_text("precious")
    with pytest.raises(FileExistsError, match="not a socket"):
        pl.Collector(specs.lone, endpoint).run()
    assert path.read_text() == "precious"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as live:
        live.bind(str(path))
        live.listen()
        with pytest.raises(FileExistsError, match="already in use"):
            pl.Collector(specs.lone, endpoint).run()
        with pytest.raises(FileExistsError, match="already in use"):
            pl.Pipeline(specs.lone, endpoint=endpoint)
    with pl.Pipeline(specs.lone, endpoint=endpoint) as pipe:  # what is left there now is dead
        next(pipe)
    assert not path.exists()


def test_a_worker_without_a_supervisor_exits_when_its_environment_hangs(start, endpoint):
    start("collector", "hanging", endpoint)
    worker = start("worker", "hanging", endpoint)
    with pl.connect(specs.hanging, endpoint) as pipe:
        while worker.poll() is None:
            with pytest.raises(TimeoutError, match="worker 0"):
                pipe.next(timeout=0.2)
    assert "step_timeout (0.5 s) in one call to env 0" in worker.communicate()[1]


def test_a_worker_that_does_not_use_this_package(start, python):
    endpoint, script = free_tcp(), ROOT / "scripts" / "foreign_worker.py"
    assert "import pipeline" not in script.read_text()
    processes = [python(script, endpoint), start("collector", "walk", endpoint)]
    buffer = pl.ReplayBuffer(1000, n_step=100, gamma=1)
    with pl.connect(specs.walk, endpoint) as pipe:
        assert pipe.collect(steps=800, into=buffer).episodes > 50
    rows = buffer.all()
    assert (rows["next_obs"][rows["terminated"]].abs() == 3).all()
    assert rows["terminated"][:700].all()
    assert ((rows["next_obs"] == 3) == rows["reward"]).all()
    assert [process.wait(10) for process in processes] == [0, 0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nothing", "must be module:name or file.py:name"),
        ("missing.py:spec", "There is no file missing.py"),
        ("tests.cli.specs:Stamp", "Its specs are: endless, lone"),
        ("no_such_module:spec", "ModuleNotFoundError"),
    ],
)
def test_a_bad_spec_is_explained(spec, message, endpoint):
    result = CliRunner().invoke(main, ["worker", spec, "--endpoint", endpoint])
    assert message in result.output and result.exit_code


def test_top_attaches_to_a_pipeline_and_takes_no_permit():
    with pl.Pipeline(specs.endless) as pipe:
        next(pipe.rollouts())
        shown = CliRunner().invoke(main, ["top", pipe.endpoint]).output
        assert "permits 4/4" in shown and "Bottleneck: " in shown
        assert all(str(pid) in shown for pid in pipe.stats().worker_pids)
        assert next(pipe).index == 1


@pytest.mark.cold
def test_help_loads_no_heavy_library(run_python):
    said = run_python("-X", "importtime", "-m", "pipeline", "--help")
    assert "collector" in said and "numpy" not in said
