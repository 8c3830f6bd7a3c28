import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import pipeline as pl
from pipeline.cli.training.tasks import find_task
from pipeline.data.tree import flatten, unflatten
from pipeline.learners.encoders import encoder
from pipeline.learners.ppo import PPO, PPOSettings


def test_any_space_becomes_a_flat_batch():
    counts = spaces.Tuple(
        [spaces.Discrete(3, start=-5), spaces.MultiDiscrete([[2, 4]], start=[[7, 1]])]
    )
    space = spaces.Dict(a=counts, b=spaces.MultiBinary(2), c=spaces.Box(0, 255, (40, 50, 3), "u1"))
    sample = flatten(batch_space(space, 6).sample())
    obs = unflatten({path: torch.tensor(x) for path, x in sample.items()})
    features = encoder(space)(obs)
    assert features.shape == (6, 3 + 6 + 2 + 256)
    assert features[:, :3].argmax(1).tolist() == (obs["a"][0] + 5).tolist()
    assert features[:, :9].sum(1).tolist() == [3] * 6


def test_atari_gets_a_cnn_that_trains():
    task = find_task("ALE/Pong-v5")
    learner = PPO(task, PPOSettings(epochs=1, steps=32), torch.device("cpu"))
    first = learner.policy.encoder.layers[0].weight.clone()
    sizes = {"envs_per_worker": 1, "horizon": 16, "total_steps": 32}
    options = {"enrich": learner.enrich, "frame_stack": task.frame_stack, **sizes}
    with pl.Pipeline(task.make, learner.policy, **options) as pipe:
        assert len(list(learner.train(pipe, lambda: pipe.stats().steps))) == 1
    assert first.shape == (16, 4, 8, 8)
    assert not torch.equal(first, learner.policy.encoder.layers[0].weight)
