"""Python expressions for names and constants. Whatever comes from a graph reaches the source through this file."""

import builtins
import collections
import dataclasses
import enum
import keyword
import math
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import fx
from torch.fx.immutable_collections import immutable_dict, immutable_list

from graphpickle._rewrites.printing import shown_name
from graphpickle._targets.names import stable_name
from graphpickle._targets.table import OPERATORS
from graphpickle.tools.source.torch_private.names import LOADED_WITH_TORCH, registering_modules

CLASS_NAME = "GraphModule"
LINE_LENGTH = 120
INDENT = "    "

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)


class Unwritable(Exception):
    """Something has no faithful spelling. The message says what, and the catcher adds where."""


def is_plain(name: object) -> bool:
    """Whether a name means itself in source. Python folds some non-ASCII letters, and mangles `__x` in a class."""
    if type(name) is not str or not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        return False
    return not name.startswith("__") or (name.endswith("__") and name != "__debug__")


class Names:
    """Hands out identifiers, each once."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: collections.Counter[str] = collections.Counter()

    def new(self, hint: str) -> str:
        base = re.sub(r"^_{2,}|^(?=\d)|^$", "_", re.sub(r"\W", "_", hint, flags=re.ASCII))
        name = base
        while name in self._taken or not is_plain(name):
            self._counts[base] += 1
            name = f"{base.rstrip('_') or 'value'}_{self._counts[base]}"
        self._taken.add(name)
        return name


class Text:
    """Spells objects for one file, and collects the imports that this takes."""

    def __init__(self, variables: Iterable[str]) -> None:
        self._variables = frozenset(variables)
        self.globals = Names({*self._variables, *vars(builtins), "self", "torch", "constants", CLASS_NAME})
        self.imports = {"import torch"}
        self.outside_operators: set[str] = set()
        self.helpers: dict[str, tuple[str, str]] = {}
        self._aliases: dict[tuple[str, str], str] = {}

    def builtin(self, name: str) -> str:
        return f"{self.module('builtins')}.{name}" if name in self._variables else name

    def module(self, name: str) -> str:
        """The expression for a module, which the file then imports."""
        if name.partition(".")[0] != "torch":
            return self._imported("", name)
        _require_dotted(name)
        if not LOADED_WITH_TORCH.fullmatch(name):
            self.imports.add(f"import {name}")
        return name

    def helper(self, hint: str, template: str, is_expression: bool = False) -> str:
        """The name of something that the file defines once: an expression, or a `def` with the field `name`."""
        if template not in self.helpers:
            name = self.globals.new(hint)
            self.helpers[template] = name, f"{name} = {template}" if is_expression else template.format(name=name)
        return self.helpers[template][0]

    def attribute(self, owner: str, *path: str) -> str:
        for name in path:
            owner = f"{owner}.{name}" if is_plain(name) else f"{self.builtin('getattr')}({owner}, {self.value(name)})"
        return owner

    def reference(self, target: Any) -> str:
        """The expression for a function, class or operator."""
        name = shown_name(target)
        if name is None or name.module.partition(".")[0] in ("__main__", "graphpickle"):
            if _is_bare_named_tuple(target):
                definition = self.call(f"{self.module('collections')}.namedtuple", target.__name__, target._fields)
                return self.helper(target.__name__, definition, is_expression=True)
            raise Unwritable(f"{stable_name(target)} cannot be imported by another program")
        first, *rest = name.path.split(".")
        if name.module == OPERATORS:
            self._register_operator(target, first, name.path)
            return self.attribute(OPERATORS, first, *rest)
        if name.module == "builtins":
            return self.attribute(self.builtin(first), *rest)
        package = name.module.partition(".")[0]
        if package == "torch" or package in sys.stdlib_module_names:
            return self.attribute(self.module(name.module), first, *rest)
        return self.attribute(self._imported(name.module, first), *rest)

    def arguments(
        self, args: Iterable[object], kwargs: Mapping[str, object], variable: Callable[[fx.Node], str] | None = None
    ) -> list[str]:
        texts = [self.value(value, variable) for value in args]
        for key, value in kwargs.items():
            text = self.value(value, variable)
            texts.append(f"{key}={text}" if is_plain(key) else f"**{{{self.value(key)}: {text}}}")
        return texts

    def call(self, callee: str, /, *args: object, **kwargs: object) -> str:
        return f"{callee}({', '.join(self.arguments(args, kwargs))})"

    def value(self, value: Any, variable: Callable[[fx.Node], str] | None = None) -> str:
        """The expression for a constant. Types are matched exactly, since a subclass may print itself as anything."""
        kind = type(value)
        if kind is Code:
            return value.text
        if isinstance(value, fx.Node) and variable is not None:
            return variable(value)
        if value is None or kind in (bool, int, str, bytes):
            return ascii(value)
        if kind is float:
            return repr(value) if math.isfinite(value) else self._nonfinite(value)
        if value is Ellipsis:
            return "..."
        if kind in _TORCH_CONSTANTS:
            return str(value)
        if kind is torch.device:
            return self.call("torch.device", str(value))
        if isinstance(value, numpy.generic) and value.dtype.kind in "biuf":
            return self.call(f"{self.module('numpy')}.{value.dtype.name}", value.item())
        if isinstance(value, enum.Enum) or hasattr(kind, "__members__"):
            if kind.__members__.get(value.name) != value:  # Flags joined with `|`.
                return self.call(self.reference(kind), value.value)
            return self.attribute(self.reference(kind), value.name)
        if callable(value) and not isinstance(value, torch.nn.Module):
            return self.reference(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
            spelled = f"{self.reference(kind)}({', '.join(self.arguments((), fields, variable))})"
            if dataclasses.replace(value) == value:  # Otherwise its constructor changes what it is given.
                return spelled
        return self._composite(value, lambda items: [self.value(item, variable) for item in items])

    def _composite(self, value: Any, spell: Callable[[Iterable[object]], list[str]]) -> str:
        kind = type(value)
        if kind is tuple:
            return tuple_of(spell(value))
        if kind in (list, immutable_list):
            return f"[{', '.join(spell(value))}]"
        if kind in (dict, immutable_dict):
            pairs = zip(spell(value), spell(value.values()), strict=True)
            return "{" + ", ".join(f"{key}: {item}" for key, item in pairs) + "}"
        if kind in (set, frozenset):
            parts = [f"[{', '.join(sorted(spell(value)))}]"]
        elif kind is complex:
            parts = spell((value.real, value.imag))
        elif kind in (slice, range):
            parts = spell((value.start, value.stop, value.step))
        elif kind is collections.OrderedDict:
            parts = spell([dict(value)])
        elif isinstance(value, tuple) and hasattr(kind, "_fields"):
            parts = spell(value)
        elif kind is torch.Size or (isinstance(value, tuple) and hasattr(kind, "n_fields")):
            parts = spell([list(value)])
        else:
            raise Unwritable(f"a value of type {stable_name(kind)} has no literal")
        return f"{self.reference(kind)}({', '.join(parts)})"

    def _nonfinite(self, value: float) -> str:
        sign = "-" if math.copysign(1, value) < 0 else ""
        return f"{sign}torch.{'nan' if math.isnan(value) else 'inf'}"

    def _imported(self, package: str, name: str) -> str:
        """`from package import name`, or `import name`, under an alias if a variable has that name."""
        if (package, name) not in self._aliases:
            _require_dotted(f"{package}.{name}" if package else name)
            alias = self._aliases[package, name] = self.globals.new(name)
            statement = f"from {package} import {name}" if package else f"import {name}"
            self.imports.add(statement if alias == name else f"{statement} as {alias}")
        return self._aliases[package, name]

    def _register_operator(self, operator: object, namespace: str, name: str) -> None:
        """An operator exists only once the module that defines it has been imported."""
        if namespace == "higher_order":
            if name not in ("higher_order.cond", "higher_order.while_loop"):  # `import torch` brings these.
                self.module(type(operator).__module__)
        elif modules := registering_modules(namespace):
            for module in modules:
                self.module(module)
        elif namespace in ("torchvision", "torchaudio", "torchao"):
            self.module(namespace)
        elif namespace not in ("aten", "prim", "profiler", "quantized", "c10d", "mkldnn", "onednn"):
            self.outside_operators.add(name)


class Code:
    """An expression that is already spelled, for use among constants."""

    def __init__(self, text: str) -> None:
        self.text = text


def tuple_of(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def bracketed(opening: str, items: Sequence[str], closing: str) -> list[str]:
    """One line if it fits in a method's body, else a line for each item."""
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) <= LINE_LENGTH - 2 * len(INDENT) or not items:
        return [line]
    return [opening, *(f"{INDENT}{item}," for item in items), closing]


def indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line if line else line for line in lines] or [INDENT + "pass"]


def _is_bare_named_tuple(target: object) -> bool:
    """Whether an equal class can be made from the fields alone."""
    if not (isinstance(target, type) and target.__bases__ == (tuple,) and hasattr(target, "_fields")):
        return False
    methods = [name for name, value in vars(target).items() if isinstance(value, (types.FunctionType, property))]
    return not target.__new__.__defaults__ and all(name.startswith("_") for name in methods)


def _require_dotted(name: str) -> None:
    if not all(map(is_plain, name.split("."))):
        raise Unwritable(f"{name!a} is no name that Python can import")
