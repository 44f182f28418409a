"""Evaluating a variant's checks: by description when it is looked up, and quickly at every later call."""

import ast
from collections.abc import Callable
from typing import Any

from graphpickle.cache.compile.torch_private.guards import KINDS, helpers
from graphpickle.cache.keys import reads
from graphpickle.cache.keys.describe import Describer, is_immutable
from graphpickle.cache.keys.reads import Probe
from graphpickle.cache.keys.variants import Parts


class Observer:
    """Observes probes for one call."""

    def __init__(self, call: dict[str, Any], scope: dict[str, Any], describe: Describer) -> None:
        self.values: dict[Probe, Any] = {}
        self._names, self._describe = {**helpers(), "L": call, "G": scope}, describe

    def __call__(self, probe: Probe, authentic: bool = True) -> str:
        kind, expression = probe
        if kind not in KINDS:
            return reads.observe(probe, self._describe, may_import=authentic)
        value = self.values[probe] = eval(expression, self._names)
        if kind == "condition":
            return "true" if value else "false"
        return self._describe(value)


def quick_check(parts: Parts, values: dict[Probe, Any], scope: dict[str, Any]) -> Callable[[dict[str, Any]], bool]:
    """One generated function that compares a call with `values`, which were found to fit `parts`."""
    program = _Program()
    names = {**helpers(), "G": scope, "describes_as": lambda value, text: Describer()(value) == text}
    for number, (probe, text) in enumerate(parts.items()):
        kind, expression = probe
        if kind not in KINDS:
            continue
        source = program.operand(ast.parse(expression, mode="eval").body)
        if kind == "condition":
            test = source
        elif kind == "property":
            names[f"expected{number}"] = values[probe]
            test = f"{source} == expected{number}"
        elif kind == "object" or is_immutable(values[probe]):
            names[f"expected{number}"] = values[probe]
            test = f"{source} is expected{number} or describes_as({source}, {text!r})"
        else:
            test = f"describes_as({source}, {text!r})"
        program.lines.append(f"if not ({test}): return False")
    body = "".join(f"  {line}\n" for line in program.lines)
    # An attribute or an item that has gone is one more way for a check to fail.
    exec(f"def check(L):\n try:\n{body}  return True\n except Exception:\n  return False", names)
    return names["check"]


class _Program:
    """Checks share long paths into a model, so each step of a path is taken once and kept in a variable."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._variables: dict[str, str] = {}

    def operand(self, node: ast.expr) -> str:
        match node:
            case ast.Name(id=name):
                return name
            case ast.Attribute(value=base, attr=attribute):
                step = f"{self.operand(base)}.{attribute}"
            case ast.Subscript(value=base, slice=ast.Constant(value=int() | str() as key)):
                step = f"{self.operand(base)}[{key!r}]"
            case ast.Call(func=function, args=arguments, keywords=[]):
                step = f"{self.operand(function)}({', '.join(map(self.operand, arguments))})"
            case ast.Compare(left=left, ops=[ast.In()], comparators=[container]):
                return f"({self.operand(left)} in {self.operand(container)})"
            case _:
                return f"({ast.unparse(node)})"
        if step not in self._variables:
            self._variables[step] = f"step{len(self._variables)}"
            self.lines.append(f"{self._variables[step]} = {step}")
        return self._variables[step]
