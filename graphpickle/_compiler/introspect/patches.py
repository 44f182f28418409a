"""Code from outside the toolchain that has been patched into torch.

Only imported modules are searched, since nobody can have changed the others. A namespace is searched again only when
it has changed.
"""

import functools
import gc
import inspect
import itertools
import operator
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MethodDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple, TypeVar

from torch._C._dynamo.guards import dict_version
from torch._dynamo import trace_rules
from torch._dynamo.variables.functions import PolyfilledFunctionVariable

from graphpickle._compiler.introspect.origins import is_foreign, is_toolchain, is_users, package_of, toolchain_scopes

_NOT_CODE = frozenset(
    {
        str,
        int,
        bool,
        float,
        tuple,
        list,
        dict,
        set,
        type(None),
        ModuleType,
        BuiltinFunctionType,
        GetSetDescriptorType,
        MethodDescriptorType,
    }
)


T = TypeVar("T")
Namespace = dict[Any, Any]

_latest = SimpleNamespace(namespaces=[], versions=[], results=[], found={})
"""The dicts of the latest search of all of torch, with the version and the result of each, and all that it found."""


class _Found(NamedTuple):
    patches: dict[str, object]
    classes: dict[int, type]
    """Those that a module defines, by id."""


_NOTHING = _Found({}, {})
"""Shared by thousands of classes, since each object that stays alive brings the next full collection nearer."""


def by_version(compute: Callable[[Namespace], T]) -> Callable[[Namespace], T]:
    """Remember the result for a dict that lives as long as the process, until the dict changes."""
    known: dict[int, tuple[Namespace, int, T]] = {}

    @functools.wraps(compute)
    def remembering(namespace: Namespace) -> T:
        version = dict_version(namespace)
        if id(namespace) not in known or known[id(namespace)][1] != version:
            known[id(namespace)] = (namespace, version, compute(namespace))
        return known[id(namespace)][2]

    return remembering


def patches_to_torch() -> dict[str, object]:
    """What has been put into any module or class of torch, by its full name."""
    versions = list(map(dict_version, _latest.namespaces))  # There are thousands, so no Python runs for each.
    changed = itertools.compress(
        zip(_latest.namespaces, _latest.results, strict=True), map(operator.ne, versions, _latest.versions)
    )
    if not versions or any(_search(namespace) != result for namespace, result in changed):
        _search_torch()
    else:
        _latest.versions = versions
    return _latest.found


def patches_to(cls: type) -> dict[str, object]:
    """What has been put into one class of the toolchain."""
    return dict(_search(_dict_of(cls)).patches)


def dynamo_directives() -> list[tuple[str, object]]:
    """What Dynamo has been told to trace in the place of a C function, and which modules it skips or inlines."""
    handlers = PolyfilledFunctionVariable._get_polyfill_handlers().items()
    found = [(repr(getattr(original, "__qualname__", "")), inspect.unwrap(stand_in)) for original, stand_in in handlers]
    substitutes = sorted((pair for pair in found if is_foreign(pair[1])), key=lambda pair: pair[0])
    return [
        *substitutes,
        ("inlined", sorted(trace_rules.MOD_INLINELIST)),
        ("skipped", sorted(trace_rules.MOD_SKIPLIST)),
    ]


def _search_torch() -> None:
    pending = [(name, vars(module)) for name, module in _torch_modules(sys.modules).items()]
    namespaces, results, found = [sys.modules], [_search(sys.modules)], dict[str, object]()
    for name, namespace in pending:  # It grows by the classes of each module.
        namespaces.append(namespace)
        results.append(_search(namespace))
        pending += [(f"{name}.{cls.__qualname__}", _dict_of(cls)) for cls in results[-1].classes.values()]
        found |= {f"{name}.{member}": value for member, value in results[-1].patches.items()}
    vars(_latest).update(
        namespaces=namespaces,
        versions=list(map(dict_version, namespaces)),
        results=results,
        found=dict(sorted(found.items())),
    )


@by_version
def _search(namespace: Namespace) -> _Found:
    if namespace is sys.modules:
        return _Found(dict(_torch_modules(namespace)), {})
    patches = _foreign_members(namespace)
    if "__spec__" not in namespace:  # a class
        return _Found(patches, {}) if patches else _NOTHING
    classes = [value for value in list(namespace.values()) if issubclass(type(value), type)]
    return _Found(
        {name: value for name, value in patches.items() if not _is_imported(value, name, namespace)},
        {id(cls): cls for cls in classes if cls.__module__ == namespace.get("__name__")},
    )


def _torch_modules(modules: Namespace) -> dict[str, ModuleType]:
    return {name: module for name, module in list(modules.items()) if f"{name}.".startswith("torch.") and module}


def _foreign_members(namespace: Namespace) -> dict[str, object]:
    return {
        name: value
        for name, value in list(namespace.items())
        # Most members are torch's own functions, and are ruled out without a call.
        if type(value) not in _NOT_CODE
        and not (type(value) is FunctionType and id(value.__globals__) in toolchain_scopes)
        and is_foreign(value)
    }


def _dict_of(cls: type) -> Namespace:
    """`vars` of a class is a read-only view, which refers to the real dict."""
    return gc.get_referents(vars(cls))[0]


def _is_imported(value: Any, name: str, scope: dict[str, Any]) -> bool:
    """Whether torch itself has imported this from an optional package, such as `yaml`."""
    origin = getattr(value, "__module__", None)
    if is_users(sys.modules.get(str(origin))) or is_toolchain(origin):  # The second is a wrapper in disguise.
        return False
    return name in _imported_names(str(scope.get("__file__")), package_of(origin))


@functools.cache
def _imported_names(file: str, package: str) -> set[str]:
    source = Path(file).read_text(errors="replace") if file.endswith(".py") and Path(file).is_file() else ""
    return set(re.findall(r"\w+", source)) if re.search(rf"\b(from|import) {package}\b", source) else set()
