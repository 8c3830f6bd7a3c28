import numpy as np
import pytest

from pipeline.data.schema import DTYPES, Leaf, assignable, conform


def extremes(dtype):
    if dtype.kind == "f":
        return np.array([0.1, -2, np.nan, np.inf, np.finfo(dtype).max], dtype)
    limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(limits, dtype)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_what_skips_the_checks_is_stored_with_the_same_bits(dtype):
    leaf, column, seen = Leaf(dtype, ()), np.zeros(1, dtype), set()
    numbers = [x for source in DTYPES.values() for x in extremes(source)]
    for x in [*numbers, *map(np.array, numbers), True, -(2**53), 2**63 - 1, 0.1]:
        if (kind := x.dtype if isinstance(x, np.ndarray) else type(x)) in assignable(leaf):
            column[0] = x
            assert column.tobytes() == conform(x, leaf, ("obs",)).tobytes()
            seen.add(kind)
    assert seen == assignable(leaf) and dtype in seen


def test_a_number_is_never_spread_over_a_row():
    assert all(isinstance(x, np.dtype) for x in assignable(Leaf(DTYPES["float32"], (1,))))
