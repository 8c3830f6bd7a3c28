import gymnasium as gym
import pytest

import pipeline as pl


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers must be between 1"),
        ({"horizon": 2.5}, "horizon must be an integer"),
        ({"prefetch": -1}, "prefetch must be at least 0"),
        ({"order": "fast"}, "order must be 'strict' or 'arrival'"),
        ({"step_timeout": 0}, "step_timeout must be above 0"),
        ({"enrich": pl.GAE}, r"such as pl.GAE\(\)"),
        ({"policy": "net"}, "policy must be"),
        ({"info": ["score"]}, "info must be a dict"),
        ({"info": {"reward": 0}}, "'reward', but that name is taken"),
        ({"info": {"name": "text"}}, r'info\["name"\]'),
        ({"env": gym.make("CartPole-v1")}, "Every worker builds its own"),
        ({"env": "CartPol-v1"}, "Did you mean: `CartPole`"),
        ({"policy_device": "gpu"}, "policy_device cannot be 'gpu'"),
        ({"launcher": "slurm"}, "launcher must be"),
        ({"endpoint": "udp://x:1"}, "ipc://PATH or tcp://HOST:PORT"),
        ({"num_workers": 2}, "num_workers"),
    ],
)
def test_a_bad_argument_is_refused_with_its_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pl.Pipeline(**{"env": "CartPole-v1"} | options)
