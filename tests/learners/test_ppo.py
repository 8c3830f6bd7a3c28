import pytest
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Independent, Normal

from pipeline.learners.common import Task
from pipeline.learners.ppo import PPO, PPOSettings

VECTOR, IMAGE = spaces.Box(-9, 9, (4,)), spaces.Box(0, 255, (1, 36, 36), "uint8")


@pytest.mark.parametrize(
    ("observations", "actions", "bonus"),
    [
        (VECTOR, spaces.Discrete(2), 0),
        (VECTOR, spaces.Box(-1, 1, (3,)), 0.1),
        (IMAGE, spaces.Discrete(3, start=5), 0.1),
    ],
)
def test_an_update_follows_the_clipped_objective(observations, actions, bonus, device):
    torch.manual_seed(0)
    settings = PPOSettings(entropy_weight=bonus, lr=0.01)
    task = Task(None, observations, actions)
    ours, plain = (PPO(task, settings, torch.device(device)) for _ in "ab")
    policy = plain.policy
    for _ in range(3):
        policy.load_state_dict(ours.policy.state_dict())
        obs = (9 * torch.rand(300, *observations.shape)).to(device)
        out = policy.actor(policy.encoder(obs))
        if policy.first is None:
            choice = Independent(Normal(out, policy.log_std.exp()), 1)
        else:
            choice = Categorical(logits=out)
        drawn = choice.sample()
        drift, advantage, target = torch.randn(3, 300).to(device)
        action = drawn + (policy.first or 0)
        old = policy.score(out, action)[0].detach() - 0.3 * drift

        log_prob = choice.log_prob(drawn)
        ratio = (log_prob - log_prob.detach() + 0.3 * drift).exp()
        scaled = (advantage - advantage.mean()) / advantage.std(correction=0)
        gain = torch.min(ratio * scaled, ratio.clamp(0.8, 1.2) * scaled) + bonus * choice.entropy()
        policy.zero_grad()
        (0.5 * (policy.value(obs) - target) ** 2 - gain).mean().backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 0.5)
        gradient = torch.cat([weight.grad.ravel() for weight in policy.parameters()])

        mean = ours.optimizer.mean.lerp(gradient, 0.1)
        batch = {"obs": obs, "action": action, "log_prob": old}
        ours.update(batch | {"advantage": advantage, "value_target": target})
        torch.testing.assert_close(ours.optimizer.mean, mean, rtol=1e-3, atol=1e-6)


def test_scores_differ_as_the_actions_log_probabilities_do():
    policy = PPO(Task(None, VECTOR, spaces.Box(-1, 1, (3,))), PPOSettings(), "cpu").policy
    policy.log_std.data.normal_()
    out, action = torch.randn(2, 50, 3)
    gap = policy.score(out, action)[0] - Normal(out, policy.log_std.exp()).log_prob(action).sum(1)
    torch.testing.assert_close(gap, gap[0].expand(50), rtol=0, atol=1e-3)
