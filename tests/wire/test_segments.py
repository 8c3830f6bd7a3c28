import multiprocessing
import os
from collections import deque
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from pipeline.data import memfd, transfer
from pipeline.wire import segments
from pipeline.wire.messages import Ticket

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="needs Linux")
LAYOUT = ((("obs",), "int64", (1000,)),)


def ticket(index):
    return Ticket(run=7, worker=0, index=index, floor=index, version=0, seed=0)


def test_a_segment_is_reused_only_when_nothing_views_it():
    writer, reader = segments.Writer(0), segments.Reader(0)
    first, columns = writer.take(LAYOUT, ticket(0))
    columns["obs",][:] = 5
    kept = reader.open(first, 7, 0, keep=True)["obs",][10:]
    second, _ = writer.take(LAYOUT, ticket(1))
    held = reader.open(second, 7, 0, keep=True)
    assert second != first and (kept == 5).all()
    del kept
    reader.release()
    assert writer.take(LAYOUT, ticket(2))[0] == first
    writer.close()
    assert held["obs",].sum() == 0


def test_a_segment_being_uploaded_waits_its_turn_and_few_go_round(monkeypatch):
    """The learner keeps the chunk before too, and the GPU never finishes unless waited for."""
    uploading, kept, serials = set(), deque(maxlen=2), set()

    def reads_of(memory):
        uploading.add(index := memory[-8:].view("int64")[0])
        return [SimpleNamespace(synchronize=lambda: uploading.remove(index))]

    monkeypatch.setattr(transfer, "reads_of", reads_of)
    writer, reader = segments.Writer(0), segments.Reader(0)
    for index in range(1, 20):
        reader.release()
        handle, columns = writer.take(LAYOUT, ticket(index))
        assert columns["obs",][0] not in uploading
        columns["obs",][:] = index
        kept.append(reader.open(handle, 7, 0, keep=True))
        serials.add(handle.serial)
    assert len(serials) == 4 and len(uploading) == 1
    writer.close()


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_segment_that_a_forked_child_may_view_is_never_reused():
    writer, reader = segments.Writer(0), segments.Reader(0)
    first, _ = writer.take(LAYOUT, ticket(0))
    kept = reader.open(first, 7, 0, keep=True)
    child = multiprocessing.get_context("fork").Process()
    child.start()
    child.join()
    del kept
    reader.release()
    assert first not in [writer.take(LAYOUT, ticket(index))[0] for index in range(1, 9)]
    writer.close()


def test_a_handle_names_nothing_but_this_runs_segments(tmp_path):
    writer = segments.Writer(0)
    handle, _ = writer.take(LAYOUT, ticket(0))
    (tmp_path / "private").write_bytes(bytes(10_000))
    unsealed = memfd.create(f"pipeline-7-{handle.serial}")
    os.ftruncate(unsealed, 10_000)
    with open(tmp_path / "private", "rb") as private:
        for run, forged in [
            (8, handle),
            (7, replace(handle, fd=private.fileno())),
            (7, replace(handle, fd=unsealed)),
            (7, replace(handle, layout=((("obs",), "int64", (10**6,)),))),
            (7, replace(handle, host="elsewhere")),
        ]:
            assert segments.Reader(0).open(forged, run, 0, keep=False) is None
    assert segments.Reader(0).open(handle, 7, 0, keep=False) is not None
    os.close(unsealed)
    writer.close()
