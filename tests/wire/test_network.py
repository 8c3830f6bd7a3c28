"""A worker on another host: two network namespaces, joined by a link that the test breaks."""

import shutil

import pytest

from tests.helpers import run_offline


@pytest.mark.skipif(not shutil.which("nft"), reason="needs nftables")
def test_a_partition_and_packet_loss_leave_the_stream_intact(tmp_path, namespaces):
    done = run_offline("two_hosts.py", tmp_path)
    assert "intact" in done.stdout, done.stdout + done.stderr
    assert "has left the run" in done.stderr and "s for worker 0" in done.stderr
