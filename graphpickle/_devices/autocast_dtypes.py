"""Backends differ in the operators that autocast covers. Casts give those the dtype that they were saved with."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from graphpickle._devices.calls import OPERATOR_PREFIX, Call, overloads_behind
from graphpickle._devices.examples import Example
from graphpickle._devices.rules.building import Value, aten
from graphpickle._devices.torch_private.device_operators import is_autocast_on

_AFFECTED = ("float16", "bfloat16", "float32")
_OPERATORS = {
    "operator.matmul": "matmul",
    "operator.pow": "pow",
    "torch.nn.functional.cross_entropy": "cross_entropy_loss",
    "torch.nn.functional.normalize": "norm",
}
_PROMOTE_ANYWAY = ("aten.cat.", "aten.stack.")


def coverage(call: Call, source: str, target: str) -> tuple[bool, bool]:
    """Whether autocast handles the call on the one type of device, and on the other."""
    operator = _OPERATORS.get(call.name, call.method)
    overloads = overloads_behind(f"{OPERATOR_PREFIX}aten.{operator}" if operator else call.name)
    overloads = [overload for overload in overloads if not str(overload).startswith(_PROMOTE_ANYWAY)]
    return any(is_autocast_on(op, source) for op in overloads), any(is_autocast_on(op, target) for op in overloads)


def with_saved_dtype(
    node: fx.Node, examples: dict[fx.Node, Any], repeat: Callable[..., Value], *, was_covered: bool
) -> Callable[..., Value] | None:
    """A rule that makes the casts which autocast no longer makes, or undoes the one that it now makes; or None."""
    if not _is_affected(examples.get(node)):
        return None
    name = examples[node].dtype
    dtype = getattr(torch, name)
    if not was_covered:
        return lambda *args, **kwargs: aten.to.dtype(repeat(*args, **kwargs), dtype)
    others = {
        used for used in node.all_input_nodes if _is_affected(examples.get(used)) and examples[used].dtype != name
    }

    def convert(value: Any) -> Any:
        return aten.to.dtype(value, dtype) if isinstance(value, fx.Proxy) and value.node in others else value

    def rule(*args: Any, **kwargs: Any) -> Value:
        args, kwargs = fx.node.map_aggregate((args, kwargs), convert)
        return repeat(*args, **kwargs)

    return rule if others else None


def _is_affected(example: Any) -> bool:
    return isinstance(example, Example) and example.dtype in _AFFECTED
