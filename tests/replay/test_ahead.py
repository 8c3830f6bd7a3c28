"""Drawing samples ahead must change nothing but the time that they take."""

import multiprocessing
import pickle
import random
from itertools import count

import numpy as np
import pytest
import torch

import pipeline as pl
from pipeline.data.batches import split
from tests.helpers import assert_same, episode
from tests.replay.model import Source


def with_samples_ready(device="cpu", **options):
    buffer = pl.ReplayBuffer(1000, device, **options)
    buffer.add(episode(range(1000)))
    while len(buffer._ahead._ready) < 3:
        buffer.sample(32)
    return buffer


@pytest.mark.parametrize("window", [None, (1, 2)])
@pytest.mark.parametrize("pool", [{}, {"shards": 3, "placement": "balanced"}])
def test_samples_are_those_of_drawing_one_at_a_time(pool, window, device, tmp_path):
    rng, sizes, drawn_ahead = random.Random(0), [1, 5, 32, 32, 33, 64], 0
    source, kind = Source(rng, 3, count()), pl.Pool if pool else pl.ReplayBuffer
    buffers = [kind(40, device=device, n_step=2, window=window, **pool) for _ in range(2)]
    for _ in range(80):
        chunk, change = source.chunk()[0], rng.choice(["add", "add", "drop", "reload", "none"])
        for i, buffer in enumerate(buffers):
            if change == "add" or len(buffer) < 2:
                buffer.add(chunk)
            elif change == "drop":
                buffer.drop_oldest(1)
            elif change == "reload":
                buffer.save(tmp_path / "saved")
                buffers[i] = kind.load(tmp_path / "saved", device)
        buffers[1]._ahead, n, target = None, rng.choice(sizes), rng.choice([device, "cpu"])
        for _ in range(rng.randrange(12) if len(buffers[0]) else 0):
            drawn_ahead += bool(buffers[0]._ahead._ready)
            found, expected = (buffer.sample(n, target) for buffer in buffers)
            assert_same(found, expected)
            assert found["id"].device.type == found["obs"]["x"].device.type == target
    assert drawn_ahead > 100


@pytest.mark.parametrize("options", [{}, {"window": (1, 2), "priority": pl.Prioritized()}])
def test_chosen_columns_are_those_of_a_whole_sample(options, device):
    rng = random.Random(0)
    chunk = Source(rng, 3, count()).chunk()[0]
    whole, partial = buffers = [pl.ReplayBuffer(40, device, n_step=3, **options) for _ in range(2)]
    for buffer in buffers:
        buffer.add(chunk)
    names = list(whole.all())
    for _ in range(30):
        columns = rng.sample(names, rng.randint(1, 3))
        assert_same(partial.all(columns=columns), {name: whole.all()[name] for name in columns})
        for _ in range(rng.randrange(8)):
            batch = whole.sample(32)
            assert_same(partial.sample(32, columns=columns), {x: batch[x] for x in columns})
        with pytest.raises(KeyError, match="A sample has no column 'valid'"):
            partial.sample(32, columns=["valid"])


@pytest.mark.parametrize("n_step", [1, 4])
@pytest.mark.parametrize("capacity", [3, 60, 400])
def test_steps_that_are_still_saved_up_are_drawn_like_any_others(capacity, n_step, device):
    rng, waited = random.Random(0), 0
    patient, prompt = (pl.ReplayBuffer(capacity, device, n_step=n_step) for _ in range(2))
    flags = {"terminated": np.zeros((5, 1), bool), "truncated": np.zeros((5, 1), bool)}
    other = pl.Chunk.from_arrays(
        **dict.fromkeys(("obs", "action", "reward", "next_obs"), np.full((5, 1), -1)), **flags
    )
    for t in range(900):
        step = {"obs": t, "action": t, "reward": t, "next_obs": t + (rng.random() < 0.95)}
        step |= {"terminated": rng.random() < 0.05, "truncated": False}
        assert patient.add_step(**step) == prompt.add_step(**step)
        assert len(patient) == len(prompt.ids)  # which writes the step
        if rng.random() < 0.03:
            assert patient.add(other) == prompt.add(other)
        for _ in range(rng.choice([0, 1, 1, 5])):
            assert_same(patient.sample(2), prompt.sample(2))
            waited += bool(patient._steps.count)
    assert_same(patient.all(), prompt.all())
    assert waited > 500 or capacity == 3


