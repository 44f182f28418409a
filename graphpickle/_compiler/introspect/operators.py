"""What is registered for an operator: its schemas, its kernels, and its fake and backward functions.

The dispatcher keeps Python kernels where no API shows them. To learn which function a kernel is, it is called with
made-up arguments and stopped before its first instruction.
"""

import functools
import re
import sys
import weakref
from collections.abc import Callable
from types import CellType, FrameType, FunctionType
from typing import Any

import torch
from torch._library import simple_registry
from torch._library.custom_ops import OPDEFS
from torch.utils._pytree import tree_leaves

from graphpickle._compiler import Bypass
from graphpickle._compiler.introspect.origins import TORCH_FOLDER, is_foreign, is_toolchain_scope
from graphpickle._compiler.introspect.values import operator_name, outside_modes

_TRACED_KEY = re.compile(r"Autograd\w*|Autocast\w*|CompositeImplicitAutograd|Functionalize|ADInplaceOrView|Python|Meta")
# A line of the dispatcher's dump, such as "CPU: registered at ops.cpp:12". That of the schema starts with "debug".
_REGISTRATION = re.compile(r"^(\w+)(?:\[alias\])?: registered (?:at (.*?):\d+)?", re.MULTILINE)
# These files of torch's register operators for whoever calls them.
_ON_BEHALF = (f"{TORCH_FOLDER}library.py", f"{TORCH_FOLDER}_library")
_WRAPPING = ("torch.library", "torch._library")
_SCALARS: dict[str, object] = {"float": 1.0, "bool": False, "str": "", "number": 1, "complex": 1j, "int": 1}

_kernels_of: weakref.WeakKeyDictionary[torch.library.Library, tuple[int, list[str]]] = weakref.WeakKeyDictionary()
"""By library: how many kernels it had when it was examined, and `_foreign_places`."""


class _Stopped(BaseException):
    pass


def is_custom(name: str) -> bool:
    """Whether an operator, as in "namespace::name", was defined outside torch. An absent one counts as custom."""
    if "::" not in name:  # a higher-order operator
        return False
    if (made := OPDEFS.get(name.partition(".")[0])) is not None:
        return any(map(is_foreign, tree_leaves(_functions_of(made))))
    files = [_registrations(overload).get("debug", TORCH_FOLDER) for overload in _overloads(name)]
    return not files or not all(map(_is_torchs, files))


def has_native_kernels(name: str) -> bool:
    """Whether C++ outside torch has registered anything for an operator."""
    return bool(_native_keys(name))


def is_native_composite(name: str) -> bool:
    """Whether tracing runs the real body of an operator, and that body is C++ from outside torch."""
    return "CompositeImplicitAutograd" in _native_keys(name)


def _native_keys(name: str) -> set[str]:
    found = [pair for overload in _overloads(name) for pair in _registrations(overload).items()]
    return {key for key, file in found if not (file.endswith(".py") or _is_torchs(file) or file.startswith("<"))}


def custom_names(is_wanted: Callable[[str, str], bool]) -> list[str]:
    """The overloads that were defined outside torch, among those whose namespace and name are wanted."""
    wanted = (name for name in torch._C._dispatch_get_all_op_names() if is_wanted(*re.split(r"::|\.", name)[:2]))
    return sorted(filter(is_custom, wanted))


def _overloads(name: str) -> list[str]:
    base = name.partition(".")[0]
    return [
        ".".join(filter(None, (base, schema.overload_name))) for schema in torch._C._jit_get_schemas_for_operator(base)
    ]


def _registrations(overload: str) -> dict[str, str]:
    """By dispatch key, the source file that registered the kernel. Empty for an operator of TorchScript alone."""
    return dict(_REGISTRATION.findall(torch._C._dispatch_dump(overload)))


def _is_torchs(file: str) -> bool:
    return file.startswith((TORCH_FOLDER, _source_tree())) and not file.startswith(_ON_BEHALF)


@functools.cache
def _source_tree() -> str:
    """The folder in which this torch was built, and so the start of the path of each of its C++ files."""
    return re.split(r"(?<=[/\\])(?:build[/\\])?aten[/\\]", _registrations("aten::relu")["debug"])[0]


def definition(name: str) -> list[object]:
    """All that tracing a custom operator can run or read, for each of its overloads."""
    namespace, _, short_name = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), short_name, None)
    found: list[object] = []
    if (made := OPDEFS.get(name)) is not None:  # Its kernels look these up as they run.
        found += [_functions_of(made), sorted(made._disabled_kernel)]
    for overload in sorted(packet.overloads()) if packet is not None else ():
        operator = getattr(packet, overload)
        found += [str(operator._schema), sorted(map(str, operator.tags))]
        if not operator._defined_in_python and not torch._C._dispatch_has_kernel(operator.name()):
            continue
        keys = sorted(_registrations(operator.name()))
        entry = simple_registry.singleton.find(operator.name())
        fake = entry.fake_impl.kernel
        rules = sorted(entry.torch_dispatch_rules._data.items(), key=repr)
        found += [keys, _unwrapped(fake), rules, _python_overrides(operator)]
        found += [_unwrapped(_kernel(operator, key)) for key in _python_keys(operator)]
    return found


