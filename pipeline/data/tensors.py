"""Arrays that torch will compute on."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from pipeline.data.schema import DTYPES

TORCH_DTYPES: dict[np.dtype, torch.dtype] = {
    dtype: getattr(torch, name) for name, dtype in DTYPES.items()
}

_BYTE = np.dtype(np.uint8)
CPU = torch.device("cpu")


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array from torch's allocator.

    Matrix products round differently at different alignments, and NumPy's alignment depends on
    what was allocated before. With torch's, which is fixed, a seed gives the same bits every time.
    """
    return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=CPU).numpy()


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def aligned_supply(shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
    """Endless fresh arrays like `aligned`'s. Small ones are cut from a block, which is quicker."""
    size = math.prod(shape) * dtype.itemsize
    stride = size + -size % 64 or 64
    count, strides = max(1, 2**15 // stride), np.empty(shape, dtype).strides
    while True:
        yield from np.ndarray(
            (count, *shape), dtype, aligned((count * stride,), _BYTE), 0, (stride, *strides)
        )


def usable_device(device: str | torch.device) -> torch.device:
    """The device with its index, if this machine has it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"torch cannot use {device!r}: {str(error).splitlines()[0]}") from None
