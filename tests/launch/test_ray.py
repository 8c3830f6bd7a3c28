"""Runs a real two-node cluster, and only ever inside a network namespace that has just loopback."""

import subprocess
import sys

import pytest

from tests.helpers import PROGRAMS, ROOT

pytest.importorskip("ray")


@pytest.mark.timeout(300)
def test_ray_gives_the_same_bits_and_survives_a_lost_node(tmp_path, namespaces):
    command = [ROOT / "tests" / "offline", sys.executable, PROGRAMS / "ray_cluster.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "carried on" in done.stdout, done.stdout + done.stderr
