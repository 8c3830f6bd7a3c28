"""One of two data-parallel learners. Arguments: its rank, and a file for them to meet at."""

import os
import sys

import pytest
import torch
from torch import distributed, nn

import pipeline as pl
from tests.toys import SMALL, Stamp

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
rank = int(sys.argv[1])
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
policy = nn.parallel.DistributedDataParallel(Stamp())
with pytest.raises(TypeError, match="Use its `module`"):
    pl.Pipeline("CartPole-v1", nn.Sequential(policy))

with pl.Pipeline("CartPole-v1", policy, workers=1, prefetch=0, **SMALL) as pipe:
    starts = [next(pipe).tensors()["obs"][0]]
    nn.init.ones_(policy.module.number)
    pipe.publish(policy)
    pipe.reset(seed=5)
    rows = next(pipe).tensors()
    assert rows["action"].unique() == 1
    pipe.evaluate(policy, episodes=1, into=(played := pl.ReplayBuffer(500)))

own = torch.cat([*starts, rows["obs"][0], played.all()["obs"][:1]])
distributed.all_gather(both := [own.clone(), own.clone()], own)
assert len(torch.cat(both).unique(dim=0)) == 10
distributed.destroy_process_group()
