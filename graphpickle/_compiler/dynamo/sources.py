"""A source is Dynamo's expression for a value, from a frame's locals `L` or globals `G`: `L['self'].layers[0]`.

Thousands of sources share their beginnings, so each is split into a shorter source and one step, which is taken once.
Sources are evaluated, so they may come only from signed manifests.
"""

import ast
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch

_ATTRIBUTE = re.compile(r"\.([^\W\d]\w*)$")
_ITEM = re.compile(r"\[(?:'([^'\\]*)'|(\d+))\]$")
_ROOT = re.compile(r"(?<![\w.'])(?:[LG]|builtins|module\('[\w.]+'\))(?![\w'])")
_LOCALS = re.compile(r"(?<![\w.'])L\[")
_PLACEHOLDER = re.compile(r"((?<![\w.])\0(?!\w))|\0")  # a whole operand, or else part of a longer name
_GENERIC_ATTRIBUTE = re.compile(r"object\.__getattribute__\(x, '(\w+)'\)")
_STRING_OR_ATTRIBUTE = re.compile(
    r"module\('[\w.]+'\)|\._modules\['\d+'\]|\b(?:torch|math)(?:\.\w+)+"  # These are not the program's.
    r"""|(b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"))|\.([^\W\d]\w*)"""
)
_TORCHS_NAMES = frozenset({*vars(torch.nn.Module()), *dir(torch.Tensor), *dir(dict), "param_groups", "state", "params"})


class Step(NamedTuple):
    base: str
    kind: Literal["root", "attribute", "own attribute", "item", "type", "function"]
    argument: Any
    """A name, a key, or for "function" an expression in `x`."""


class Sources:
    def __init__(self, local_values: dict[str, Any], scope: dict[str, Any], helpers: Mapping[str, Any]) -> None:
        self.names = {**helpers, "G": scope}
        """All that an expression may use besides `L`."""
        self._locals = dict(local_values)
        self._steps: dict[str, Step] = {}
        self._values: dict[str, Any] = {}
        self._functions: dict[str, Callable[[Any], Any]] = {}

    def value(self, source: str) -> Any:
        if source not in self._values:
            self._values[source] = self._take(source, self.step(source))
        return self._values[source]

    def is_temporary(self, source: str) -> bool:
        """Whether its last step makes a new object each time, as the conversion of a NumPy array does."""
        return self._take(source, self.step(source)) is not self.value(source)

    def evaluate(self, expression: str) -> Any:
        """For any other expression, such as a comparison."""
        return eval(expression, self.names, {"L": self._locals})

    def forget(self) -> None:
        """Take every step anew from now on."""
        self._values.clear()

    def release(self) -> None:
        """Let go of the frame's values, so that they live no longer than under plain torch.compile."""
        self._values.clear()
        self._locals.clear()

    def step(self, source: str) -> Step:
        if source not in self._steps:
            self._steps[source] = _last_step(source)
        return self._steps[source]

    def function(self, expression: str, argument: str = "x") -> Callable[[Any], Any]:
        """An expression as a function, which refers to no value of this call and so may be kept."""
        if expression not in self._functions:
            self._functions[expression] = eval(f"lambda {argument}: {expression}", self.names)
        return self._functions[expression]

    def _take(self, source: str, step: Step) -> Any:
        if step.kind == "root":
            return self.evaluate(source)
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


def program_text(expression: str) -> Iterator[str]:
    """The keys and attribute names in an expression, other than Python's and torch's own."""
    for literal, attribute in _STRING_OR_ATTRIBUTE.findall(expression):
        if not literal and not attribute:
            continue
        text = attribute or (literal[1:-1] if literal[0] != "b" and "\\" not in literal else ast.literal_eval(literal))
        text = text.decode(errors="surrogateescape") if isinstance(text, bytes) else text
        if text not in _TORCHS_NAMES and not (text.startswith("__") and text.endswith("__")):
            yield text


def has_root(expression: str) -> bool:
    return bool(_ROOT.search(expression))


def _last_step(source: str) -> Step:
    """Names are interned, so that the look-ups of every call find them by address."""
    if _ROOT.fullmatch(source):
        return Step("", "root", None)
    if found := _ITEM.search(source, max(source.rfind("["), 0)):
        return Step(source[: found.start()], "item", sys.intern(found[1]) if found[2] is None else int(found[2]))
    if found := _ATTRIBUTE.search(source, max(source.rfind("."), 0)):
        return Step(source[: found.start()], "attribute", sys.intern(found[1]))
    base = _operand(source)
    rest = _PLACEHOLDER.sub(lambda found: "x" if found[1] else base, source.replace(base, "\0"))
    if base == "L" or _LOCALS.search(rest):  # Several locals go into it.
        return Step("L", "function", _LOCALS.sub("x[", source))
    if rest == "type(x)":
        return Step(base, "type", None)
    if found := _GENERIC_ATTRIBUTE.fullmatch(rest):
        return Step(base, "own attribute", sys.intern(found[1]))
    return Step(base, "function", rest)


def _operand(source: str) -> str:
    """The first operand that is itself a source."""
    node = ast.parse(source, mode="eval").body
    operands = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        operands[0] = node.func.value
    encoded = source.encode()
    for operand in operands:
        if isinstance(operand, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            text = encoded[operand.col_offset : operand.end_col_offset].decode()
            if has_root(text):
                return text
    return "L"
