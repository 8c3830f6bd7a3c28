import copy

import torch
from gymnasium import spaces

from pipeline.learners.common import Task
from pipeline.learners.dqn import DQN, DQNSettings
from tests.helpers import episode


def test_an_update_follows_the_weighted_huber_loss_of_double_q_learning(device):
    torch.manual_seed(0)
    task = Task(None, spaces.Box(0, 9, (1,)), spaces.Discrete(6))
    learner = DQN(task, DQNSettings(n_step=1), torch.device(device))
    learner.target.head[-1].bias.normal_()
    ids = learner.buffer.add(episode([-9.0, 0, 0.5, 4, 0, 9], "terminated"))
    learner.buffer.update_priorities(ids, [1, 2, 3, 4, 5, 6])
    batch, policy = learner.buffer.sample(32), copy.deepcopy(learner.policy)

    best = policy.q_values(batch["next_obs"]).argmax(1)
    future = learner.target.q_values(batch["next_obs"])[range(32), best]
    target = batch["reward"] + batch["discount"] * future
    q = policy.q_values(batch["obs"])[range(32), batch["action"]]
    (
        torch.nn.functional.huber_loss(q, target, reduction="none") * batch["weight"]
    ).mean().backward()

    learner.update(batch)
    gradient = torch.cat([weight.grad.ravel() for weight in policy.parameters()])
    torch.testing.assert_close(learner.optimizer.mean, 0.1 * gradient)
    priorities = learner.buffer.priorities(batch["id"]).float()
    torch.testing.assert_close(priorities, (q - target).detach().abs().cpu())
