"""The user's code that has been patched into torch or registered with its compiler.

Only modules that are imported are searched: nobody can have changed the others.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch._C._dynamo.guards import dict_version
from torch._dynamo.variables.functions import PolyfilledFunctionVariable

from graphpickle.cache.keys.origins import foreign_functions, is_foreign_function, is_toolchain, is_users
from graphpickle.cache.keys.torch_private.operators import is_custom

# Elsewhere torch itself imports functions of installed packages, which would count as patches.
_WITHOUT_OPTIONAL_IMPORTS = ("torch.nn.", "torch.functional.", "torch._inductor.", "torch._functorch.", "torch.optim.")
_SEARCHED = (*_WITHOUT_OPTIONAL_IMPORTS, "torch._decomp.", "torch._refs.", "torch.autograd.", "torch.utils.checkpoint.")
_COMPILER_CLASSES = ("torch._inductor.", "torch._functorch.")

_searched: dict[str, tuple[int, dict[str, Any], list[type]]] = {}
"""By module: the version of its globals when they were last searched, the patches there, and its classes."""


def patched_functions() -> list[tuple[str, object]]:
    """Patches to torch's modules and to its compiler's classes. Those to other classes show in their descriptions."""
    found = [(f"torch.{name}", function) for name, function in foreign_functions(vars(torch)).items()]
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(_SEARCHED) and type(module) is ModuleType:
            patches, classes = _search(name, vars(module))
            found += [(f"{name}.{member}", function) for member, function in patches.items()]
            for cls in classes:
                found += [(f"{cls.__qualname__}.{member}", f) for member, f in foreign_functions(vars(cls)).items()]
    return sorted(found, key=lambda pair: pair[0])


def _search(name: str, namespace: dict[str, Any]) -> tuple[dict[str, Any], list[type]]:
    version = dict_version(namespace)
    if name not in _searched or _searched[name][0] != version:
        patches = foreign_functions(namespace)
        if not f"{name}.".startswith(_WITHOUT_OPTIONAL_IMPORTS):
            patches = {key: f for key, f in patches.items() if is_users(sys.modules.get(getattr(f, "__module__", "")))}
        members = namespace.values() if name.startswith(_COMPILER_CLASSES) else ()
        classes = [value for value in members if issubclass(type(value), type) and value.__module__ == name]
        _searched[name] = (version, patches, classes)
    return _searched[name][1:]


def substitutes() -> list[tuple[str, object]]:
    """What the user has told Dynamo to trace in the place of a C function."""
    handlers = PolyfilledFunctionVariable._get_polyfill_handlers().items()
    found = [(repr(getattr(original, "__qualname__", "")), inspect.unwrap(stand_in)) for original, stand_in in handlers]
    return sorted((pair for pair in found if is_foreign_function(pair[1])), key=lambda pair: pair[0])


def compiler_registrations(operators: set[str]) -> list[tuple[str, object]]:
    """Decompositions, lowerings, patterns and device passes, for torch's operators and the custom ones given."""
    found: list[tuple[str, object]] = []
    for title, table in _tables():
        for key, entry in list(table.items()):
            # torch wraps a lowering, and the wrapper takes the module of the function that it wraps.
            if is_foreign_function(entry) or not is_toolchain(getattr(entry, "__module__", None) or "torch"):
                name = key.name().partition(".")[0] if isinstance(key, torch._ops.OpOverload) else str(key)
                if name in operators or not is_custom(name):
                    found.append((f"{title} of {key}", entry))
    for title, patterns in _pattern_passes():
        for entry in {id(entry): entry for entries in patterns.values() for entry in entries}.values():
            if functions := _foreign_parts(entry):
                found.append((f"pattern in {title}", [entry.pattern, *functions]))
    return sorted(found, key=lambda pair: pair[0])


def _tables() -> Iterator[tuple[str, dict[Any, Any]]]:
    for kind, table in sys.modules["torch._decomp"].global_decomposition_table.items():
        yield f"{kind} decomposition", table
    for module, name in (
        ("decomposition", "decompositions"),
        ("lowering", "lowerings"),
        ("lowering", "user_lowerings"),
        ("codegen.common", "custom_backend_passes"),
    ):
        yield name, getattr(sys.modules.get(f"torch._inductor.{module}"), name, {})


def _pattern_passes() -> Iterator[tuple[str, dict[Any, list[Any]]]]:
    for module in ("pre_grad", "joint_graph", "post_grad"):
        namespace = getattr(sys.modules.get(f"torch._inductor.fx_passes.{module}"), "__dict__", {})
        for name, value in namespace.items():
            for index, item in enumerate(value if type(value) is list else [value]):
                if type(item).__name__ == "PatternMatcherPass":
                    yield f"{module}.{name}[{index}]", item.patterns


def _foreign_parts(entry: object) -> list[object]:
    """A replacement pattern keeps the user's functions in the closures of torch's."""
    functions = [value for value in vars(entry).values() if type(value) is FunctionType]
    cells = [cell for function in functions for cell in function.__closure__ or ()]
    held = [cell.cell_contents for cell in cells if "empty" not in repr(cell)]
    return [value for value in (*functions, *held) if is_foreign_function(value)]
