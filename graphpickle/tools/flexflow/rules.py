"""Which rule writes which target. Targets are matched by identity, and methods by their whole name.

A rule has the parameters of torch's function, annotated with what FlexFlow needs there. A graph may pass anything, so a
rule reads each through `operand`, `owned`, `number` or `integer`, which raise NoLine for the rest.
"""

import inspect
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from graphpickle.tools.flexflow.lines import Line, NoLine

LineRule = Callable[..., Line]
R = TypeVar("R", bound=LineRule)

_NAMESPACES = (torch, torch.nn.functional, torch.Tensor, torch.ops.aten)
_AUGMENTED = (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow)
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
    rule: LineRule
    in_place: bool = False


class LineRules:
    """The rules of one module."""

    def __init__(self) -> None:
        self.by_name: dict[Hashable, Form] = {}
        self.by_identity: dict[Hashable, Form] = {}

    def add(self, *targets: str | Callable[..., object]) -> Callable[[R], R]:
        """A name stands for the functions, the method and the ATen operator of that name, and their in-place forms."""

        def register(rule: R) -> R:
            for target in targets:
                if isinstance(target, str):
                    self._add_name(target, Form(rule))
                    self._add_name(f"{target}_", Form(rule, in_place=True))
                else:
                    self.by_identity[target] = Form(rule, in_place=target in _AUGMENTED)
            return rule

        return register

    def _add_name(self, name: str, form: Form) -> None:
        if hasattr(torch.Tensor, name):
            self.by_name[name] = form
        for namespace in _NAMESPACES:
            if callable(function := getattr(namespace, name, None)):
                self.by_name[function] = form


def forms_of(*modules: LineRules) -> dict[Hashable, Form]:
    """A rule for one function wins over a rule for its name."""
    tables = [*(rules.by_name for rules in modules), *(rules.by_identity for rules in modules)]
    return {target: form for table in tables for target, form in table.items()}


def apply(form: Form, args: Sequence[object], kwargs: Mapping[str, object]) -> Line:
    kwargs = {_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
    try:
        inspect.signature(form.rule).bind(*args, **kwargs)
    except TypeError as error:
        raise NoLine(f"FlexFlow has no form with these arguments ({error})") from None
    line = form.rule(*args, **kwargs)
    line.in_place |= form.in_place
    return line
