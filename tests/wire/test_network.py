"""A worker on another host: two network namespaces, joined by a link that the test breaks."""

import shutil
import subprocess
import sys

import pytest

from tests.helpers import PROGRAMS, ROOT


@pytest.mark.skipif(not shutil.which("nft"), reason="needs nftables")
def test_a_partition_and_packet_loss_leave_the_stream_intact(tmp_path, namespaces):
    command = [ROOT / "tests" / "offline", sys.executable, PROGRAMS / "two_hosts.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "intact" in done.stdout, done.stdout + done.stderr
    assert "has left the run" in done.stderr and "s for worker 0" in done.stderr
