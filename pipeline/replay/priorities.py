"""Prioritized replay (Schaul et al., 2015, arXiv:1511.05952) on a 16-ary float64 sum tree."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.data.checks import number
from pipeline.data.intrinsics import prefetch
from pipeline.data.kernel import kernel
from pipeline.replay.memory import Memory

_FAN = 16  # two cache lines
_MAX_MASS = 1e290  # a billion of these still add up


@dataclass
class Prioritized:
    """Draws rows in proportion to their mass, `(priority + eps) ** alpha`.

    A row's `weight` is proportional to `mass ** -beta`. Only `beta` can be changed later.
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "beta" and name in vars(self):
            raise AttributeError(f"{name} is built into the stored masses; only beta can change.")
        super().__setattr__(name, number(name, value, 0, 100))

    def checked(self, values: np.ndarray) -> np.ndarray:
        """The values, flat and as float64. Those that would spoil the sums are refused."""
        values = np.ascontiguousarray(values, np.float64).ravel()
        if (bad := _first_bad(values, self.alpha, self.eps)) >= 0:
            raise ValueError(
                f"Priority number {bad} is {str(values[bad]).replace('nan', 'NaN (nan)')}, but "
                "each must be finite, not negative, and small enough to sum. Nothing was changed."
            )
        return values


class SumTree:
    """Parents are recomputed from their children, never adjusted, so rounding does not build up."""

    def __init__(self, capacity: int, priority: Prioritized, memory: Memory) -> None:
        self._priority, self._shape = priority, (priority.alpha, priority.eps)
        starts, size = [0], capacity
        while len(starts) == 1 or size > 1:
            size = -(-size // _FAN)
            starts.append(starts[-1] + size * _FAN)
        #: Where each level begins, from the leaves up. The last holds the root alone.
        self._starts = np.array(starts)
        self._nodes = memory.array((starts[-1] + 1,), np.float64)
        #: Each slot's priority.
        self.values = memory.array((capacity,), np.float64)
        #: One number: the largest priority so far, or 0.
        self.record = memory.array((1,), np.float64)

    @property
    def total(self) -> float:
        return float(self._nodes[-1])

    @property
    def largest(self) -> float:
        return max(1.0, float(self.record[0]))

    @property
    def nbytes(self) -> int:
        return self._nodes.nbytes + self.values.nbytes

    def set(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Ignores slot -1. A negative value empties its slot."""
        _set(self._nodes, self._starts, self.values, self.record, slots, values, *self._shape)

    def enter(self, slots: np.ndarray, values: np.ndarray | None) -> None:
        """New rows get the last of these values, or else the largest so far."""
        n = len(slots)
        self.set(slots, np.full(n, self.largest) if values is None else values[len(values) - n :])

    def rebuild(self, live: Iterable[np.ndarray]) -> None:
        """Recomputes every node from the priorities in these groups of slots."""
        self._nodes[:] = 0
        for slots in live:
            self.set(slots, self.values[slots])

    def draw(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A slot from each of as many equal shares of the mass, that far in, and its weight."""
        weights = np.empty(len(points), np.float32)
        return _draw(self._nodes, self._starts, points, self._priority.beta, weights), weights


@kernel
def _first_bad(values: np.ndarray, alpha: float, eps: float) -> int:
    limit = min(_MAX_MASS, _MAX_MASS ** (1 / alpha)) - eps
    for i, value in enumerate(values):
        if not 0 <= value <= limit:
            return i
    return -1


@kernel
def _set(
    nodes: np.ndarray,
    starts: np.ndarray,
    priorities: np.ndarray,
    record: np.ndarray,
    slots: np.ndarray,
    values: np.ndarray,
    alpha: float,
    eps: float,
) -> None:
    changed, n, largest = np.empty(len(slots), np.int64), 0, record[0]
    value, mass = -1.0, 0.0
    for i, slot in enumerate(slots):
        if slot >= 0:
            if values[i] != value:
                value = values[i]
                mass = (value + eps) ** alpha if value >= 0 else 0.0
                largest = max(largest, value)
            changed[n], priorities[slot], nodes[slot] = slot, value, mass
            n += 1
    record[0] = largest
    for level in range(len(starts) - 1):
        m = 0
        for i in range(n):  # draws come sorted, so most repeats are neighbours
            parent = changed[i] // _FAN
            if m == 0 or parent != changed[m - 1]:
                changed[m] = parent
                m += 1
        n = m
        for parent in changed[:n]:
            at = starts[level] + parent * _FAN
            left = _sum4(nodes, at) + _sum4(nodes, at + 4)
            right = _sum4(nodes, at + 8) + _sum4(nodes, at + 12)
            nodes[starts[level + 1] + parent] = left + right


@kernel
def _draw(
    nodes: np.ndarray, starts: np.ndarray, points: np.ndarray, beta: float, weights: np.ndarray
) -> np.ndarray:
    left, node = np.empty(len(points)), np.zeros(len(points), np.int64)
    share = nodes[-1] / len(points)
    for i, point in enumerate(points):
        left[i] = (point + i) * share
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(node)):
            at = starts[level] + node[i] * _FAN
            a, b = _sum4(nodes, at), _sum4(nodes, at + 4)
            quarter, rest = _pick(a, b, _sum4(nodes, at + 8), _sum4(nodes, at + 12), left[i])
            at += 4 * quarter
            child, left[i] = _pick(nodes[at], nodes[at + 1], nodes[at + 2], nodes[at + 3], rest)
            node[i] = node[i] * _FAN + 4 * quarter + child
            below = starts[max(level - 1, 0)] + node[i] * _FAN
            prefetch(nodes, below)
            prefetch(nodes, below + _FAN // 2)
    least = np.inf
    for slot in node:
        least = min(least, nodes[slot])
    for i, slot in enumerate(node):
        weights[i] = (least / nodes[slot]) ** beta
    return node


@kernel
def _sum4(nodes: np.ndarray, start: int) -> float:
    at, one = np.uint64(start), np.uint64(1)
    return (nodes[at] + nodes[at + one]) + (nodes[at + one + one] + nodes[at + np.uint64(3)])  # type: ignore[no-any-return]


@kernel
def _pick(a: float, b: float, c: float, d: float, target: float) -> tuple[int, float]:
    """Which of four masses the target falls in, and how far in. It is never an empty one."""
    past_c = (a + b + c <= target) & (d > 0)
    past_b = (a + b <= target) & (c + d > 0)
    past_a = (a <= target) & (b + c + d > 0)
    return past_a + past_b + past_c, target - (a * past_a + b * past_b + c * past_c)
