"""Uploads on a busy GPU, from the memory that workers go on to reuse."""

import multiprocessing
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch

import pipeline as pl
from pipeline.data import transfer
from tests.helpers import assert_same

pytestmark = pytest.mark.cuda
SIZES = {"workers": 2, "envs_per_worker": 4, "horizon": 16}


class Noise(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (256, 256), np.uint8)
    action_space = gym.spaces.Discrete(1000)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        obs = np.full((256, 256), self.np_random.integers(256), np.uint8)
        return obs, float(action), bool(obs[0, 0] < 9), False, {}


def keep_busy(seconds):
    """Returns an event that passes when the GPU is free again."""
    torch.cuda._sleep(int(seconds * 2e9))
    return torch.cuda.current_stream().record_event()


def pinned_chunk(pipe):
    for chunk in islice(pipe, 100):
        chunk.tensors("cuda")
        if torch.from_numpy(chunk.parts[0].frames["obs",]).is_pinned():
            return chunk
    raise AssertionError("no chunk was pinned")


@pytest.mark.parametrize("stack", [None, 4])
def test_chunks_reach_a_busy_cuda_device_whole(stack):
    host, device = (pl.ReplayBuffer(64 * 24, place) for place in ("cpu", "cuda"))
    expected, found = [], []
    with pl.Pipeline(Noise, frame_stack=stack, **SIZES) as pipe:
        for _ in range(24):
            keep_busy(0.1)
            chunk = next(pipe)
            host.add(chunk)
            expected.append(chunk.tensors())
            device.add(chunk)
            found.append(chunk.tensors("cuda"))
            del chunk
        assert transfer._pinned
    assert not transfer._pinned
    assert_same(device.all(), host.all())
    assert_same(tuple(found), tuple(expected))


def test_a_worker_does_not_overwrite_what_cuda_has_yet_to_read():
    with pl.Pipeline(Noise, **SIZES) as pipe:
        chunk = pinned_chunk(pipe)
        expected, (lane,) = chunk.tensors(), transfer._lanes.values()
        with torch.cuda.stream(lane):
            keep_busy(2)
        found = transfer.upload([chunk.parts[0].frames["obs",]], lane.device)
        del chunk
        pipe.collect(steps=64 * 20)
    assert_same(found[:-1], expected["obs"])


@pytest.mark.parametrize("kind", [pl.ReplayBuffer, pl.Pool])
def test_samples_of_a_host_buffer_reach_cuda_whole_while_earlier_ones_are_on_their_way(kind):
    buffers = [kind(256, window=(1, 1)) for _ in range(2)]
    with pl.Pipeline(Noise, **SIZES) as pipe:
        for chunk in islice(pipe, 4):
            for buffer in buffers:
                buffer.add(chunk)
    found = [buffers[0].sample(32, "cuda")]
    with torch.cuda.stream(*transfer._lanes.values()):
        keep_busy(1)
    found += [buffers[0].sample(32, "cuda") for _ in range(5)]
    assert_same(tuple(found), tuple(buffers[1].sample(32) for _ in found))


@pytest.mark.parametrize("size", [2**10, 2**16, 2**16 + 1, 2**24])
def test_an_upload_does_not_wait_for_cuda_work(size):
    array, device = np.full(size, 7, np.uint8), torch.device("cuda")
    transfer.upload([array], device)  # so that torch has the memory
    torch.cuda.synchronize()
    free = keep_busy(1)
    there = transfer.upload([array], device)
    array[:] = 0
    assert not free.query()
    assert (there == 7).all()


def test_a_forked_child_can_read_a_chunk_that_cuda_has_pinned():
    with pl.Pipeline(Noise, **SIZES) as pipe:
        child = multiprocessing.get_context("fork").Process(target=pinned_chunk(pipe).tensors)
        child.start()
        child.join()
    assert child.exitcode == 0


def test_memory_that_cuda_will_not_pin_is_uploaded_all_the_same():
    memory, device = torch.ones(2**20, dtype=torch.uint8, pin_memory=True).numpy(), torch.device(0)
    transfer.upload([memory], device)
    transfer.pin(memory)  # refused, because it is pinned already
    assert transfer.upload([memory], device).sum() == 2**20
    transfer.unpin(memory)
    assert transfer.upload([memory], device).sum() == 2**20
