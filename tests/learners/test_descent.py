import copy

import torch
from torch import nn

from pipeline.learners.descent import Descent


def test_steps_are_adams_on_clipped_gradients(device):
    torch.manual_seed(0)
    ours = nn.Linear(3, 2).to(device)
    plain = copy.deepcopy(ours)
    descent = Descent(ours.parameters(), 0.01, max_norm=1.0, eps=1e-5)
    adam = torch.optim.Adam(plain.parameters(), 0.01, eps=1e-5)
    for scale in (0.1, 10, 1):
        x = scale * torch.randn(8, 3).to(device)
        adam.zero_grad()
        for network in (ours, plain):
            network(x).square().mean().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        adam.step()
        descent.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
