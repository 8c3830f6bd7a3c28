"""Saves and loads a buffer of so many 16 MiB blocks, and prints the extra memory used."""

import resource
import sys
import zipfile
import zlib

import numpy as np

import pipeline as pl

blocks, size = int(sys.argv[1]), 2**20
zipfile.ZIP64_LIMIT = 2**28  # so that a smaller column already needs what one past 4 GiB does


def peak():
    return resource.getrusage(0).ru_maxrss * 1024


def checksum(buffer):
    return zlib.crc32(buffer._store.table._columns[("action",)].data)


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
