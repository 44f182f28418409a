"""The guards that a backend adds to Dynamo's trace, so that a stored graph is reused only with all of them."""

from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import guard_scalar

from graphpickle._compiler.dependency import Dependency
from graphpickle._compiler.dynamo.sources import Sources
from graphpickle._compiler.guards.kinds import Condition, Value
from graphpickle._compiler.guards.translate import frame_sources
from graphpickle._compiler.introspect.values import graph_nodes


class Symbols:
    """The symbolic sizes and floats of one graph. Make this before the backend runs."""

    def __init__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> None:
        self._context = TracingContext.get()
        fake_mode: Any = self._context.fake_mode
        self._shape_env = fake_mode.shape_env
        self._sizes = [value for value in inputs if isinstance(value, torch.SymInt) and value.node.hint is not None]
        examples: list[Any] = [*inputs, *(node.meta.get("example_value") for node in graph_nodes(graph))]
        self._by_name = {str(value.node._expr): value for value in examples if _is_backed_symbol(value)}
        self._size_symbols = {symbol for size in self._sizes for symbol in size.node.expr.free_symbols}
        self._count_before, self._others_before = len(self._shape_env.guards), self._count_other_guards()

    def sources(self) -> Sources:
        """The present values: those of the sizes as `L['t0']` and so on, and that of any symbol by its name."""
        sizes = {f"t{position}": size.node.hint for position, size in enumerate(self._sizes)}
        return frame_sources(sizes | {name: value.node.hint for name, value in self._by_name.items()}, {})

    def assumptions(self) -> list[str]:
        """The guards on floats so far. The backend may rely on Dynamo's without adding one of its own."""
        guards = [guard.expr for guard in self._shape_env.guards if not self._is_about_sizes(guard.expr)]
        return [f"guard {expr}" for expr in guards if not self._by_name.keys().isdisjoint(map(str, expr.free_symbols))]

    def guards(self) -> list[Dependency]:
        """Once the backend has run: the conditions on the sizes, and the value of each float that it looked at."""
        pruned = self._shape_env.get_pruned_guards(self._sizes)
        conditions = self._shape_env.produce_guards_expression(self._sizes, guards=pruned) or "True"
        return [
            Condition(conditions),
            *(Value(f"L[{name!r}]") for name in sorted(self._specialized() & self._by_name.keys())),
        ]

    def has_other_guards(self) -> bool:
        """Whether the backend has added any that `guards` cannot express, such as AOTAutograd's on overlap."""
        return self._count_other_guards() != self._others_before or not self._specialized() <= self._by_name.keys()

    def add_to_trace(self, guards: list[Dependency]) -> None:
        """For a hit. Evaluating a condition on symbols makes it a guard of the present trace."""
        for guard in guards:
            if isinstance(guard, Condition):
                bool(self._shape_env.evaluate_guards_expression(guard.source, self._sizes))
            elif isinstance(guard, Value):
                guard_scalar(self._by_name[guard.source[3:-2]])

    def _specialized(self) -> set[str]:
        added = [guard.expr for guard in self._shape_env.guards[self._count_before :]]
        return {str(symbol) for expr in added if not self._is_about_sizes(expr) for symbol in expr.free_symbols}

    def _is_about_sizes(self, expression: Any) -> bool:
        return expression.free_symbols <= self._size_symbols

    def _count_other_guards(self) -> int:
        guards = self._context.guards_context
        return len(guards.aotautograd_guards) + len(guards.dynamo_guards)


def _is_backed_symbol(value: Any) -> bool:
    is_symbolic = type(value) in (torch.SymInt, torch.SymFloat) and not value.node.is_nested_int()
    return is_symbolic and value.node._expr.is_Symbol and value.node.hint is not None
