import numpy as np
import pytest
import torch

import pipeline as pl

NO, LAST = [False, False], [False, True]


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"), [(NO, LAST, [1.5, 2]), (LAST, NO, [0.25, -3])]
)
@pytest.mark.parametrize("beyond", [1000.0, np.nan])
def test_an_episode_ends_where_it_ends(terminated, truncated, expected, beyond):
    flags = [*terminated, False], [*truncated, False]
    reward, value, next_value = [1, 1, beyond], [2.0, 4, 100], [4, 10, beyond]
    advantage, target = pl.gae(reward, value, next_value, *flags, gamma=0.5, lam=0.5)
    assert advantage[:2].tolist() == expected
    assert (target[:2] - advantage[:2]).tolist() == [2, 4]


def test_termination_wins_over_truncation():
    assert pl.gae([1.0], [3.0], [10.0], [True], [True])[1].tolist() == [1]


def random_steps(shape=(23, 70)):
    rng = np.random.default_rng(0)
    return [*rng.normal(size=(3, *shape)), *(rng.random((2, *shape)) < 0.1)], rng.normal(size=shape)


def test_vtrace_follows_its_definition():
    steps, log_ratio = random_steps()
    reward, value, next_value, terminated, truncated = steps
    advantage, target = pl.vtrace(*steps, log_ratio, gamma=0.9, lam=0.8, rho_max=1.5, c_max=0.7)
    rho, c = np.minimum(1.5, np.exp(log_ratio)), 0.8 * np.minimum(0.7, np.exp(log_ratio))
    excess = np.zeros(value.shape[1])
    for t in reversed(range(len(value))):
        delta = reward[t] + 0.9 * next_value[t] * ~terminated[t] - value[t]
        later = 0.9 * excess * ~(terminated[t] | truncated[t])
        excess = rho[t] * delta + c[t] * later
        np.testing.assert_allclose(target[t], value[t] + excess, atol=1e-12)
        np.testing.assert_allclose(advantage[t], rho[t] * (delta + later), atol=1e-12)


def test_vtrace_does_not_hide_a_nan():
    assert np.isnan(pl.vtrace([1.0], [0.0], [0.0], [False], [False], [np.nan])).all()


def test_on_policy_vtrace_has_the_targets_of_gae():
    steps, log_ratio = random_steps()
    _, target = pl.vtrace(*steps, 0 * log_ratio, lam=0.9)
    np.testing.assert_allclose(target, pl.gae(*steps, lam=0.9)[1])


def test_tensors_in_give_tensors_out(device):
    steps, _ = random_steps((6, 3, 2))
    tensors = [
        torch.tensor(x, dtype=torch.float32, device=device, requires_grad=True) for x in steps
    ]
    advantage, _ = pl.gae(*tensors)
    assert (advantage.dtype, advantage.device.type) == (torch.float32, device)
    np.testing.assert_allclose(advantage.cpu(), pl.gae(*steps)[0], atol=1e-5)


def test_bad_arguments_are_named():
    steps, _ = random_steps()
    with pytest.raises(ValueError, match=r"reward has shape \(23,\)"):
        pl.gae(steps[0][:, 0], *steps[1:])
    with pytest.raises(ValueError, match="gamma must be between 0 and 1"):
        pl.gae(*steps, gamma=99)
    with pytest.raises(ValueError, match="rho_max and c_max must be at least 0"):
        pl.vtrace(*steps, steps[0], rho_max=np.nan)
