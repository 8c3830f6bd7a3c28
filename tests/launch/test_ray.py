"""Runs a real two-node cluster, and only ever inside a network namespace that has just loopback."""

import pytest

from tests.helpers import run_offline

pytest.importorskip("ray")


@pytest.mark.timeout(300)
def test_ray_gives_the_same_bits_and_survives_a_lost_node(tmp_path, namespaces):
    done = run_offline("ray_cluster.py", tmp_path)
    assert "carried on" in done.stdout, done.stdout + done.stderr
