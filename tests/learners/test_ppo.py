import torch

from pipeline.cli.training.tasks import find_task
from pipeline.learners.ppo import PPO, PPOSettings


def test_an_update_is_adam_on_the_clipped_objective():
    torch.manual_seed(0)
    ours, plain = (PPO(find_task("CartPole-v1"), PPOSettings(), torch.device("cpu")) for _ in "ab")
    policy = plain.policy
    policy.load_state_dict(ours.policy.state_dict())
    optimizer = torch.optim.Adam(policy.parameters(), PPOSettings().lr, eps=1e-5)
    for _ in range(3):
        obs, action = torch.randn(300, 4), torch.randint(2, (300,))
        old, advantage, target = -2 * torch.rand(300), torch.randn(300), torch.randn(300)
        batch = {"obs": obs, "action": action, "log_prob": old}
        ours.update(batch | {"advantage": advantage, "value_target": target})

        choice = torch.distributions.Categorical(logits=policy.actor(policy.encoder(obs)))
        ratio = (choice.log_prob(action) - old).exp()
        advantage = (advantage - advantage.mean()) / advantage.std(correction=0)
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        optimizer.zero_grad()
        (0.5 * (policy.value(obs) - target) ** 2 - gain).mean().backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 0.5)
        optimizer.step()
    torch.testing.assert_close(ours.policy.state_dict(), policy.state_dict())
