import gymnasium as gym
import pytest
from gymnasium import spaces

import pipeline as pl
from pipeline.data.spaces import schema_of
from pipeline.data.tree import flatten, is_tree, unflatten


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


@pytest.mark.parametrize(
    "space",
    [spaces.Text(4), spaces.Sequence(spaces.Discrete(2)), spaces.Graph(spaces.Discrete(2), None)],
)
def test_spaces_without_a_fixed_size_are_refused_by_path(space):
    nested = spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), space]))
    with pytest.raises(TypeError, match=r'obs\["a"\]\[1\] has the space .* Wrap the environment'):
        schema_of(nested, "obs")


def test_paths_describe_a_tree():
    tree = {"a": (1, {"b": 2, "0": 3}), "c": [4]}
    assert unflatten(flatten(tree)) == tree
    assert is_tree(flatten(tree))
    assert not any(map(is_tree, [[("a",), ("a", "b")], [("a", 0), ("a", "b")], [("a", 1)], [(0,)]]))
