"""The sizes that kernels are compiled for, and the conditions under which they hold.

The graph is traced again with symbols of a ShapeEnv of our own. The program's is then left as it was, and ours learns
every assumption that the compiler makes. One of them is that no symbol is 0 or 1, and Inductor relies on it for values
as well as for shapes. A batch of one is the commonest call, so the graph is also compiled with such sizes fixed at 1.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import LocalSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, constrain_range
from torch.utils._sympy.value_ranges import ValueRanges

from graphpickle._compiler.inductor.layouts import dimension_order, flat_sizes, hint_of
from graphpickle._compiler.inductor.patches import replaced

Ranges = Mapping[sympy.Expr, ValueRanges]

_HUGE = 1 << 62
_MOST_COMBINED = 2  # each choice of ones is a whole compilation, and n sizes make 2 ** n choices
_MOST_ALONE = 4


def choices_of_ones(examples: Sequence[object], ranges: Ranges) -> list[tuple[sympy.Expr, ...]]:
    """The sets of the program's dynamic sizes for which kernels are built with each of them 1.

    Nothing tells which size is the batch. Of a few, it may be any. Of more, it is taken to be the first in its input.
    """
    by_input = [[size.node.expr for size in flat_sizes([example]) if _may_be_one(size, ranges)] for example in examples]
    sizes = tuple(dict.fromkeys(itertools.chain.from_iterable(by_input)))
    if len(sizes) > _MOST_COMBINED:
        sizes = tuple(dict.fromkeys(of_input[0] for of_input in by_input if of_input))
    return list(dict.fromkeys([*((size,) for size in sizes[:_MOST_ALONE]), sizes])) if sizes else []


def _may_be_one(size: object, ranges: Ranges) -> bool:
    if not isinstance(size, torch.SymInt) or not size.node.expr.is_symbol:
        return False
    return size.node.expr not in ranges or ranges[size.node.expr].lower <= 2  # a program accepts 1 for a minimum of 2


def fake_like(example: Any, sizes: Sequence[Any]) -> Any:
    """A dense tensor in the example's order of dimensions or, for an integer, its only size."""
    if not isinstance(example, torch.Tensor):
        return sizes[0]
    strides, stride = [0] * len(sizes), 1
    for dimension in reversed(dimension_order(example)):
        strides[dimension] = stride
        stride = stride * torch.sym_max(sizes[dimension], 1)
    return torch.empty_strided(sizes, strides, dtype=example.dtype, device=example.device)


def fake_weights(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.empty_strided(w.shape, w.stride(), dtype=w.dtype, device=w.device) for w in weights]


class Symbols:
    """A new symbol for each distinct size. Tracing finds those relations between them on which the graph relies."""

    def __init__(self, ranges: Ranges, ones: Collection[sympy.Expr]) -> None:
        self.shape_env = ShapeEnv(duck_shape=False)
        self._ranges = ranges
        self._ones = dict.fromkeys(ones, sympy.S.One)
        self._symbols: dict[sympy.Expr, torch.SymInt] = {}

    def sizes_like(self, example: object) -> list[int | torch.SymInt]:
        return [self._size(size) for size in flat_sizes([example])]

    @contextlib.contextmanager
    def free_choice_of_convolution(self) -> Iterator[None]:
        """Kernels call torch for a convolution, which picks its algorithm then. The tracer's guess is no assumption."""
        unguarded = self.shape_env.suppress_guards()(torch._C._select_conv_backend)
        with replaced(torch._C, "_select_conv_backend", unguarded):
            yield

    def conditions(self, sizes: Sequence[Any]) -> str:
        """All that has been assumed of these sizes, as an expression that calls them L["t0"], L["t1"] and so on."""
        return self.shape_env.produce_guards_expression(sizes, ignore_static=False) or "True"

    def _size(self, size: int | torch.SymInt) -> int | torch.SymInt:
        if not isinstance(size, torch.SymInt):
            return size
        expression = size.node.expr
        if (fixed := expression.xreplace(self._ones)).is_number:
            return int(fixed)
        if expression not in self._symbols:
            self._symbols[expression] = self._new_symbol(max(hint_of(size), 2), self._ranges.get(expression))
        return self._symbols[expression]

    def _new_symbol(self, hint: int, bounds: ValueRanges | None) -> torch.SymInt:
        source = LocalSource(f"size_{len(self._symbols)}")
        symbol = self.shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        size: Any = self.shape_env.create_symintnode(symbol, hint=hint, source=source)
        if bounds is not None:
            upper = int(bounds.upper) if bounds.upper < _HUGE else None
            constrain_range(size, min=int(max(bounds.lower, 2)), max=upper)
        return size
