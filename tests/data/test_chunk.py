import random
from itertools import count

import numpy as np
import pytest
import torch

import pipeline as pl
from tests.helpers import assert_same, episode
from tests.replay.model import Source


def arrays():
    rng = np.random.default_rng(0)

    def obs():
        return {"a": rng.integers(9, size=(5, 3, 2)).astype(np.uint16), "b": (rng.random((5, 3)),)}

    terminated, truncated, valid = rng.random((3, 5, 3)) < 0.6
    flags = {"terminated": terminated, "truncated": truncated, "valid": valid}
    return {
        "obs": obs(),
        "next_obs": obs(),
        "action": rng.random((5, 3, 1)),
        "reward": rng.random((5, 3), "f4"),
        **flags,
    }


def test_arrays_come_back_as_they_went_in(device):
    given = arrays()
    chunk = pl.Chunk.from_arrays(**given)
    assert_same(chunk.tensors(device), given)
    assert chunk.steps == given["valid"].sum()
    flat = chunk.transitions(device, columns=["obs"])
    assert flat["obs"]["a"].device.type == device
    obs, valid = given["obs"], given["valid"]
    assert_same(flat, {"obs": {"a": obs["a"][valid], "b": (obs["b"][0][valid],)}})


def test_your_own_chunks_are_shuffled_by_their_values():
    def order(value):
        chunk = episode(range(50), value=np.full((50, 1), value))
        return next(chunk.minibatches(50))["reward"].tolist()

    assert order(1) == order(1) != order(2)


@pytest.mark.parametrize("stack", [1, 3])
def test_your_own_stacks_fill_a_buffer_as_a_workers_do(stack):
    source, own = Source(random.Random(2), stack, count()), None
    buffers = [pl.ReplayBuffer(200, n_step=3) for _ in range(2)]
    for step in range(60):
        if step % 10 == 9:
            source.restart()
        chunk = source.chunk()[0]
        own = pl.Chunk.from_arrays(**chunk.tensors(), after=own, frame_stack=stack)
        assert_same(own.transitions(), chunk.transitions())
        buffers[0].add(chunk), buffers[1].add(own)
    assert_same(buffers[0].all(), buffers[1].all())
    assert buffers[0].nbytes == buffers[1].nbytes


def test_transposed_images_fit_a_buffer():
    images = np.arange(3 * 2 * 24).reshape(3, 2, 2, 4, 3).transpose(0, 1, 4, 2, 3)
    rest = dict.fromkeys(("action", "reward", "terminated", "truncated"), np.ones((3, 2)))
    (buffer := pl.ReplayBuffer(9)).add(pl.Chunk.from_arrays(obs=images, next_obs=-images, **rest))
    assert np.array_equal(buffer.all()["next_obs"], -images.reshape(6, 3, 2, 4))


def test_stacks_that_could_not_be_put_together_again_are_refused():
    def chunk(obs, next_obs, frame_stack=2):
        flags = np.zeros((len(obs), 1), bool)
        rest = dict.fromkeys(("action", "reward", "terminated", "truncated"), flags)
        obs, next_obs = np.array([obs, next_obs])[:, :, None]
        return pl.Chunk.from_arrays(obs=obs, next_obs=next_obs, frame_stack=frame_stack, **rest)

    (buffer := pl.ReplayBuffer(9)).add(chunk([[0, 1], [5, 5]], [[1, 2], [5, 6]]))
    with pytest.raises(ValueError, match=r"row \[1, 0\] are not like"):
        chunk([[0, 1], [0, 5]], [[1, 2], [5, 6]])
    with pytest.raises(ValueError, match=r"row \[0, 0\] are not like"):
        chunk([[0, 1]], [[2, 3]])
    with pytest.raises(ValueError, match=r"must start \[T, E, 3\]"):
        chunk([[0, 1]], [[1, 2]], frame_stack=3)
    with pytest.raises(ValueError, match="from_arrays the run's frame_stack"):
        buffer.add(chunk([[0, 1]], [[1, 2]], frame_stack=None))


@pytest.mark.filterwarnings("error")
def test_editing_changes_nothing_else():
    given = arrays()
    chunk = pl.Chunk.from_arrays(**given)
    given["reward"] += 1
    for batch in (chunk.tensors(), chunk.transitions(), *chunk.minibatches(100)):
        batch["reward"].zero_()
        batch["next_obs"]["b"][0].zero_()
    assert_same(chunk.tensors(), arrays())
    assert sorted(next(chunk.minibatches(100))["reward"]) == sorted(chunk.transitions()["reward"])


def test_minibatches_cover_every_row_once_and_leave_the_global_generator_alone(device):
    chunk, state = episode(range(10)), torch.get_rng_state()
    epochs = [
        [batch["reward"].tolist() for batch in chunk.minibatches(4, device)] for _ in range(2)
    ]
    assert [len(batch) for batch in epochs[0]] == [4, 4, 2]
    assert sorted(x for batch in epochs[0] for x in batch) == list(range(10))
    assert epochs[0] != epochs[1]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": np.zeros((3, 5))}, r"action has shape \(3, 5\), but \[T, E\] is \(5, 3\)"),
        ({"reward": np.zeros(5)}, r"reward must be an array of shape \[T, E\]"),
        ({"next_obs": np.zeros((5, 3))}, "next_obs must be like obs"),
        ({"note": [["x"] * 3] * 5}, "note is"),
        ({"after": episode([1])}, "`after` has 1 environments"),
    ],
)
def test_bad_arrays_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pl.Chunk.from_arrays(**arrays() | change)


def test_an_unknown_column_is_named():
    with pytest.raises(KeyError, match="no column 'advantage'"):
        episode([1]).tensors(columns=["advantage"])


@pytest.mark.parametrize("stack", [None, 1, 3])
def test_minibatches_of_a_rollout_hold_its_transitions(stack, device):
    """With cuts, invalid rows and parts of different widths."""
    rng, counter = random.Random(0), count()
    for _ in range(60):
        parts = [Source(rng, stack, counter).chunk() for _ in range(12)]
        parts = [(c.parts[0], rows) for c, rows in parts if len(c.parts[0].cut) == 5]
        if not parts:
            continue
        rollout = pl.Chunk([part for part, _ in parts])
        expected = {row.name: (row.obs, row.next_obs) for _, rows in parts for row in rows}
        for batches in (rollout.minibatches(7, device), [rollout.transitions(device)]):
            found = {}
            for batch in batches:
                sides = (batch[side]["x"].cpu().numpy()[..., 0] for side in ("obs", "next_obs"))
                stacks = (side.reshape(len(side), -1).tolist() for side in sides)
                found |= zip(batch["action"].tolist(), zip(*stacks, strict=True), strict=True)
            assert found == expected


def test_large_minibatches_keep_their_rows_together_and_their_own_memory():
    step = np.arange(12).reshape(12, 1)
    obs = np.broadcast_to(step[..., None].astype("u1"), (12, 1, 2**20))
    flags = {"terminated": step < 0, "truncated": step < 0}
    chunk = pl.Chunk.from_arrays(obs=obs, action=step, reward=step, next_obs=obs + 1, **flags)
    batches = list(chunk.minibatches(5))
    assert sorted(torch.cat([batch["action"] for batch in batches]).tolist()) == list(range(12))
    for batch in batches:
        action = batch["action"][:, None].byte()
        assert (batch["obs"] == action).all() and (batch["next_obs"] == action + 1).all()


def test_a_chunk_with_other_columns_is_not_continued():
    with pytest.raises(ValueError, match=r"`after` has other columns.*bonus"):
        episode([1], after=episode([1], bonus=[2]))
