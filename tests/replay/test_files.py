import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import pipeline as pl
from tests.helpers import PROGRAMS, assert_same, episode, eventually

FIXTURE = Path(__file__).with_name("version-1.zip")


def example():
    """What the fixture holds."""
    priority = pl.Prioritized(1, 0.5, 0)
    buffer = pl.ReplayBuffer(6, gamma=0.5, n_step=2, priority=priority, window=(1, 0), seed=3)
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


def example_pool():
    pool = pl.Pool(7, shards=2, n_step=2, priority=pl.Prioritized())
    for turn in range(4):
        chunk = episode([1, 2, 4], start=10 * turn, priority=[turn, 1.0, 2])
        chunk.worker = turn
        pool.add(chunk)
    return pool


def test_a_saved_pool_opens_whole(device):
    loaded, original = pl.Pool.load(FIXTURE.with_stem("version-1-pool"), device), example_pool()
    assert loaded.all()["obs"].tolist() == [2, 20, 21, 22, 30, 31, 32]
    assert_same(loaded.all(), original.all())
    assert_same(loaded.priorities(loaded.ids), original.priorities(original.ids))
    assert_same(loaded.sample(9), original.sample(9))


def test_an_empty_buffer_can_be_saved(tmp_path):
    pl.ReplayBuffer(3, n_step=2).save(tmp_path / "saved")
    assert pl.ReplayBuffer.load(tmp_path / "saved", shared=True).add(episode([1])) == range(1)


def test_cut_foreign_and_newer_files_are_explained(tmp_path):
    data = FIXTURE.read_bytes()
    (tmp_path / "cut").write_bytes(data[: len(data) // 2])
    np.savez(tmp_path / "foreign.npz", x=[1])
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("header.json", json.dumps({"format": "pipeline replay", "version": 2}))
    causes = {"cut": "not a zip", "foreign.npz": "header.json", "newer": "version 2"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{name} is not a whole replay file.*{cause}"):
            pl.ReplayBuffer.load(tmp_path / name)


def test_a_large_column_is_streamed(tmp_path, request, run_python):
    blocks = round(64 * request.config.getoption("--gib"))
    try:
        assert int(run_python(PROGRAMS / "large_save.py", blocks)) < 256e6
    finally:
        (tmp_path / "saved").unlink(missing_ok=True)


def test_a_kill_during_a_save_leaves_the_previous_one_whole(tmp_path, python):
    example().save(tmp_path / "saved")
    saver = python(PROGRAMS / "large_save.py", 40)
    eventually(lambda: list(tmp_path.glob(".saved.*")), 90)
    saver.kill()
    saver.wait()
    assert_same(pl.ReplayBuffer.load(tmp_path / "saved").all(), example().all())
    example().save(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_a_damaged_file_raises_only_our_own_errors(run_python):
    assert "loaded refused" in run_python(PROGRAMS / "fuzz_files.py", FIXTURE)
