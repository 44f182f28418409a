"""Which rule writes which target. Targets are matched by identity, and methods by their whole name."""

import inspect
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from graphpickle.tools.flexflow.lines import Line, NoLine

Rule = Callable[..., Line]

_NAMESPACES = (torch, torch.nn.functional, torch.Tensor, torch.ops.aten)
# Other spellings that torch accepts for a keyword.
_KEYWORDS = {
    "self": "input",
    "tensor": "input",
    "x": "input",
    "x1": "input",
    "x2": "other",
    "axis": "dim",
    "keepdims": "keepdim",
}


class Form(NamedTuple):
    rule: Rule
    in_place: bool = False


_FORMS: dict[object, Form] = {}


def writes(*targets: object) -> Callable[[Rule], Rule]:
    """Register a rule. A name stands for the functions, the method and the ATen operator of that name, and their
    in-place forms. A later rule takes over a target from an earlier one."""

    def register(rule: Rule) -> Rule:
        for target in targets:
            if isinstance(target, str):
                _register_name(target, Form(rule))
                _register_name(f"{target}_", Form(rule, in_place=True))
            else:
                _FORMS[target] = Form(rule, target in _AUGMENTED or getattr(target, "__name__", "").endswith("_"))
        return rule

    return register


_AUGMENTED = (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow)


def _register_name(name: str, form: Form) -> None:
    if hasattr(torch.Tensor, name):
        _FORMS[name] = form
    for namespace in _NAMESPACES:
        if callable(function := getattr(namespace, name, None)):
            _FORMS[function] = form


def form_of(target: Any) -> Form | None:
    target = getattr(target, "overloadpacket", target)
    return _FORMS.get(target) if isinstance(target, Hashable) else None


def apply(form: Form, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Line:
    kwargs = {_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
    try:
        inspect.signature(form.rule).bind(*args, **kwargs)
    except TypeError as error:
        raise NoLine(f"FlexFlow has no form with these arguments ({error})") from None
    line = form.rule(*args, **kwargs)
    line.in_place |= form.in_place
    return line
