import torch
from gymnasium import spaces

from pipeline.learners.common import Task
from pipeline.learners.sac import SAC, SACSettings


def test_the_actors_loss_leaves_no_gradient_in_the_critics_image_encoder():
    task = Task(None, spaces.Box(0, 255, (1, 36, 36), "uint8"), spaces.Box(-1, 1, (1,)))
    learner = SAC(task, SACSettings(capacity=1000, hidden=8), torch.device("cpu"))
    obs, ones = torch.full((4, 1, 36, 36), 9), torch.ones(4)
    before = learner.critic_optimizer.weights.clone()
    learner.update({"obs": obs, "next_obs": obs, "action": ones, "reward": ones, "discount": ones})
    assert not torch.equal(learner.critic_optimizer.weights, before)
    assert all(weight.grad is None for weight in learner.critics.parameters())
