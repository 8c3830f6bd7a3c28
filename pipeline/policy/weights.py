"""The tensors that all of a process's copies of the policy share."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from pipeline.policy.references import is_plain_tensor, memory_of


class SharedWeights:
    """Of these `tensors`, the ones that are `published`, and views of them."""

    def __init__(self, published: Iterable[Any], tensors: Iterable[torch.Tensor]) -> None:
        theirs = {memory_of(x) for x in published if is_plain_tensor(x) and x.numel()}
        self.tensors = [x for x in tensors if memory_of(x) in theirs]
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


def separate(policy: nn.Module) -> None:
    """Parts any weights that overlap, as a target network's may until its first update."""
    published, end = policy.state_dict(), 0
    named = (*policy.named_parameters(), *policy.named_buffers())
    weights = [x for name, x in named if name in published and is_plain_tensor(x)]
    for x in sorted(weights, key=torch.Tensor.data_ptr):
        if x.data_ptr() < end:
            x.data = x.detach().clone()
        else:
            end = x.data_ptr() + x.nbytes


def _save(tensors: list[torch.Tensor]) -> Callable[[], None]:
    """Returns a call that gives each its present memory again, with the present values."""
    before = [x.data for x in tensors]
    distinct = {memory_of(x): x for x in before}.values()
    whole = [x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()) for x in distinct]
    saved = [memory.clone() for memory in whole]

    @torch.inference_mode()
    def restore() -> None:
        for memory, values in zip(whole, saved, strict=True):
            memory.copy_(values)
        for x, data in zip(tensors, before, strict=True):
            x.data = data

    return restore
