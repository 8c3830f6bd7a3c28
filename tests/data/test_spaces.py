import pytest
from gymnasium import spaces

from pipeline.data.spaces import schema_of


@pytest.mark.parametrize(
    "space",
    [spaces.Text(4), spaces.Sequence(spaces.Discrete(2)), spaces.Graph(spaces.Discrete(2), None)],
)
def test_spaces_without_a_fixed_size_are_refused_by_path(space):
    nested = spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), space]))
    with pytest.raises(TypeError, match=r'obs\["a"\]\[1\] has the space .* Wrap the environment'):
        schema_of(nested, "obs")
