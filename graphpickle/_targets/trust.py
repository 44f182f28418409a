"""What one load may import and use: the built-in table, what this process has registered, and `trusted=`."""

import contextlib
import functools
import importlib
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from graphpickle._format.schema import Row
from graphpickle._format.tables import Tables
from graphpickle._targets.names import REGISTRATIONS, Registration, described_name, look_up, name_of
from graphpickle._targets.table import (
    ANNOTATIONS,
    ANY_RECEIVER,
    NAMING_TAGS,
    OPERATORS,
    Name,
    builtin_names,
    called_names,
    example_rows,
    is_bindable,
    is_listed,
    registered_names,
    unlisted_in,
    unlisted_names,
)
from graphpickle._torch import operators, pytrees
from graphpickle.errors import Argument, InPython, MissingNameError, Phrase, UntrustedError, UsageError

_TRUSTED_NAME = re.compile(r"(\*|[\w-]+)(\.[\w-]+)*")
_REGISTER = "Call graphpickle.register_type for each before loading, as the saving process did."
# Operator bindings and layers that are newer than the table are found here.
_GROWING_MODULES = ("torch", "torch.nn", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special")


class Trust:
    def __init__(self, trusted: Any = ()) -> None:
        self._names: list[str] = []
        self._objects: dict[str, Any] = {}
        is_collection = isinstance(trusted, Iterable) and not (isinstance(trusted, str) or callable(trusted))
        self.items = list(trusted) if is_collection else [trusted]
        if trusted is None:
            self.items = []
        for item in self.items:
            self._add(item)

    def _add(self, item: Any) -> None:
        if isinstance(item, types.ModuleType):
            self._names.append(item.__name__)
        elif isinstance(item, str) and _TRUSTED_NAME.fullmatch(name := item.strip().removesuffix(".*")) and name != "*":
            self._names.append(name)
        elif callable(item):
            name = str(name_of(item) or described_name(item))
            self._objects[name] = item
            self._names.append(name)
        else:
            raise UsageError(
                Phrase(Argument("trusted"), f" got {item!r}"),
                remedy=Phrase(
                    "It takes ",
                    InPython("functions, classes, "),
                    "dotted names and package names, one to an item; there is no way to trust everything.",
                    InPython(" untrusted_names(payload) lists what a payload needs."),
                ),
            )

    def untrusted_names(self, tables: Tables) -> list[str]:
        return self._untrusted(tables, unlisted_names(tables), tables.structure_rows(NAMING_TAGS))

    def untrusted_in_examples(self, tables: Tables) -> list[str]:
        """Without these, a load leaves some example values out."""
        rows = example_rows(tables)
        return self._untrusted(tables, unlisted_in(tables, rows), rows)

    def _untrusted(self, tables: Tables, unlisted: list[Name], rows: list[Row]) -> list[str]:
        names = [str(name) for name in unlisted if not self._allows_unlisted(name)]
        names += [str(name) for name in called_names(tables, rows) if not self.names_explicitly(name)]
        names += [name for name in registered_names(rows) if name not in REGISTRATIONS and not self._covers(name)]
        return list(dict.fromkeys(names))

    def require(self, tables: Tables) -> None:
        names = self.untrusted_names(tables)
        if names and (unregistered := sorted(set(registered_names(tables.structure_values())).intersection(names))):
            raise _unregistered(unregistered)
        if names:
            raise UntrustedError(names)

    def registration(self, name: str) -> Registration:
        """Importing a trusted package may be what registers a class."""
        if name not in REGISTRATIONS:
            if not self._covers(name):
                raise _unregistered([name])
            self.import_packages_until(lambda: name in REGISTRATIONS)
        if name not in REGISTRATIONS:
            raise MissingNameError(f"the class {name!r:.200} is not registered here", remedy=_REGISTER)
        return REGISTRATIONS[name]

    def require_makeable(self, kind: object) -> None:
        """For a class of which a payload makes an instance."""
        name = name_of(kind) if isinstance(kind, type) else None
        if name is not None and builtin_names().get(str(name)) == ANNOTATIONS and not self.names_explicitly(name):
            raise UntrustedError([str(name)])

    def require_class(self, dotted: str) -> None:
        """For a class of C++, which is found without an import. Metadata can hold one too."""
        module, _, path = dotted.rpartition(".")
        if not (dotted.startswith("torch.classes.") and self.allows(Name(module, path))):
            raise UntrustedError([dotted])

    def require_bindable(self, function: Any) -> None:
        name = name_of(function)
        if name is not None and is_listed(name) and not is_bindable(name) and not self.names_explicitly(name):
            raise UntrustedError([str(name)])

    def allows(self, name: Name) -> bool:
        return is_listed(name) or self._allows_unlisted(name)

    def names_explicitly(self, name: Name) -> bool:
        dotted = str(name)
        if name.module == ANY_RECEIVER:
            return dotted in self._names or f"torch.Tensor.{name.path}" in self._names
        return self._covers(dotted)

    def _covers(self, dotted: str) -> bool:
        # Importing a package's __main__ would run it.
        reaches_dunder = any(part.startswith("__") for part in dotted.split(".")[1:])
        return any(dotted == given or (_is_inside(dotted, given) and not reaches_dunder) for given in self._names)

    def _allows_unlisted(self, name: Name) -> bool:
        # A listed name gets here only where it is used in a way that the table does not cover.
        return self.names_explicitly(name) or (not is_listed(name) and self._already_present(name) is not None)

    def _already_present(self, name: Name) -> Any | None:
        """A pytree type or an operator that this process has registered. Nothing is imported."""
        if name.module == OPERATORS:
            found = operators.find_operator(name.path) if name.path.startswith("higher_order.") else None
            return None if found is None or operators.is_torch_operator(found) else found
        if builtin_names().get(str(name)) == "refused":
            return None
        if name.module in _GROWING_MODULES or name.module == ANY_RECEIVER:
            return _newer_than_table(name)
        return self._pytree_types.get(name)

    @functools.cached_property
    def _pytree_types(self) -> dict[Name | None, type]:
        return {name_of(kind): kind for kind in pytrees.registered_types()}

    def resolve(self, name: Name) -> Any:
        """The object behind a name that this load allows."""
        if str(name) in self._objects:
            return self._objects[str(name)]
        if name.module == OPERATORS:
            return self._resolve_operator(name)
        if not is_listed(name) and (present := self._already_present(name)) is not None:
            return present
        found = look_up(_import(name.module, name), name.path)
        if found is None or not (callable(found) or is_listed(name)):
            raise MissingNameError(f"{name} is not defined here")
        # A package vouches for what it defines, not for what it happens to import.
        if not (is_listed(name) or str(name) in self._names):
            home = f"{getattr(found, '__module__', None)}.{getattr(found, '__qualname__', '')}"
            if not any(_is_inside(home, given) for given in self._names):
                raise UntrustedError([str(name)])
        return found

    def _resolve_operator(self, name: Name) -> Any:
        found = operators.find_operator(name.path)
        if found is None:  # importing a trusted package is what registers its custom operators
            self.import_packages_until(lambda: operators.find_operator(name.path) is not None)
            found = operators.find_operator(name.path)
        if found is None:
            raise MissingNameError(f"the operator {name} is not registered here")
        return found

    def import_packages_until(self, is_found: Callable[[], bool]) -> None:
        """Import the trusted packages, one after another, until one has registered what is looked for."""
        for package in self._names:
            if package in sys.modules or package.startswith((ANY_RECEIVER, OPERATORS)):
                continue
            with contextlib.suppress(ImportError):  # it names an object rather than a module
                importlib.import_module(package)
            if is_found():
                return


def _unregistered(names: list[str]) -> UntrustedError:
    return UntrustedError(
        names, problem=f"the payload holds classes that are not registered here: {names}", remedy=_REGISTER
    )


def _is_inside(dotted: str, package: str) -> bool:
    return dotted.startswith(package + ".")


def _import(module: str, name: Name) -> types.ModuleType:
    try:
        return sys.modules.get(module) or importlib.import_module(module)
    except ImportError as error:
        raise MissingNameError(f"{name} cannot be imported here ({error})") from error


def _newer_than_table(name: Name) -> Any | None:
    """A binding of a registered ATen operator, or a layer of torch.nn, judged by the object that the name leads to."""
    if name.module == ANY_RECEIVER:
        found = getattr(torch.Tensor, name.path, None)
        is_binding = isinstance(found, types.MethodDescriptorType) and not name.path.startswith("_")
        return found if is_binding and operators.find_operator(f"aten.{name.path}") else None
    found = vars(sys.modules[name.module]).get(name.path)
    if isinstance(found, types.BuiltinFunctionType):
        allowed = is_listed(Name(OPERATORS, f"aten.{found.__name__}"))
        return found if allowed and operators.is_operator_binding(found, found.__name__) else None
    is_layer = isinstance(found, type) and issubclass(found, torch.nn.Module)
    return found if is_layer and found.__module__.startswith("torch.nn.modules.") else None