def overrides_of_torch() -> list[tuple[str, object]]:
    """The user's functions that tracing would run for torch's own operators."""
    found: list[tuple[str, object]] = []
    # torch keeps no list of its Library objects, but each has a finalizer.
    for finalizer in list(weakref.finalize._registry.values()):  # type: ignore[attr-defined]
        if type(library := finalizer.weakref()) is torch.library.Library:
            if _kernels_of.get(library, (None,))[0] != len(library._op_impls):
                _kernels_of[library] = len(library._op_impls), _foreign_places(library._op_impls)
            found += [(place, _unwrapped(_kernel_at(place))) for place in _kernels_of[library][1]]
    for operator in torch._ops.get_cached_ops():
        if (operator.py_kernels or operator.python_key_table) and (overrides := _python_overrides(operator)):
            found += [] if is_custom(operator.name()) else [(operator.name(), overrides)]
    for name, entry in list(simple_registry.singleton._data.items()):
        if name not in OPDEFS and entry.fake_impl.kernel:
            fake = _unwrapped(entry.fake_impl.kernel)
            found += [(name, fake)] if any(map(is_foreign, tree_leaves(fake))) and not is_custom(name) else []
    return sorted(found, key=lambda pair: pair[0])


def _foreign_places(places: set[str]) -> list[str]:
    """Of one library's kernels, as "namespace/name/key", those that are the user's and are for an operator of torch."""
    traced = [place.split("/") for place in sorted(places) if _TRACED_KEY.fullmatch(place.split("/")[2] or "Python")]
    if not traced:
        return []
    namespace, name, key = traced[0]  # All of a library's kernels have the library's origin.
    if _is_torchs(_registrations(f"{namespace}::{name}").get(key or "CompositeImplicitAutograd", TORCH_FOLDER)):
        return []
    qualified = {"/".join(place): f"{place[0]}::{place[1]}" for place in traced}
    of_torch = [place for place, name in qualified.items() if name not in OPDEFS and not is_custom(name)]
    return [place for place in of_torch if _holds_foreign_code(_kernel_at(place))]


def _kernel_at(place: str) -> tuple[FunctionType, dict[str, object]]:
    namespace, name, key = place.split("/")
    packet, _, overload = name.partition(".")
    return _kernel(getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default"), key)


def _functions_of(made: Any) -> object:
    """All that was registered through the result of `custom_op`."""
    return _unwrapped(
        {field: value for field, value in vars(made).items() if field.endswith(("_fn", "_fns", "_dtype"))}
    )


def _python_overrides(operator: Any) -> list[tuple[str, object]]:
    table = {**operator.py_kernels, **operator.python_key_table}
    return sorted(((str(key), kernel) for key, kernel in table.items() if is_foreign(kernel)), key=repr)


def _python_keys(operator: Any) -> list[str]:
    prefix = operator.name().replace("::", "/") + "/"
    return sorted(place.removeprefix(prefix) for place in torch.library._impls if place.startswith(prefix))


def _kernel(operator: Any, key: str) -> tuple[FunctionType, dict[str, object]]:
    """The function behind a kernel, and the arguments that a partial or a method gives it."""
    caught: list[tuple[FunctionType, dict[str, object]]] = []

    def stop(frame: FrameType, event: str, _argument: object) -> None:
        if event == "call":
            code, arguments = frame.f_code, dict(frame.f_locals)
            closure = tuple(CellType(arguments.pop(name, None)) for name in code.co_freevars)
            function = FunctionType(code, frame.f_globals, closure=closure)  # A running frame does not tell its own.
            caught.append(
                (function, {name: value for name, value in arguments.items() if not _holds_dispatch_keys(value)})
            )
            raise _Stopped

    schema, previous = operator._schema, sys.gettrace()
    dispatch_key = getattr(torch._C.DispatchKey, key or "CompositeImplicitAutograd", None)
    try:
        with outside_modes():
            args = [_made_up(argument.type) for argument in schema.arguments if not argument.kwarg_only]
            kwargs = {argument.name: _made_up(argument.type) for argument in schema.arguments if argument.kwarg_only}
            sys.settrace(stop)
            try:
                operator._op_dk(dispatch_key, *args, **kwargs)
            finally:
                sys.settrace(previous)
    except _Stopped:
        return caught[0]
    except Exception:
        pass  # The arguments were refused, or the kernel is no Python function.
    raise Bypass(f"the {key} kernel of {operator.name()} cannot be examined")


def _unwrapped(value: Any, seen: tuple[int, ...] = ()) -> object:
    """Without torch.library's wrappers and records, which also hold where they were made and whether they have run."""
    if id(value) in seen:
        return None
    if type(value) is FunctionType and str(value.__globals__.get("__name__")).startswith(_WRAPPING):
        cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
        parts = [part for part in cells if type(part) is not bool]
    elif isinstance(value, type) and value.__name__.startswith("GeneratedBackwardFor"):
        parts = [value.forward, value.backward]  # type: ignore[attr-defined]
    elif type(value).__module__.startswith(_WRAPPING) and operator_name(value) is None:
        parts = [part for part in getattr(value, "__dict__", {}).values() if callable(part) or type(part) is list]
    elif type(value) in (tuple, list, dict):
        parts = list(value.items() if type(value) is dict else value)
    else:
        return value
    return [_unwrapped(part, (*seen, id(value))) for part in parts]


def _made_up(kind: Any) -> object:
    if isinstance(kind, torch.OptionalType):
        return None
    if isinstance(kind, torch.ListType):
        return []
    if isinstance(kind, torch.TensorType):
        return torch.empty(0, device="meta")
    return torch.device("meta") if isinstance(kind, torch.DeviceObjType) else _SCALARS.get(str(kind))


def _holds_dispatch_keys(value: object) -> bool:
    items = value if type(value) is tuple else (value,)
    return any(isinstance(item, torch._C.DispatchKeySet) for item in items)


def _holds_foreign_code(kernel: tuple[FunctionType, dict[str, object]]) -> bool:
    """torch.library may have wrapped the user's function in one of its own."""
    scope = kernel[0].__globals__
    if str(scope.get("__name__")).startswith(_WRAPPING):
        return any(map(is_foreign, tree_leaves(_unwrapped(kernel))))
    return not is_toolchain_scope(scope)
