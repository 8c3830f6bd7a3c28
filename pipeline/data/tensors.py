"""torch's names for dtypes and devices, and its tensors as bytes."""

import numpy as np
import torch

from pipeline.data.schema import DTYPES

TORCH_DTYPES: dict[np.dtype, torch.dtype] = {
    dtype: getattr(torch, name) for name, dtype in DTYPES.items()
}

CPU = torch.device("cpu")


def usable_device(device: str | torch.device) -> torch.device:
    """The device with its index, if this machine has it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"torch cannot use {device!r}: {str(error).splitlines()[0]}") from None


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    row = tensor.ravel()  # which leaves a single element its stride, and `view` would refuse that
    return row.as_strided(row.shape, (1,)).view(torch.uint8)
