"""The DataLoader of reinforcement learning.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that the
collector and `pipeline --help` start without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
