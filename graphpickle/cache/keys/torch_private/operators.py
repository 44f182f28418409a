"""What is registered for an operator: its schemas, its kernels, and its fake and backward functions.

The dispatcher keeps Python kernels where no API shows them. To learn which function a kernel is, it is called with
made-up arguments and stopped before its first instruction.
"""

import re
import sys
from types import CellType, FrameType, FunctionType
from typing import Any

import torch
from torch._library import simple_registry
from torch._library.custom_ops import OPDEFS

from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.origins import is_foreign_function, is_toolchain
from graphpickle.cache.keys.torch_private.values import operator_name, outside_modes

_TRACED_KEY = re.compile(r"Autograd\w*|Autocast\w*|CompositeImplicitAutograd|Functionalize|ADInplaceOrView|Python")
_REGISTERED_KEY = re.compile(r"^(\w+)(?:\[alias\])?: ", re.MULTILINE)
# Namespaces that come with torch, whose version settles them. Some are filled only as they are needed.
_TORCHS_OWN = re.compile(
    r"(aten|prims?|inductor\w*|_inductor\w*|_?c10d\w*|_dtensor|device_mesh|fsdp|symm_mem|bucketing|streams|profiler"
    r"|debug_mode_ops|export|rngprims|debugprims|_?quantized\w*|mkl\w*|onednn|flex_lib|onnx\w*|_test\w*)::"
)
_WRAPPING = ("torch.library", "torch._library")
_SCALARS: dict[str, object] = {"float": 1.0, "bool": False, "str": "", "number": 1, "complex": 1j, "int": 1}


class _Stopped(BaseException):
    pass


def is_custom(name: str) -> bool:
    return "::" in name and not _TORCHS_OWN.match(name)


def custom_names() -> list[str]:
    """Every overload that the process has beyond torch's own."""
    return [name for name in torch._C._dispatch_get_all_op_names() if is_custom(name)]


def definition(name: str) -> list[object]:
    """All that tracing a custom operator can run or read, for each of its overloads."""
    namespace, _, short_name = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), short_name, None)
    found: list[object] = [getattr(sys.modules.get(namespace), "__version__", None)]
    if (made := OPDEFS.get(name)) is not None:  # Its kernels look these up as they run.
        functions = {field: value for field, value in vars(made).items() if field.endswith(("_fn", "_fns", "_dtype"))}
        found += [_unwrapped(functions), sorted(made._disabled_kernel)]
    for overload in sorted(packet.overloads()) if packet is not None else ():
        operator = getattr(packet, overload)
        found += [str(operator._schema), sorted(map(str, operator.tags))]
        if not operator._defined_in_python and not torch._C._dispatch_has_kernel(operator.name()):
            continue
        keys = sorted(
            set(_REGISTERED_KEY.findall(torch._C._dispatch_dump(operator.name()))) - {"name", "schema", "debug"}
        )
        entry = simple_registry.singleton.find(operator.name())
        fake = entry.fake_impl.kernel
        rules = sorted(entry.torch_dispatch_rules._data.items(), key=repr)
        found += [keys, _unwrapped(fake), rules, _python_overrides(operator)]
        found += [_unwrapped(_kernel(operator, key)) for key in _python_keys(operator)]
    return found


def overrides_of_aten() -> list[object]:
    """The user's functions that tracing would run for torch's own operators."""
    found: list[object] = []
    for place in sorted(place for place in torch.library._impls if not place.endswith("/Meta")):
        namespace, name, key = place.split("/")
        if namespace == "aten" and _TRACED_KEY.fullmatch(key or "CompositeImplicitAutograd"):
            packet, _, overload = name.partition(".")
            kernel = _kernel(getattr(getattr(torch.ops.aten, packet), overload or "default"), key)
            found += [(place, _unwrapped(kernel))] if _holds_foreign_code(kernel) else []
    for operator in torch._ops.get_cached_ops():
        if operator.py_kernels or operator.python_key_table:
            found += [(operator.name(), *pair) for pair in _python_overrides(operator) if operator.namespace == "aten"]
    return sorted(found, key=lambda item: item[0])  # type: ignore[index]


def _python_overrides(operator: Any) -> list[tuple[str, object]]:
    table = {**operator.py_kernels, **operator.python_key_table}
    return sorted(((str(key), kernel) for key, kernel in table.items() if is_foreign_function(kernel)), key=repr)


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
    raise Uncacheable(f"the {key} kernel of {operator.name()} cannot be examined")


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
    """torch.library's own wrappers stand for a function of the user's."""
    module = str(kernel[0].__globals__.get("__name__"))
    return not is_toolchain(module) or module.startswith(_WRAPPING)
