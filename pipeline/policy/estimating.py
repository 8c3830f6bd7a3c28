"""Importing this loads numba and the estimators' kernel, ahead of the first chunk that needs it."""

import numpy as np

from pipeline.data.estimators import gae

gae(*np.zeros((5, 1), np.float32))
