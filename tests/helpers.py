import hashlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import pipeline as pl
from pipeline.data.tree import flatten

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "tests" / "programs"
OFFLINE = ROOT / "tests" / "offline"


def digest(chunks):
    """A hash of every row and version."""
    total = hashlib.sha256()
    for chunk in chunks:
        total.update(repr((chunk.index, chunk.worker, chunk.policy_version)).encode())
        for path, tensor in sorted(flatten(chunk.tensors()).items()):
            total.update(repr(path).encode() + tensor.numpy().tobytes())
    return total.hexdigest()


def as_array(leaf):
    return leaf.numpy(force=True) if hasattr(leaf, "detach") else leaf


def assert_same(found, expected):
    """Two trees of tensors or arrays are equal in structure, dtype and value."""
    found, expected = flatten(found), flatten(expected)
    assert found.keys() == expected.keys()
    for path in found:
        a, b = as_array(found[path]), as_array(expected[path])
        np.testing.assert_array_equal(a, b, err_msg=str(path), strict=True)


def episode(rewards, end=None, start=0, after=None, **extras):
    """One environment's steps, observing start, start + 1, ... `end` names the last step's flag."""
    obs = np.arange(start, start + len(rewards), dtype=np.float32)[:, None]
    flags = {name: np.zeros(obs.shape, bool) for name in ("terminated", "truncated")}
    if end:
        flags[end][-1] = True
    given = {"reward": rewards, **extras}
    columns = {name: np.array(values)[:, None] for name, values in given.items()}
    return pl.Chunk.from_arrays(
        obs=obs, action=obs.astype(int), next_obs=obs + 1, after=after, **flags, **columns
    )


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_tcp():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def run_offline(program, cwd):
    """Runs one of tests/programs in a network namespace that has only loopback."""
    command = [OFFLINE, sys.executable, PROGRAMS / program]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)
