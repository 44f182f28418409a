"""What a payload may cost, counted before each step is taken.

Time and memory share one unit, the nanosecond: a byte of memory counts as eight, so that 2 s is also 250 MB. The
prices are estimates, but they depend on the payload alone, so a save can tell what a load will say. A small payload
gets a fixed allowance, and a larger one gets more for each of its bytes. Each node brings a little of its own.
"""

import dataclasses
from collections.abc import Callable, Sequence

from graphpickle.errors import LimitError
from graphpickle.options import Limits

BYTE = 8
MICROSECOND = 1000

_SMALL_PAYLOAD = 1_000_000
_ALLOWANCE = 2_000_000 * MICROSECOND
_FOR_EACH_NODE = 8 * MICROSECOND
_FRAME_BYTE = 2 * BYTE  # max_compression_ratio counts bytes of frames, which are held packed and unpacked
_DEFAULT_RATIO = Limits().max_compression_ratio

Count = Callable[[int], int]
"""Gives a cost, or an upper bound of it. It may stop counting once the cost exceeds its argument."""


class Budget:
    def __init__(self, limits: Limits, payload_bytes: int) -> None:
        self.limits = limits
        self.payload_bytes = payload_bytes
        self._spent = 0
        self._for_nodes = 0
        self._estimates: list[tuple[int, Sequence[Count]]] = []

    def spend(self, cost: int) -> None:
        self._spent += cost
        while self._spent > self._allowed() and self._estimates:
            estimate, (count, *closer) = self._estimates.pop(0)
            counted = count(self._enough())
            self._spent += counted - estimate
            if closer:
                self._estimates.append((counted, closer))
        if self._spent > self._allowed():
            self._overdraw()

    def spend_at_most(self, estimate: int, *counts: Count) -> None:
        """For a cost that is slow to count. Each count is closer than the last, and is made only if it matters."""
        self._estimates.append((estimate, counts))
        self.spend(estimate)

    def allow_nodes(self, count: int) -> None:
        self._for_nodes += count * _FOR_EACH_NODE

    def _allowed(self) -> int:
        ratio = self.limits.max_compression_ratio
        if self.payload_bytes < _SMALL_PAYLOAD and ratio <= _DEFAULT_RATIO:
            return self._for_nodes + _ALLOWANCE
        return self._for_nodes + max(_ALLOWANCE, ratio * self.payload_bytes * _FRAME_BYTE)

    def _enough(self) -> int:
        """A cost that alone would overdraw the budget."""
        return self._allowed()

    def _overdraw(self) -> None:
        ratio = self.limits.max_compression_ratio
        needed = -(-self._spent // (self.payload_bytes * _FRAME_BYTE))
        raise LimitError("max_compression_ratio", ratio, max(needed, ratio + 1, _DEFAULT_RATIO + 1))


class SaveBudget(Budget):
    """Never runs out: `payload_bytes` grows to the size at which a load with the default limits would not."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(dataclasses.replace(limits, max_compression_ratio=_DEFAULT_RATIO), 0)

    def _enough(self) -> int:
        return 1 << 62

    def _overdraw(self) -> None:
        self.payload_bytes = max(_SMALL_PAYLOAD, -(-self._spent // (_DEFAULT_RATIO * _FRAME_BYTE)))
