import copy

import pytest
import torch
from gymnasium import spaces
from torch.distributions import Normal

from pipeline.learners.common import Task
from pipeline.learners.sac import SAC, SACSettings


def draw(policy, obs):
    mean, log_std = policy.head(policy.encoder(obs)).chunk(2, 1)
    normal = Normal(mean, log_std.clamp(-5, 2).exp())
    action = (raw := mean + normal.scale * torch.randn_like(mean)).tanh()
    return action, (normal.log_prob(raw) - (1 - action**2 + 1e-6).log()).sum(1)


def values(critics, obs, action):
    return torch.cat([twin(critics.inputs(obs, action)) for twin in critics.twins], 1)


def gradient(loss, parameters):
    return torch.cat([each.ravel() for each in torch.autograd.grad(loss, list(parameters))])


@pytest.mark.parametrize(
    "observations", [spaces.Box(-9, 9, (4,)), spaces.Box(0, 255, (1, 36, 36), "uint8")]
)
def test_an_update_follows_the_soft_objectives(observations, device):
    torch.manual_seed(0)
    task = Task(None, observations, spaces.Box(0, 4, (3,)))
    sac = SAC(task, SACSettings(capacity=1000, hidden=16), torch.device(device))
    with torch.no_grad():
        sac.temperature["log"].fill_(-1)
        sac.policy.head[-1].bias[3] = -5  # about half of its rows are clamped
    policy, critics, targets = map(copy.deepcopy, (sac.policy, sac.critics, sac.targets))
    obs, after = (3 * torch.rand(2, 99, *observations.shape)).to(device)
    (reward, discount), taken = torch.rand(2, 99).to(device), 4 * torch.rand(99, 3).to(device)
    log_alpha = torch.tensor(-1.0, device=device, requires_grad=True)
    alpha = log_alpha.detach().exp()

    torch.manual_seed(1)
    batch = {"obs": obs, "action": taken, "reward": reward, "next_obs": after, "discount": discount}
    metrics = sac.update(batch)

    torch.manual_seed(1)
    action, log_prob = draw(policy, after)
    target = reward + discount * (values(targets, after, action).amin(1) - alpha * log_prob)
    critic_loss = (values(critics, obs, taken / 2 - 1) - target.detach()[:, None]).square().mean()
    action, log_prob = draw(policy, obs)
    actor_loss = (alpha * log_prob - values(sac.critics, obs, action).amin(1)).mean()
    both = actor_loss - log_alpha * (log_prob.detach().mean() - 3)
    expected = [critic_loss, actor_loss, gradient(critic_loss, critics.parameters())]
    expected += [gradient(both, [*policy.parameters(), log_alpha])]
    found = [metrics["critic_loss"], metrics["actor_loss"]]
    found += [10 * sac.critic_optimizer.mean, 10 * sac.actor_optimizer.mean]  # Adam's first step
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    assert all(weight.grad is None for weight in sac.critics.parameters())
