import numpy as np
import pytest
import torch

from pipeline.data.blocks import aligned, aligned_supply

BYTE = np.dtype("u1")


@pytest.mark.parametrize("size", [1, 1000, 100_000, 5_000_001])
def test_arrays_start_on_a_cache_line_and_never_overlap(size):
    supply = aligned_supply((size,), BYTE)
    arrays = [aligned((size,), BYTE), *(next(supply) for _ in range(9))]
    for i, array in enumerate(arrays):
        array[:] = i
    for i, array in enumerate(arrays):
        assert array.ctypes.data % 64 == 0 and (array == i).all()


def test_a_supply_hands_a_large_array_out_again_only_when_nothing_views_it():
    supply = aligned_supply((4, 100_000), BYTE)
    address = next(supply).ctypes.data
    corner = torch.from_numpy(next(supply)[:1])[0, :3].fill_(1)
    assert corner.data_ptr() == address
    next(supply).fill(2)
    assert corner.tolist() == [1, 1, 1]


def test_a_block_is_reused_only_when_nothing_views_it():
    def fresh(value):
        tensor = torch.from_numpy(aligned((5_000_000,), BYTE))
        return tensor.fill_(value), tensor.data_ptr()

    first, address = fresh(1)
    corner = first[-3:].numpy()
    del first
    second, other = fresh(2)
    assert other != address and corner.tolist() == [1, 1, 1]
    del corner
    assert fresh(3)[1] == address and (second == 2).all()
