"""The public form of a call to a private function of torch."""

import functools
import inspect
from typing import Any

from torch import fx

from graphpickle._rewrites.torch_private.bindings import find_in_torch, hidden_bindings, operator_call
from graphpickle._rewrites.torch_private.rules import RULES, Rule


def has_rule(target: Any) -> bool:
    """Whether calls to this target may have a public form."""
    return id(target) in _rules()


def public_form(node: fx.Node) -> fx.Graph | None:
    """The call made through public names, as a graph whose inputs are `node.all_input_nodes`.

    None if it has no faithful public form. It depends on the target and the constant arguments alone.
    """
    if node.op != "call_function" or not has_rule(node.target):
        return None
    _, rule = _rules()[id(node.target)]
    for attempt in (rule, functools.partial(_through_operator, node.target)):
        form = _apply(attempt, node) if attempt else None
        if form is not None:
            return form
    return None


def _apply(rule: Rule, node: fx.Node) -> fx.Graph | None:
    form = fx.Graph()
    inputs = {source: form.placeholder(f"input_{index}") for index, source in enumerate(node.all_input_nodes)}
    args, kwargs = fx.map_arg((node.args, node.kwargs), inputs.__getitem__)

    def call(target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        return form.create_node("call_method" if isinstance(target, str) else "call_function", target, args, kwargs)

    try:
        inspect.signature(rule).bind(call, *args, **kwargs)
    except TypeError:  # An argument that the public function lacks, such as `out`.
        return None
    value = rule(call, *args, **kwargs)
    if value is NotImplemented:
        return None
    form.output(value)
    return form


def _through_operator(binding: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What no documented function can express is still reachable in `torch.ops.aten`, with the same kernel."""
    found = operator_call(binding, args, kwargs)
    return NotImplemented if found is None else call(found[0], *found[1], **found[2])


@functools.cache
def _rules() -> dict[int, tuple[object, Rule | None]]:
    """By id(): each private callable, which keeps its id from being reused, and its own rule if it has one."""
    table: dict[int, tuple[object, Rule | None]] = {id(binding): (binding, None) for binding in hidden_bindings()}
    for name, rule in RULES.items():
        target = find_in_torch(name)
        if target is not None:
            table[id(target)] = (target, rule)
    return table
