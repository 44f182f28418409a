"""Lining up two sequences in linear time, so that one inserted item does not shift all that follow."""

from collections.abc import Hashable, Sequence
from itertools import zip_longest

Alignment = list[tuple[int | None, int | None]]

_RUN = 3  # Equal items in a row that end a stretch of changes.


def align(a: Sequence[Hashable], b: Sequence[Hashable]) -> Alignment:
    """Every index of both, in order, each beside its partner or beside None."""
    pairs: Alignment = []
    i = j = 0
    while i < len(a) or j < len(b):
        if i < len(a) and j < len(b) and a[i] == b[j]:
            pairs.append((i, j))
            i, j = i + 1, j + 1
            continue
        next_i, next_j = _next_run(a, b, i, j)
        pairs += zip_longest(range(i, next_i), range(j, next_j))
        i, j = next_i, next_j
    return pairs


def _next_run(a: Sequence[Hashable], b: Sequence[Hashable], i: int, j: int) -> tuple[int, int]:
    """The nearest places from which the two agree again. It looks no further than it then skips."""
    runs_in_a: dict[tuple[Hashable, ...], int] = {}
    runs_in_b: dict[tuple[Hashable, ...], int] = {}
    while True:
        run_a, run_b = tuple(a[i : i + _RUN]), tuple(b[j : j + _RUN])
        runs_in_a.setdefault(run_a, min(i, len(a)))
        runs_in_b.setdefault(run_b, min(j, len(b)))
        if run_a == run_b:
            return runs_in_a[run_a], runs_in_b[run_b]
        for run in (run_a, run_b):
            if run in runs_in_a and run in runs_in_b:
                return runs_in_a[run], runs_in_b[run]
        i, j = i + 1, j + 1
