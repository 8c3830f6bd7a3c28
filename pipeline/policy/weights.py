"""The tensors that all of a process's copies of the policy share."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pipeline.policy.references import is_plain_tensor


class SharedWeights:
    """Of these `tensors`, the ones that are `published`, and views of them."""

    def __init__(self, published: Iterable[Any], tensors: Iterable[torch.Tensor]) -> None:
        theirs = {_memory(x) for x in published if is_plain_tensor(x) and x.numel()}
        self.tensors = [x for x in tensors if _memory(x) in theirs]
        memo: dict[int, Any] = {}
        for x in self.tensors:  # multiprocessing passes them in memory that the sender shares
            x.data = copy.deepcopy(x.detach(), memo)
        self.back_to_start = _save(self.tensors)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Puts them back after the block, whatever has been done to them."""
        restore = _save(self.tensors)
        try:
            yield
        finally:
            restore()

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        with self.kept():
            self.back_to_start()
            yield


def _save(tensors: list[torch.Tensor]) -> Callable[[], None]:
    """Returns a call that gives each its present memory again, with the present values."""
    before = [x.data for x in tensors]
    distinct = {_memory(x): x for x in before}.values()
    whole = [x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()) for x in distinct]
    saved = [memory.clone() for memory in whole]

    @torch.inference_mode()
    def restore() -> None:
        for memory, values in zip(whole, saved, strict=True):
            memory.copy_(values)
        for x, data in zip(tensors, before, strict=True):
            x.data = data

    return restore


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
