"""Which way each peer takes to a collector, and which of them share memory."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import islice

import psutil
import pytest

import pipeline as pl
from pipeline.launch import child
from pipeline.launch.orders import Orders
from pipeline.wire import segments
from tests.cli import specs
from tests.helpers import PROGRAMS, eventually, free_tcp
from tests.toys import TOTAL, Counter, T, Trail

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="needs Linux")


def route(pid):
    worker = psutil.Process(pid)
    shares = any("memfd:pipeline" in mapped.path for mapped in worker.memory_maps())
    return "tcp" if worker.net_connections("tcp") else "ipc", shares


def test_own_workers_take_the_socket_file_while_others_join_by_tcp(python):
    with pl.Pipeline(specs.large, endpoint=(endpoint := free_tcp())) as pipe:
        assert pipe.endpoint == endpoint
        trail = Trail()
        trail.check(next(pipe))
        guest = python("-m", "pipeline", "worker", "tests.cli.specs:large", "--endpoint", endpoint)
        eventually(lambda: trail.check(next(pipe)).worker == 1)
        assert route(pipe.stats().worker_pids[0]) == ("ipc", True)
        assert route(guest.pid) == ("tcp", False)


def test_no_memory_is_shared_if_an_enricher_may_be_elsewhere():
    with pl.Pipeline(specs.large, endpoint=free_tcp(), enrich=pl.GAE(), enrichers=1) as pipe:
        assert "advantage" in next(pipe).tensors()
        assert route(pipe.stats().worker_pids[0]) == ("tcp", False)


def test_very_large_chunks_stay_whole_on_tcp_while_their_memory_is_reused():
    spec = replace(specs.enriched, env=partial(Counter, 3, size=150_000))
    with pl.Pipeline(spec, endpoint=free_tcp()) as pipe:
        kept = [chunk for chunk in islice(pipe, 12) if chunk.index % 4 == 0]
        assert route(pipe.stats().worker_pids[0]) == ("tcp", False)
    for chunk in kept:
        rows = chunk.transitions()
        assert rows["obs"][:, TOTAL].tolist() == list(range(4 * chunk.index, 4 * chunk.index + 4))
        assert (rows["next_obs"][:, T:] == rows["obs"][:, TOTAL, None] % 3 + 1).all()


def test_a_launched_worker_on_another_machine_takes_the_port(endpoint):
    near = Orders(None, free_tcp(), endpoint, segments.host(), False, {})
    assert child.nearest(near) == endpoint
    shared_folders, cloned = replace(near, host="another"), replace(near, local=f"{endpoint}/gone")
    assert child.nearest(shared_folders) == child.nearest(cloned) == near.endpoint


def test_a_bad_key_is_refused_before_anything_starts(monkeypatch):
    monkeypatch.setenv("PIPELINE_KEY", "short")
    with pytest.raises(ValueError, match="PIPELINE_KEY has 5 characters"):
        pl.Pipeline(specs.lone, endpoint=free_tcp())


def test_a_learner_in_a_user_namespace_gets_its_chunks_by_the_socket(python, endpoint):
    """As in an Apptainer container, it sees the worker's process but may not open its files."""
    contained = ["unshare", "--user", "--map-current-user"]
    if subprocess.run([*contained, "true"]).returncode:
        pytest.skip("needs the right to make user namespaces")
    for role in ("collector", "worker"):
        python("-m", "pipeline", role, "tests.cli.specs:large", "--endpoint", endpoint)
    program = f"""
import pipeline as pl
from tests.cli.specs import large
from tests.toys import Trail
with pl.connect(large, {endpoint!r}) as pipe:
    trail = Trail()
    print(sum(trail.check(pipe.next(timeout=40)).steps for _ in range(5)))
"""
    assert subprocess.check_output([*contained, sys.executable, "-c", program]).strip() == b"20"


def test_a_worker_that_closes_itself_to_the_learner_goes_on_by_the_socket(tmp_path):
    """Nothing is lost. A worker that is killed does not count as closed."""
    powerless = ["setpriv", "--bounding-set=-sys_ptrace"] if os.geteuid() == 0 else []
    command = [*powerless, sys.executable, PROGRAMS / "closed_worker.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "2 lives\n", done.stderr
    warning = "denies access to the shared memory of worker 0"
    assert [said.count(warning) for said in done.stderr.split("closing")] == [0, 1]
