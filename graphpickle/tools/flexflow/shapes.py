"""Shapes of which only a part is known, as in a graph without metadata."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import zip_longest


@dataclass(frozen=True)
class Unknown:
    """A size that is not known. Two with the same origin are equal."""

    origin: Hashable = field(default_factory=object)


class Measured(int):
    """A size that the graph reads from a tensor, and that would follow the batch size where a literal would not."""


Size = int | Unknown


@dataclass(frozen=True, eq=False)
class Shape:
    """All sizes if `ranked`; otherwise only the last few."""

    sizes: tuple[Size, ...] = ()
    ranked: bool = False

    @property
    def rank(self) -> int | None:
        return len(self.sizes) if self.ranked else None

    def size(self, axis: int) -> Size:
        return self.sizes[axis] if self._holds(axis) else Unknown((self, axis))

    def position(self, axis: int) -> int:
        """The axis counted from the front, if the rank is known."""
        return axis + len(self.sizes) if self.ranked and axis < 0 else axis

    def resized(self, axis: int, size: Size) -> "Shape":
        if not self._holds(axis):
            return Shape((size,) if axis == -1 else ())
        sizes = list(self.sizes)
        sizes[axis] = size
        return Shape(tuple(sizes), self.ranked)

    def extended(self, size: Size) -> "Shape":
        return Shape((*self.sizes, size), self.ranked)

    def _holds(self, axis: int) -> bool:
        return -len(self.sizes) <= axis < (len(self.sizes) if self.ranked else 0)


def ranked(*sizes: Size) -> Shape:
    return Shape(sizes, True)


def broadcast(a: Shape, b: Shape) -> Shape:
    if a is b:
        return a
    columns = zip_longest(a.sizes[::-1], b.sizes[::-1])
    sizes = [_broadcast_size(_padded(first, a), _padded(second, b)) for first, second in columns]
    return Shape(tuple(sizes[::-1]), a.ranked and b.ranked)


def _padded(size: Size | None, shape: Shape) -> Size:
    if size is not None:
        return size
    return 1 if shape.ranked else Unknown()


def _broadcast_size(a: Size, b: Size) -> Size:
    candidates = {a, b} - {1} or {1}
    known = [size for size in candidates if isinstance(size, int)]
    if known:
        return known[0]
    return candidates.pop() if len(candidates) == 1 else Unknown()


def product(sizes: Iterable[Size]) -> Size:
    known, unknown = 1, []
    for size in sizes:
        if isinstance(size, int):
            known *= size
        else:
            unknown.append(size)
    if not unknown:
        return known
    return unknown[0] if known == 1 and len(unknown) == 1 else Unknown()


def divided_up(size: int, divisor: int) -> int:
    return -(-size // divisor)


def differ(a: Size | None, b: Size | None) -> bool:
    """Whether two sizes or ranks are known not to be equal."""
    return isinstance(a, int) and isinstance(b, int) and a != b
