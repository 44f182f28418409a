"""What rules are written with. A rule runs on FX proxies, so each operator that it calls becomes a node."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import fx
from torch.fx.node import Argument, Target

from graphpickle._devices.examples import Example, Recorded
from graphpickle._devices.torch_private.operators import Overload, converted
from graphpickle.errors import DeviceError

aten = torch.ops.aten
_NO_TENSOR = "it has a constant where a tensor belongs"

Value = fx.Proxy  # a tensor of the graph
Size = int  # a number, or a proxy that takes part in arithmetic as the number would


@dataclasses.dataclass(frozen=True)
class LaidOut:
    """A result, and how the original operator lays it out. That serves where no strides were saved."""

    value: Value
    like: Value | tuple[int, ...]  # a tensor of the same shape, or the dimensions, outermost in memory first


@dataclasses.dataclass(frozen=True)
class StandIn:
    """Zeros, for a result that only the original backend's own kernels would read. A saved shape and dtype win."""

    near: Value  # a tensor on the right device
    shape: Sequence[Size] = (0,)
    dtype: torch.dtype | None = None

    def made(self, example: Recorded = None) -> Value:
        shape, dtype = self.shape, self.dtype
        if isinstance(example, Example) and min(example.shape, default=0) >= 0:
            shape, dtype = example.shape, getattr(torch, example.dtype)
        with _OnlyOnProxies():
            return aten.new_zeros.default(self.near, list(shape), dtype=dtype)


Result = Value | LaidOut | StandIn | Size | None | Sequence["Result"]
Translate = Callable[..., Result]
Arguments = Mapping[str, object]  # by name, as the tables have them: a tensor is just something other than None
Objection = Callable[[Arguments, Arguments], str | None]
F = TypeVar("F", bound=Translate)


class DeviceRule(NamedTuple):
    translate: Translate
    source: str | None  # the types of device that it applies between; None for any
    target: str | None = None
    # From the positional and the keyword-only arguments: why this call has no faithful translation.
    objection: Objection | None = None
    knows_schema: bool = False  # it fills in the defaults itself, so the operator need not be registered


class _OnlyOnProxies(torch.overrides.TorchFunctionMode):
    """A payload may put a number where a tensor belongs. An operator that got no proxy would then really run."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[Argument, ...] = (),
        kwargs: dict[str, Argument] | None = None,
    ) -> object:
        leaves: list[object] = []
        fx.node.map_aggregate((args, kwargs), leaves.append)
        if isinstance(function, Overload) and not any(isinstance(leaf, fx.Proxy) for leaf in leaves):
            raise DeviceError(_NO_TENSOR)
        return function(*args, **(kwargs or {}))


class RuleSet:
    """The built-in rules of one module, for the operators of one namespace below torch.ops."""

    def __init__(self, namespace: str = "aten", *, knows_schemas: bool = False) -> None:
        self._namespace, self._knows_schemas = namespace, knows_schemas
        self.by_overload: dict[str, DeviceRule] = {}

    def add(self, source: str | None, *names: str, objection: Objection | None = None) -> Callable[[F], F]:
        """An operator's name alone stands for its default overload."""

        def register(translate: F) -> F:
            def guarded(*args: object, **kwargs: object) -> Result:
                with _OnlyOnProxies():
                    return translate(*args, **kwargs)

            rule = DeviceRule(guarded, source, objection=objection, knows_schema=self._knows_schemas)
            for name in names:
                overload = name if "." in name else f"{name}.default"
                self.by_overload[f"{self._namespace}.{overload}"] = rule
            return translate

        return register


class Builder(fx.proxy.GraphAppendingTracer):
    """Records the nodes that a rule adds in the place of `node`. `destination` is the new type of device."""

    def __init__(self, node: fx.Node, examples: Mapping[fx.Node, Recorded], destination: str) -> None:
        super().__init__(node.graph)
        self.examples, self.destination = examples, destination
        self.saved_results = examples.get(node)
        self.made: list[fx.Node] = []

    def create_node(
        self,
        kind: str,
        target: Target,
        args: tuple[Argument, ...],
        kwargs: dict[str, Argument],
        name: str | None = None,
        type_expr: object = None,
    ) -> fx.Node:
        self.made.append(self.graph.create_node(kind, target, args, kwargs, name, type_expr))
        return self.made[-1]


def builder_of(tensor: Value) -> Builder:
    builder = getattr(tensor, "tracer", None)
    if not isinstance(builder, Builder):
        raise DeviceError(_NO_TENSOR)
    return builder


def saved(tensor: Value | None) -> Example | None:
    """What the payload recorded of an argument of the rule."""
    example = builder_of(tensor).examples.get(tensor.node) if isinstance(tensor, fx.Proxy) else None
    return example if isinstance(example, Example) else None


def size(tensor: Value, dim: int) -> Size:
    """A number where the saved size is one. Otherwise it is asked of the tensor when the graph runs."""
    example = saved(tensor)
    return example.shape[dim] if example and example.shape[dim] >= 0 else aten.sym_size.int(tensor, dim)


def same_size(a: Value, b: Value, dim: int) -> bool:
    """Whether the sizes are known to be equal."""
    first, second = saved(a), saved(b)
    return first is not None and second is not None and first.shape[dim] == second.shape[dim]


def cast(tensor: Value, dtype: torch.dtype) -> Value:
    if not isinstance(dtype, torch.dtype | fx.Proxy):  # torch takes any number for a dtype, and crashes on a wrong one
        raise DeviceError(f"it has {dtype!r} where a dtype belongs")
    return converted(tensor, dtype=dtype)


def widened(tensor: Value) -> Value:
    """In the precision that kernels accumulate in: float32, or float64 for float64."""
    if saved(tensor) is None:  # type promotion does it, whatever the dtype turns out to be
        return aten.mul.Tensor(tensor, aten.new_ones.default(tensor, [1], dtype=torch.float32))
    return tensor if _is_wide(tensor) else cast(tensor, torch.float32)


def cast_like(tensor: Value, model: Value) -> Value:
    """Undoes `widened`."""
    return tensor if _is_wide(model) else aten.type_as.default(tensor, model)


def _is_wide(tensor: Value) -> bool:
    example = saved(tensor)
    return example is not None and example.dtype in ("float32", "float64")


def in_order(tensor: Value, order: Sequence[int]) -> Value:
    """The same values, dense in memory with these dimensions outermost first. Copies only if it has to."""
    if list(order) == sorted(order):
        return aten.contiguous.default(tensor)
    dense = aten.contiguous.default(aten.permute.default(tensor, list(order)))
    return aten.permute.default(dense, sorted(range(len(order)), key=order.__getitem__))


def total(*terms: Value | None) -> Value:
    """The sum of the terms that are not None."""
    result, *others = [term for term in terms if term is not None]
    for term in others:
        result = aten.add.Tensor(result, term)
    return result
