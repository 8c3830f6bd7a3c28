import json
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import pipeline as pl
from tests.helpers import assert_same, episode, eventually, run_python

FIXTURE = Path(__file__).with_name("version-1.zip")


def example():
    """What the fixture holds."""
    buffer = pl.ReplayBuffer(
        6, gamma=0.5, n_step=2, priority=pl.Prioritized(1, 0.5, 0), window=(1, 0), seed=3
    )
    buffer.add(episode([1, 2, 4, 8], "truncated", priority=[1.0, 9, 2, 3]))
    buffer.add(episode([16, 32, 64, 128], start=100, priority=[4.0, 5, 6, 7]))
    buffer.sample(3)
    return buffer


def test_a_loaded_buffer_goes_on_as_the_saved_one_would(tmp_path, device):
    example().save(tmp_path / "new" / "saved")
    for path in (tmp_path / "new" / "saved", FIXTURE):
        loaded, original = pl.ReplayBuffer.load(path, device), example()
        assert loaded.all()["reward"][:, 0].tolist() == [8, 8, 32, 32, 64, 128]
        assert loaded.priorities(range(2, 8)).tolist() == [2, 3, 4, 5, 6, 7]
        assert_same(loaded.all(), original.all())
        assert loaded.priorities(loaded.repeat([7])).tolist() == [9]
        original.repeat([7])
        assert_same(loaded.sample(5), original.sample(5))


def test_an_empty_buffer_can_be_saved(tmp_path):
    pl.ReplayBuffer(3, n_step=2).save(tmp_path / "saved")
    assert pl.ReplayBuffer.load(tmp_path / "saved", shared=True).add(episode([1])) == range(1)


def test_cut_foreign_and_newer_files_are_explained(tmp_path):
    data = FIXTURE.read_bytes()
    (tmp_path / "cut").write_bytes(data[: len(data) // 2])
    np.savez(tmp_path / "foreign.npz", x=[1])
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("header.json", json.dumps({"format": "pipeline replay", "version": 2}))
    for name, cause in (
        ("cut", "not a zip"),
        ("foreign.npz", "header.json"),
        ("newer", "version 2"),
    ):
        with pytest.raises(ValueError, match=f"{name} is not a whole replay file.*{cause}"):
            pl.ReplayBuffer.load(tmp_path / name)


LARGE = """
import resource, sys, zlib, numpy as np, pipeline as pl
blocks, size = int(sys.argv[1]), 2**20
def peak(): return resource.getrusage(0).ru_maxrss * 1024
def checksum(buffer): return zlib.crc32(buffer._stores[0].columns._columns[("action",)])
buffer, zeros = pl.ReplayBuffer(16 * blocks), np.zeros((16, 1))
noise = np.random.default_rng(0).integers(256, size=(16, 1, size), dtype=np.uint8)
for i in range(blocks):
    noise[:, 0, :8] = np.frombuffer(i.to_bytes(8), np.uint8)
    same = dict.fromkeys(["obs", "next_obs", "reward", "terminated", "truncated"], zeros)
    buffer.add(pl.Chunk.from_arrays(action=noise, **same))
before, expected = peak(), checksum(buffer)
buffer.save("saved")
del buffer
assert checksum(pl.ReplayBuffer.load("saved")) == expected
print(peak() - before)
"""


def test_a_column_past_4_gib_is_streamed(tmp_path):
    if psutil.virtual_memory().available < 8e9:
        pytest.skip("needs 8 GB of memory")
    try:
        assert int(run_python("-c", LARGE, 288, cwd=tmp_path)) < 512e6
    finally:
        (tmp_path / "saved").unlink(missing_ok=True)


def test_a_kill_during_a_save_leaves_the_previous_one_whole(tmp_path, python):
    example().save(tmp_path / "saved")
    saver = python("-c", LARGE, 40)
    eventually(lambda: list(tmp_path.glob(".saved.*")), 90)
    saver.kill()
    saver.wait()
    assert_same(pl.ReplayBuffer.load(tmp_path / "saved").all(), example().all())
    example().save(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


FUZZ = """
import json, random, resource, sys, zipfile, psutil, pipeline as pl
pl.ReplayBuffer.load(sys.argv[1]).sample(4)
cap = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
rng, data, outcomes = random.Random(0), open(sys.argv[1], "rb").read(), set()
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
    node[key] = rng.choice([None, 0, -1, 1, 3, 10**7, 2**40, 2**70, 1e308, "", "obs", [], [[]], {}, True])

for trial in range(3000):
    if trial % 3 == 0:
        open("fuzzed", "wb").write(flip(data))
    else:  # with checksums that fit
        name, header = rng.choice(list(members)), json.loads(members["header.json"])
        twist(header)
        change = {name: flip(members[name])} if trial % 3 == 1 else {"header.json": json.dumps(header)}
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
            buffer.sample(4), buffer.repeat(buffer.ids), buffer.all(), buffer.clear()
        outcomes.add("loaded")
print(*sorted(outcomes))
"""


def test_a_damaged_file_raises_only_our_own_errors(tmp_path):
    assert "loaded refused" in run_python("-c", FUZZ, FIXTURE, cwd=tmp_path)
