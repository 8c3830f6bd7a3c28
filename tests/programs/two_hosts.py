"""Puts a worker behind a link, and breaks the link. Start it only through tests/offline."""

import os
import subprocess
import sys
import threading
import time

import pipeline as pl
from tests.cli.specs import lone
from tests.helpers import eventually
from tests.toys import Stamp, Trail


def sh(command):
    subprocess.run(command, shell=True, check=True)


def start(role, *prefix):
    args = ["-m", "pipeline", role, "tests.cli.specs:lone", "--endpoint", endpoint]
    return subprocess.Popen([*prefix, sys.executable, *args])


def drop(rule):
    sh("nft flush chain inet faults in; nft flush chain inet faults out")
    if rule is not None:
        sh(f"nft add rule inet faults in iifname near {rule} drop")
        sh(f"nft add rule inet faults out oifname near {rule} drop")


def read(n):
    for _ in range(n):
        chunk = trail.check(pipe.next(timeout=90))
        assert (chunk.tensors()["action"] == chunk.policy_version % 1000).all()
        pipe.publish(Stamp((chunk.index + 1) % 1000))


endpoint, trail = "tcp://192.0.2.1:5555", Trail()
worker = start("worker", "unshare", "--net")
eventually(lambda: os.readlink(f"/proc/{worker.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
sh(f"ip link add near type veth peer name far netns {worker.pid}")
sh("ip addr add 192.0.2.1/24 dev near && ip link set near up")
sh(f"nsenter -n -t {worker.pid} sh -c 'ip addr add 192.0.2.2/24 dev far && ip link set far up'")
sh("nft add table inet faults")
for chain, hook in (("in", "input"), ("out", "output")):
    sh(f"nft 'add chain inet faults {chain} {{ type filter hook {hook} priority 0; }}'")
collector = start("collector")
try:
    with pl.connect(lone, endpoint) as pipe:
        read(50)
        drop("")
        threading.Timer(30, drop, [None]).start()
        started = time.monotonic()
        read(50)
        assert time.monotonic() - started > 29
        drop("numgen random mod 100 lt 5")
        read(150)
        assert len(trail.lives[0]) == 1 and pipe.stats().restarts == 0
    print("intact")
finally:
    worker.kill()
    collector.kill()
