"""The sizes that kernels are compiled for, and the conditions under which they hold.

The graph is traced again with symbols of a ShapeEnv of our own. The program's is then left as it was, and ours learns
every assumption that the compiler makes.

Both export and the compiler assume that no symbol is 1, though a program accepts that, and a batch of one is the
commonest call. The assumption is wrong where it gave some tensor a shape that it does not have at 1, as in `x[:2]` or
`x.squeeze(0)`. So the graph is run on fake inputs with such sizes, and the kernels take them if every shape is right.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.source import LocalSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, constrain_range

from graphpickle._torch import pytrees
from graphpickle.compiled.kernels import flat_sizes

_HUGE = 1 << 62
_AT_LEAST_TWO = re.compile(r"2 <= (L\['t\d+'\])")
_MOST_COMBINED = 3  # every choice of ones is tried for this many symbols; for more, each alone and all together


def hint_of(size: Any) -> int:
    return size if type(size) is int else size.node.hint


def dimension_order(example: object) -> tuple[int, ...]:
    """From the outermost in memory, so that a model exported with channels last takes such inputs as they are."""
    strides = [hint_of(stride) for stride in example.stride()] if isinstance(example, torch.Tensor) else []
    dimensions = range(len(strides))
    return tuple(dimensions if 0 in strides else sorted(dimensions, key=lambda dimension: -strides[dimension]))


def is_dense(example: object) -> bool:
    """Whether it is a tensor whose elements fill their memory, each once."""
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
        return False
    elements = 1
    for dimension in reversed(dimension_order(example)):
        size = hint_of(example.shape[dimension])
        if size != 1 and hint_of(example.stride(dimension)) != elements:
            return False
        elements *= size
    return True


def fake_like(example: Any, sizes: Sequence[Any]) -> Any:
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

    def __init__(self, ranges: Mapping[Any, Any]) -> None:
        self.shape_env = ShapeEnv(duck_shape=False)
        self._ranges = ranges
        self._symbols: dict[Any, Any] = {}

    def like(self, example: Any) -> Any:
        return fake_like(example, [self._size(size) for size in flat_sizes([example])])

    @contextlib.contextmanager
    def free_choice_of_convolution(self) -> Iterator[None]:
        """Kernels call torch for a convolution, which picks its algorithm then. The tracer's guess is no assumption."""
        unguarded = self.shape_env.suppress_guards()(torch._C._select_conv_backend)
        with mock.patch.object(torch._C, "_select_conv_backend", unguarded):
            yield

    def conditions(self, sizes: list[Any], allowed_ones: set[tuple[int, ...]]) -> str:
        """`allowed_ones` holds the positions of all the symbolic sizes that are 1, for each choice that is sound."""
        guards = (self.shape_env.produce_guards_expression(sizes) or "True").split(" and ")
        relaxed = [f"1 <= {found[1]}" if (found := _AT_LEAST_TWO.fullmatch(guard)) else guard for guard in guards]
        symbolic = [position for position, size in enumerate(sizes) if isinstance(size, torch.SymInt)]
        are_ones = "".join(f"L['t{position}'] == 1, " for position in symbolic)
        choices = {tuple(position in ones for position in symbolic) for ones in {(), *allowed_ones}}
        return " and ".join([f"({are_ones}) in {sorted(choices)}", *relaxed])

    def _size(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            return int(size)
        expression = size.node.expr
        if expression not in self._symbols:
            self._symbols[expression] = self._new_symbol(max(hint_of(size), 2), self._ranges.get(expression))
        return self._symbols[expression]

    def _new_symbol(self, hint: int, bounds: Any) -> Any:
        source = LocalSource(f"size_{len(self._symbols)}")
        symbol = self.shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        size: Any = self.shape_env.create_symintnode(symbol, hint=hint, source=source)
        if bounds is not None:
            upper = int(bounds.upper) if bounds.upper < _HUGE else None
            constrain_range(size, min=int(max(bounds.lower, 2)), max=upper)
        return size


def sound_ones(
    graph: fx.GraphModule, weights: Sequence[torch.Tensor], examples: Sequence[Any], ranges: Mapping[Any, Any]
) -> set[tuple[int, ...]]:
    """The choices of positions in flat_sizes() that may be 1."""
    sizes = flat_sizes(examples)
    places = {position: size.node.expr for position, size in enumerate(sizes) if isinstance(size, torch.SymInt)}
    hints = {symbol: hint_of(sizes[position]) for position, symbol in places.items() if symbol.is_symbol}
    candidates = [symbol for symbol in hints if symbol not in ranges or ranges[symbol].lower <= 2]
    counts = range(1, len(candidates) + 1) if len(candidates) <= _MOST_COMBINED else (1, len(candidates))
    mode, sound = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), set()
    for ones in itertools.chain.from_iterable(itertools.combinations(candidates, count) for count in counts):
        shapes = _Shapes(graph, {**hints, **dict.fromkeys(ones, 1)})
        # Whatever an operator raises at these sizes, the graph will raise when it is called with them.
        with mode, torch.no_grad(), contextlib.suppress(Exception):
            inputs = [fake_like(value, list(map(shapes.predicted, flat_sizes([value])))) for value in examples]
            shapes.run(*fake_weights(weights), *inputs)
            sound.add(tuple(position for position in places if flat_sizes(inputs)[position] == 1))
    return sound


class _Shapes(fx.Interpreter):
    """Raises if a node's sizes are not those that its example value predicts."""

    def __init__(self, module: fx.GraphModule, values: dict[Any, int]) -> None:
        super().__init__(module)
        self._values = values
        self._predictions: dict[Any, int] = {}

    def predicted(self, size: Any) -> int:
        if not isinstance(size, torch.SymInt):
            return size
        expression = size.node.expr
        if expression not in self._predictions:
            is_affected = expression.free_symbols & self._values.keys()
            self._predictions[expression] = int(expression.subs(self._values)) if is_affected else hint_of(size)
        return self._predictions[expression]

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if isinstance(result, fx.GraphModule):
            return lambda *inputs: _Shapes(result, self._values).run(*inputs)
        if node.op == "call_function" and "val" in node.meta:
            expected, found = _sizes_in(node.meta["val"]), _sizes_in(result)
            for size, actual in zip(expected, found, strict=True):
                is_known = hint_of(size) is not None and type(actual) is int  # or else it depends on data
                if is_known and self.predicted(size) != actual:
                    raise ValueError(f"{node.name} has another shape")
        return result


def _sizes_in(value: object) -> list[Any]:
    leaves = pytrees.flatten(value)[0]
    return flat_sizes([leaf for leaf in leaves if isinstance(leaf, torch.Tensor | torch.SymInt) or type(leaf) is int])
