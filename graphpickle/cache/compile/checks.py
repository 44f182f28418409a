"""The probes of a frame, whose subjects are paths from its locals and globals.

Their subjects are evaluated, so they come only from authentic recipes. All but the last two kinds are also
checked at every call, by `torch_private.guard_tree`.
"""

import ast
import collections
import functools
import inspect
import json
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import torch

from graphpickle.cache.compile.paths import Paths
from graphpickle.cache.compile.torch_private import tensors
from graphpickle.cache.keys import objects
from graphpickle.cache.keys.describe import Describer, is_immutable
from graphpickle.cache.keys.origins import is_toolchain
from graphpickle.cache.keys.probes import PREPARATION, Prober, loads_lazily
from graphpickle.cache.keys.torch_private import values
from graphpickle.cache.keys.words import Words, shown


class FrameProber(Prober):
    def __init__(self, describe: Describer, paths: Paths) -> None:
        super().__init__(describe)
        self.paths, self.may_import = paths, True
        at = paths.value
        self.kinds |= {
            PREPARATION: self._prepare,
            "type of": lambda path: describe(type(at(path))),
            "object": lambda path: describe(at(path)),
            "identity of": lambda path: describe(type(at(path))),
            "value": lambda path: describe(at(path)),
            "length of": lambda path: str(length(at(path))),
            "keys of": self._keys_of,
            "hooks in": lambda path: str(len(at(path))),
            "hook": lambda path: "present" if at(path) is not None else "absent",
            "module": lambda path: at(path).__name__,
            "globals of": self._globals_of,
            "entry": self._has_entry,
            "attribute": lambda subject: str(hasattr(at(path_of(subject)), argument_of(subject))),
            "tensor": self._tensor,
            "marks of": self._marks_fit,
            "same as": lambda subject: str(at(path_of(subject)) is at(argument_of(subject))),
            "condition": lambda expression: str(bool(paths.evaluate(expression))),
            "which are one object": lambda subject: str(values.first_of_each(*map(at, paths_in(subject)))),
            "overlap of inputs": lambda subject: describe(values.shared_memory(*map(at, paths_in(subject)))),
            "description of": lambda path: describe(at(path)),
            "names in": self._names_in,
        }

    def _prepare(self, expression: str) -> str:
        self.paths.evaluate(expression)
        self.paths.forget()
        return "done"

    def _globals_of(self, path: str) -> str:
        """Equal code reads other globals in another module."""
        scope = self.paths.value(path).__globals__
        return "the frame's" if scope is self.paths.names["G"] else str(scope.get("__name__"))

    def _keys_of(self, path: str) -> str:
        container = self.paths.value(path)
        if container is sys.modules:  # torch imports more of itself as it works.
            return self.describe([name for name in list(container) if not is_toolchain(name)])
        return self.describe([_shallow(key) for key in keys(container)])

    def _has_entry(self, subject: str) -> str:
        return str(has_entry(self.paths.value(path_of(subject)), argument_of(subject)))

    def _tensor(self, subject: str) -> str:
        tensor = self.paths.value(path_of(subject))
        sizes, strides = tensors.fixed_geometry(tensor, *argument_of(subject))
        return f"{self.describe(type(tensor))} {values.tensor_kind(tensor)} {sizes} {strides}"

    def _marks_fit(self, subject: str) -> str:
        path = path_of(subject)
        return str(tensors.marks_fit(self.paths.value(path), tensors.is_in_a_module(path), *argument_of(subject)))

    def _names_in(self, subject: str) -> str:
        """Which of the trace's words name something in a container, an object or a module."""
        value, words = self.paths.value(path_of(subject)), self.words(subject)
        if value is sys.modules:
            return ""  # A probe of its own leaves out what torch imports as it works.
        if isinstance(value, ModuleType):
            members = [name for name in words.among(vars(value)) if not loads_lazily(value, vars(value)[name])]
            return " ".join(members) or "none"
        names = [*objects.attributes(value), *tensors.module_entries(value)]
        found = [shown(name) for name in words.among(names) if not values.is_mark(name)]
        if isinstance(value, dict | set | frozenset):
            found += self._keys_among(keys(value), words, is_registry=subject.startswith("module('torch"))
        return " ".join(found) or "none"

    def _keys_among(self, present: Iterable[object], words: Words, is_registry: bool) -> list[str]:
        """Keys other than text leave no word behind, so they all count, but for the classes in torch's registries."""
        found = []
        for key in present:
            if isinstance(key, str | bytes):
                word = key if isinstance(key, str) else key.decode(errors="surrogateescape")
                found += [shown(word)] if word in words else []
            elif not (is_registry and isinstance(key, type) and is_toolchain(key.__module__)):
                found.append(self.describe(_shallow(key)))
        return sorted(found)


def with_argument(path: str, argument: object) -> str:
    return f"{path} | {argument!r}"


def path_of(subject: str) -> str:
    return subject.partition(" | ")[0]


def argument_of(subject: str) -> Any:
    return _literal(subject.partition(" | ")[2])


_literal = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def of_paths(paths: Iterable[str]) -> str:
    return f" | {json.dumps(list(paths))}"


def paths_in(subject: str) -> list[str]:
    return json.loads(subject.partition(" | ")[2])


def length(container: Any) -> int:
    """Dynamo has traced a subclass's own methods. Its guards are about what lies beneath them."""
    for base in (dict, list, tuple, set):
        if isinstance(container, base):
            return base.__len__(container)  # type: ignore[arg-type]
    return len(container)


def keys(container: Any) -> tuple[Any, ...]:
    for base in (collections.OrderedDict, dict):
        if isinstance(container, base):
            return tuple(base.keys(container))
    return tuple(container.keys() if isinstance(container, Mapping) else container)


def has_entry(container: Any, key: object) -> bool:
    for base in (dict, set):
        if isinstance(container, base):
            return base.__contains__(container, key)  # type: ignore[operator]
    return key in container


def _shallow(key: object) -> object:
    """A key without what it holds: Dynamo guards that apart, where it reads it."""
    if is_immutable(key) or (not isinstance(key, torch.Tensor | torch.nn.Module | type) and not inspect.isroutine(key)):
        return key
    named: Any = key if isinstance(key, type) or inspect.isroutine(key) else type(key)
    return [getattr(named, "__module__", None), named.__qualname__]
