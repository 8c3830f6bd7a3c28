"""torch's names for dtypes and devices."""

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
