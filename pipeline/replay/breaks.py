"""Noticing when a user's own rows do not follow one another, so that returns stop at once."""

import logging

import numpy as np

from pipeline.data.part import TERMINATED, TRUNCATED, Part

log = logging.getLogger("pipeline")

_ROWS = 256


class Breaks:
    """Judges by a buffer's first rows."""

    def __init__(self) -> None:
        self._broken = self._rows = 0

    def note_part(self, part: Part) -> None:
        if self._rows < _ROWS:
            unflagged = part.cut & ~(part.columns[TERMINATED] | part.columns[TRUNCATED])
            self.note(int(np.count_nonzero(unflagged)), part.cut.size)

    def note(self, broken: int, rows: int) -> None:
        if self._rows < _ROWS:
            self._broken, self._rows = self._broken + broken, self._rows + rows
            if self._rows >= _ROWS and 2 * self._broken > self._rows:
                log.warning(
                    "Most rows' next_obs is not the next row's obs, so n-step returns and windows "
                    "stop there. add_step follows one environment. For several, use "
                    "Chunk.from_arrays, with time as the first axis."
                )
