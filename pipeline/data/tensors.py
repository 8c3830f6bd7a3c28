"""Arrays that torch will compute on."""

import numpy as np
import torch

from pipeline.data.schema import DTYPES

TORCH_DTYPES: dict[np.dtype, torch.dtype] = {
    dtype: getattr(torch, name) for name, dtype in DTYPES.items()
}

_CPU = torch.device("cpu")


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array from torch's allocator.

    Matrix products round differently at different alignments, and NumPy's alignment depends on
    what was allocated before. With torch's, which is fixed, a seed gives the same bits every time.
    """
    return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=_CPU).numpy()


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy
