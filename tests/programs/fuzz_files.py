"""Loads damaged copies of a replay file, under a memory cap."""

import json
import random
import resource
import sys
import zipfile
from pathlib import Path

import psutil

import pipeline as pl

ODD = [None, 0, -1, 1, 3, 10**7, 2**40, 2**70, 1e308, "", "obs", [], [[]], {}, True]

pl.ReplayBuffer.load(sys.argv[1]).sample(4)
cap = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
rng, data, outcomes = random.Random(0), Path(sys.argv[1]).read_bytes(), set()
with zipfile.ZipFile(sys.argv[1]) as archive:
    members = {name: archive.read(name) for name in archive.namelist()}


def flip(data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
    return data


def twist(node):
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if node[key] and isinstance(node[key], (dict, list)) and rng.random() < 0.85:
        return twist(node[key])
    node[key] = rng.choice(ODD)


for trial in range(3000):
    if trial % 3 == 0:
        Path("fuzzed").write_bytes(flip(data))
    else:  # with checksums that fit
        name, header = rng.choice(list(members)), json.loads(members["header.json"])
        twist(header)
        damaged = {name: flip(members[name])} if trial % 3 == 1 else None
        change = damaged or {"header.json": json.dumps(header)}
        with zipfile.ZipFile("fuzzed", "w") as archive:
            for name, content in (members | change).items():
                archive.writestr(name, content)
    try:
        buffer = pl.ReplayBuffer.load("fuzzed")
    except (ValueError, MemoryError) as error:
        assert "replay file" in str(error) or "the buffer" in str(error), (trial, error)
        outcomes.add("refused")
    else:
        if len(buffer):
            buffer.sample(4)
            buffer.repeat(buffer.ids)
            buffer.all()
            buffer.clear()
        outcomes.add("loaded")
print(*sorted(outcomes))
