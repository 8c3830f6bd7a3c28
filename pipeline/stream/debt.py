"""Keeping the rows that `batches` draws from a buffer in step with those that it adds."""

from fractions import Fraction


class Debt:
    """It lasts from one call of `batches` to the next."""

    def __init__(self) -> None:
        #: Rows yet to be drawn. Whole ones are apart, for speed.
        self.rows, self._fraction = 0, Fraction()
        #: Rows yet to be added before any are drawn.
        self.missing = 0
        #: Rows that count towards `min_size`. A pool can evict some before it holds that many.
        self._counted = self._held = 0

    def resume(self, min_size: int, held: int) -> None:
        """A buffer that its user has dropped rows from must reach `min_size` again."""
        self._counted = held if held < self._held else max(held, self._counted)
        self.missing, self._held = max(0, min_size - self._counted), held

    def add(self, added: int, ratio: Fraction, held: int) -> None:
        owed = self.rows + self._fraction + ratio * max(0, added - self.missing)
        self.rows, self._fraction = divmod(owed, 1)
        self.missing = max(0, self.missing - added)
        self._counted, self._held = self._counted + added, held