def test_gamma_and_n_step_can_be_changed_between_samples():
    changed, built = with_samples_ready(), pl.ReplayBuffer(1000, gamma=0.5, n_step=4)
    built.add(episode(range(1000)))
    changed.gamma, changed.n_step = 0.5, 4
    with pytest.raises(ValueError, match="n_step must be between"):
        changed.n_step = 0
    batch = changed.sample(32)
    assert_same(batch, {name: x[batch["id"]] for name, x in built.all().items()})


def test_single_steps_are_placed_as_if_nothing_had_been_drawn_ahead():
    pools = [pl.Pool(1000, shards=4, placement="balanced") for _ in range(2)]
    pools[1]._ahead = None
    step = {"obs": 0, "action": 0, "reward": 0, "next_obs": 1, "terminated": 1, "truncated": 0}
    for samples in [5, 2] * 20:
        assert pools[0].add_step(**step) == pools[1].add_step(**step)
        for _ in range(samples):
            assert_same(*(pool.sample(32) for pool in pools))


def test_batches_made_together_are_independent(device):
    buffer = with_samples_ready(device)
    samples = [buffer.sample(32), buffer.sample(32)]
    for kept, edited in (samples, list(episode(range(64)).minibatches(32, device))):
        weight, before = torch.ones((), device=device, requires_grad=True), kept["reward"].clone()
        loss = (weight * kept["reward"]).sum()
        edited["reward"].fill_(-1)
        loss.backward()
        assert weight.grad == before.sum() and torch.equal(kept["reward"], before)


def test_batches_that_are_not_on_the_host_are_split_alike():
    batches = split({"obs": (torch.empty(65, 3, device="meta"),)}, 2)
    first, *rest = (batch["obs"][0] for batch in batches)
    first.zero_()
    assert [(x.shape, x._version) for x in rest] == [((2, 3), 0), ((1, 3), 0)]


def test_a_pickled_batch_holds_only_its_own_rows():
    first = pl.ReplayBuffer(1000)
    first.add(episode(range(1000)))
    sizes = [len(pickle.dumps(buffer.sample(32))) for buffer in (first, with_samples_ready())]
    assert sizes[1] == pytest.approx(sizes[0], abs=64)


def test_a_batch_made_in_inference_mode_is_not_given_outside_it():
    with torch.inference_mode():
        buffer = with_samples_ready()
        next(minibatches := episode(range(64)).minibatches(32))
    assert not buffer.sample(32)["obs"].is_inference()
    assert not next(minibatches)["obs"].is_inference()


@pytest.mark.parametrize("size", [8, 32, 50, 96])
def test_every_batch_starts_on_a_cache_line_and_no_row_is_missed(size):
    buffer, chunk = with_samples_ready(), episode(range(3000))
    samples, minibatches = [buffer.sample(size) for _ in range(20)], list(chunk.minibatches(size))
    assert not any(batch["obs"].data_ptr() % 64 for batch in samples + minibatches)
    assert {len(batch["obs"]) for batch in samples + minibatches[:-1]} == {size}
    assert sorted(torch.cat([batch["obs"] for batch in minibatches])) == list(range(3000))


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_user_of_a_shared_buffer_does_not_get_its_parents_samples():
    buffer, fork = with_samples_ready(shared=True), multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()
    child = fork.Process(target=lambda: theirs.send(buffer.sample(32)["id"].tolist()))
    child.start()
    assert ours.recv() != buffer.sample(32)["id"].tolist()
    child.join()


@pytest.mark.parametrize("size", [1, 7, 32, 50, 1000, 1001])
def test_minibatches_of_any_size_are_whole_and_start_on_a_cache_line(size, device):
    batches = list(episode(range(1000)).minibatches(size, device))
    rows = [batch["obs"] for batch in batches]
    assert list(map(len, rows)) == [len(each) for each in torch.arange(1000).split(size)]
    assert sorted(torch.cat(rows).tolist()) == list(range(1000))
    assert all(torch.equal(batch["obs"], batch["reward"]) for batch in batches)
    assert not any(each.data_ptr() % 64 for each in rows)
