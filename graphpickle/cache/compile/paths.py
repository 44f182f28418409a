"""Expressions that lead from a frame's locals `L` and globals `G` to a value, as in `L['self'].layers[0]`.

Thousands of paths share their beginnings, so each is split into a shorter path and one step, and taken once.
"""

import ast
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

_ATTRIBUTE = re.compile(r"\.([^\W\d]\w*)$")
_ITEM = re.compile(r"\[(?:'([^'\\]*)'|(\d+))\]$")
_ROOT = re.compile(r"(?<![\w.'])(?:[LG]|builtins|module\('[\w.]+'\))(?![\w'])")
_LOCALS = re.compile(r"(?<![\w.'])L\[")
_PLACEHOLDER = re.compile(r"((?<![\w.])\0(?!\w))|\0")  # a whole operand, or else part of a longer name
_GENERIC_ATTRIBUTE = re.compile(r"object\.__getattribute__\(x, '(\w+)'\)")


class Step(NamedTuple):
    base: str
    kind: Literal["root", "attribute", "own attribute", "item", "type", "function"]
    argument: Any
    """A name, a key, or for "function" an expression in `x`."""


class Paths:
    def __init__(self, local_values: dict[str, Any], scope: dict[str, Any], helpers: Mapping[str, Any]) -> None:
        self.names = {**helpers, "G": scope}
        """All that an expression may use besides `L`."""
        self._locals = local_values
        self._steps: dict[str, Step] = {}
        self._values: dict[str, Any] = {}
        self._functions: dict[str, Callable[[Any], Any]] = {}

    def value(self, path: str) -> Any:
        if path not in self._values:
            self._values[path] = self._take(path, self.step(path))
        return self._values[path]

    def evaluate(self, expression: str) -> Any:
        """For an expression that is no path, such as a comparison."""
        return eval(expression, self.names, {"L": self._locals})

    def forget(self) -> None:
        self._values.clear()

    def step(self, path: str) -> Step:
        if path not in self._steps:
            self._steps[path] = _last_step(path)
        return self._steps[path]

    def function(self, expression: str, argument: str = "x") -> Callable[[Any], Any]:
        """It refers to no value of this call."""
        if expression not in self._functions:
            self._functions[expression] = eval(f"lambda {argument}: {expression}", self.names)
        return self._functions[expression]

    def _take(self, path: str, step: Step) -> Any:
        if step.kind == "root":
            return self.evaluate(path)
        base = self.value(step.base)
        if step.kind == "attribute":
            return getattr(base, step.argument)
        if step.kind == "own attribute":
            return object.__getattribute__(base, step.argument)
        if step.kind == "type":
            return type(base)
        if step.kind == "function":
            return self.function(step.argument)(base)
        if not issubclass(type(base), dict):
            return base[step.argument]
        if not dict.__contains__(base, step.argument):  # Indexing would add the key to a defaultdict.
            raise KeyError(step.argument)
        return dict.__getitem__(base, step.argument)


def has_root(expression: str) -> bool:
    return bool(_ROOT.search(expression))


def _last_step(path: str) -> Step:
    if _ROOT.fullmatch(path):
        return Step("", "root", None)
    if found := _ITEM.search(path, max(path.rfind("["), 0)):
        return Step(path[: found.start()], "item", found[1] if found[2] is None else int(found[2]))
    if found := _ATTRIBUTE.search(path, max(path.rfind("."), 0)):
        return Step(path[: found.start()], "attribute", found[1])
    base = _operand(path)
    rest = _PLACEHOLDER.sub(lambda found: "x" if found[1] else base, path.replace(base, "\0"))
    if base == "L" or _LOCALS.search(rest):  # Several locals go into it.
        return Step("L", "function", _LOCALS.sub("x[", path))
    if rest == "type(x)":
        return Step(base, "type", None)
    if found := _GENERIC_ATTRIBUTE.fullmatch(rest):
        return Step(base, "own attribute", found[1])
    return Step(base, "function", rest)


def _operand(path: str) -> str:
    """The first operand that is itself a path."""
    node = ast.parse(path, mode="eval").body
    operands = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        operands[0] = node.func.value
    encoded = path.encode()
    for operand in operands:
        if isinstance(operand, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            text = encoded[operand.col_offset : operand.end_col_offset].decode()
            if has_root(text):
                return text
    return "L"
