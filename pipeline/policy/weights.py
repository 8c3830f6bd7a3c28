"""The tensors that all of a process's copies of the policy share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from pipeline.policy.references import is_plain_tensor, memory_of


class SharedWeights:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors, self.back_to_start = tensors, _save(tensors)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Puts them back after the block, whatever has been done to them."""
        restore = _save(self.tensors)
        try:
            yield
        finally:
            restore()


def among(tensors: Iterable[torch.Tensor], published: Iterable[Any]) -> list[torch.Tensor]:
    """Those of the `tensors` that are `published`, and views of them."""
    theirs = {memory_of(x) for x in published if is_plain_tensor(x) and x.numel()}
    return [x for x in tensors if memory_of(x) in theirs]


def move(tensors: list[torch.Tensor], device: str) -> None:
    """To new memory, as multiprocessing passes them in the sender's. Views stay views."""
    moved = {at: whole.to(device, copy=True) for at, whole in _memories(tensors).items()}
    for x, whole in [(x, moved[memory_of(x)]) for x in tensors]:
        place = x.storage_offset(), x.shape, x.stride()
        view = whole.new_empty(0, dtype=x.dtype).set_(whole.untyped_storage(), *place)
        view = view.conj() if x.is_conj() else view
        x.data = torch._neg_view(view) if x.is_neg() else view


def separate(policy: nn.Module) -> None:
    """Parts any weights that overlap, as a target network's may until its first update."""
    published, end = policy.state_dict(), 0
    named = (*policy.named_parameters(), *policy.named_buffers())
    weights = [x for name, x in named if name in published and is_plain_tensor(x)]
    for x in sorted(weights, key=torch.Tensor.data_ptr):
        if x.data_ptr() < end or x.nbytes > x.untyped_storage().nbytes():  # or it is expanded
            x.data = x.detach().clone()
        else:
            end = x.data_ptr() + x.nbytes


def _save(tensors: list[torch.Tensor]) -> Callable[[], None]:
    """Returns a call that gives each its present memory again, with the present values."""
    before = [x.data for x in tensors]
    whole = _memories(before).values()
    saved = [memory.clone() for memory in whole]

    @torch.inference_mode()
    def restore() -> None:
        for memory, values in zip(whole, saved, strict=True):
            memory.copy_(values)
        for x, data in zip(tensors, before, strict=True):
            x.data = data

    return restore


def _memories(tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """All the bytes that they are views of, by address."""
    distinct = {memory_of(x): x for x in tensors}.items()
    return {at: x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()) for at, x in distinct}
