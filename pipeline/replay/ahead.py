"""Uniform samples that are drawn before they are asked for."""

from collections.abc import Callable

import numpy as np
import torch

from pipeline.data.batches import Batch, at_once, split
from pipeline.data.tensors import CPU
from pipeline.data.tree import flatten
from pipeline.replay.store import Store


class Ahead:
    """Draws together as many samples as were asked for between the store's last two changes.

    What goes unused is given back to the random generator, so the samples are exactly those that
    drawing one at a time would give. Call `give_back` before anything else uses the generator.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._n = store, 0
        #: Says which ids were live.
        self._ids = b""
        #: Samples of that size from those rows: so far, and in the run before.
        self._given = self._expected = 0
        self._columns: list[str] | None = None
        self._row_bytes = 0
        self._ready: list[Batch] = []
        self._drawn_in: tuple = ()

    def sample(
        self,
        rings: np.ndarray,
        n: int,
        device: torch.device,
        columns: list[str] | None,
        draw: Callable[..., Batch],
    ) -> Batch:
        if columns != self._columns:
            self.give_back()
            self._columns, self._row_bytes, self._given, self._expected = columns, 0, 0, 0
        ids = rings.tobytes()
        if (
            ids != self._ids
            or n != self._n
            or (self._ready and self._drawn_in != self._now(device))
        ):
            self.give_back()
            self._n, self._ids, self._expected, self._given = n, ids, self._given, 0
        wanted = abs(self._expected - self._given)  # past what was expected, it doubles
        self._given += 1
        if self._ready:
            return self._ready.pop()
        if wanted > 1 and (count := min(wanted, self._most(n, device))) > 1:
            self._drawn_in = self._now(device)
            self._ready = split(draw(rings, n, device, columns, count), n)[::-1]
            return self._ready.pop()
        batch = draw(rings, n, device, columns, 1)
        self._row_bytes = self._row_bytes or sum(x.nbytes for x in flatten(batch).values()) // n
        return batch

    def give_back(self) -> None:
        """Leaves the random generator as if only the samples given had been drawn."""
        if unused := self._ready:
            self._ready = []
            self._drawn_in[0].bit_generator.advance(-len(unused) * self._n)

    def _most(self, n: int, device: torch.device) -> int:
        """Rows that pass through the host go at its pace, and a GPU should not wait for many."""
        return at_once(n, self._row_bytes, device if device == self._store.device else CPU)

    def _now(self, device: torch.device) -> tuple:
        """What else a sample depends on. A shared buffer has a generator for each process."""
        stream = device != CPU and device.type == "cuda" and torch.cuda.current_stream(device.index)
        return self._store.rng, device, stream, torch.is_inference_mode_enabled()
