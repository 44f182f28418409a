"""Callables that Dynamo and Inductor make for a single node. They have no importable name, so each is described.

A description is a kind and plain values. Making one again never follows a name beyond a fixed set of torch's own.
"""

import functools
import importlib
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphpickle.errors import MissingNameError

_NUMPY_MODULES = ("torch._numpy", "torch._numpy.fft", "torch._numpy.linalg", "torch._numpy.random")
_NUMPY_SETTINGS = ("seed", "set_default_dtype")  # these change the whole process
_OPERATORS = """abs add and_ eq floordiv ge getitem gt invert le lshift lt matmul mod mul ne neg not_ or_ pos pow rshift
    setitem sub truediv xor iadd iand ifloordiv ilshift imatmul imod imul ior ipow irshift isub itruediv ixor""".split()
# In torch 2.11, Dynamo hides the mesh and placements of these calls in a closure.
_DTENSOR_CLOSURES = {
    "fn_with_prim_types": "from_local",
    "redistribute_fn_with_prim_types": "redistribute",
    "to_local_fn_with_prim_types": "to_local",
}
_MOST_MATCHED_NODES = 10_000


class DTensorCall:
    """Stands for one of those closures."""

    def __init__(self, method: str, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if method not in _DTENSOR_CLOSURES.values():
            raise ValueError("a DTensor has no such method")
        self.method, self.args, self.kwargs = method, args, kwargs
        # FX names a target in its code after these.
        self.__name__ = "prim from_local" if method == "from_local" else f"prim_{method}"
        self.__module__ = f"torch._dynamo.variables.{'torch' if method == 'from_local' else 'tensor'}"

    def __call__(self, tensor: torch.Tensor, **geometry: object) -> torch.Tensor:
        from torch.distributed.tensor import DTensor

        owner = DTensor if self.method == "from_local" else type(tensor)
        return getattr(owner, self.method)(tensor, *self.args, **self.kwargs, **geometry)


def describe_target(target: Any) -> tuple[object, ...] | None:
    """(kind, *fields), if this is such a callable and make_target could make it again."""
    kind = type(target)
    if kind.__module__ == "torch._dynamo.utils":
        return _describe_numpy_wrapper(target)
    if kind is DTensorCall:
        return "dtensor_call", target.method, target.args, target.kwargs
    if kind is types.FunctionType and str(target.__module__).startswith("torch._dynamo.variables."):
        method = _DTENSOR_CLOSURES.get(target.__code__.co_name)
        cells = _closed_over(target)
        return method and ("dtensor_call", method, tuple(cells["args_as_value"]), cells["kwargs_as_value"])  # type: ignore[return-value]
    if kind is functools.partial and _is_inductors_lowering(target.func):
        return "lowering", _lowering_name(target.func), len(target.args[0].nodes)
    return None


def make_target(kind: str, *fields: Any) -> Callable[..., object]:
    if not fields or type(fields[0]) is not str:
        raise ValueError("it has no name")
    if kind == "dtensor_call":
        return DTensorCall(*fields)
    if kind == "lowering":
        return _make_lowering(*fields)
    from torch._dynamo import utils

    (name,) = fields
    if kind == "numpy_function" and name in _numpy_functions():
        return utils.numpy_to_tensor_wrapper(_numpy_functions()[name])
    if kind == "numpy_method" and _is_array_method(name):
        return utils.numpy_method_wrapper(name)
    if kind == "numpy_operator" and name in _OPERATORS:
        return utils.numpy_operator_wrapper(getattr(operator, name))
    raise _missing(f"{kind!r:.50} called {name!r:.200}")


def _missing(what: str) -> MissingNameError:
    return MissingNameError(f"torch {torch.__version__} has no {what}", remedy="Load with the torch that saved it.")


def _describe_numpy_wrapper(wrapper: Any) -> tuple[object, ...] | None:
    match type(wrapper).__name__:
        case "numpy_to_tensor_wrapper":
            names = [name for name, function in _numpy_functions().items() if function is wrapper.f]
            return ("numpy_function", min(names)) if names else None
        case "numpy_method_wrapper" if _is_array_method(wrapper.method):
            return "numpy_method", wrapper.method
        case "numpy_operator_wrapper":
            names = [name for name in _OPERATORS if getattr(operator, name) is wrapper.op]
            return ("numpy_operator", names[0]) if names else None
    return None


@functools.cache
def _numpy_functions() -> dict[str, Callable[..., object]]:
    """torch's versions of NumPy's functions, by names such as "linalg.norm". None of them reaches a file."""
    functions = {}
    for module in _NUMPY_MODULES:
        for name, value in vars(importlib.import_module(module)).items():
            is_torchs = callable(value) and str(getattr(value, "__module__", "")).startswith("torch._numpy")
            if is_torchs and not name.startswith("_") and name not in _NUMPY_SETTINGS:
                functions[f"{module}.{name}".removeprefix("torch._numpy.")] = value
    return functions


def _is_array_method(name: str) -> bool:
    from torch._numpy import ndarray

    bare = name.strip("_")
    is_operator = name == f"__{bare}__" and any(
        word.strip("_") in (bare, bare.removeprefix("r")) for word in _OPERATORS
    )
    return (is_operator or not name.startswith("_")) and callable(vars(ndarray).get(name))


def _closed_over(function: types.FunctionType) -> dict[str, Any]:
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def _is_inductors_lowering(function: object) -> bool:
    is_lowering = isinstance(function, types.FunctionType) and hasattr(function, "_inductor_lowering_function")
    return is_lowering and function.__module__.startswith("torch._inductor.fx_passes.")


def _lowering_name(handler: types.FunctionType) -> str:
    """One local function serves many fusions, which differ in what it closes over."""
    settings = [f"{name}={_setting(value)}" for name, value in _closed_over(handler).items()]
    return f"{handler.__module__}.{handler.__qualname__}({', '.join(settings)})"


def _setting(value: object) -> str:
    if isinstance(value, types.FunctionType):
        return _lowering_name(value)
    return repr(vars(value) if type(value).__repr__ is object.__repr__ else value)


def _make_lowering(name: str, matched_nodes: int) -> Callable[..., object]:
    if not 0 <= matched_nodes <= _MOST_MATCHED_NODES:
        raise ValueError("a lowering stands for too many nodes")
    short_name = name.partition("(")[0].rpartition(".")[2]
    alike = (handler for handler in _lowerings() if handler.__name__ == short_name)
    handler = next((handler for handler in alike if _lowering_name(handler) == name), None)
    if handler is None:
        raise _missing(f"lowering {name!r:.300}")
    # All that Inductor's own handlers read of the match is how many nodes it replaced, for their counters.
    match = types.SimpleNamespace(nodes=[None] * matched_nodes)
    return functools.update_wrapper(functools.partial(handler, match), handler)


def _lowerings() -> Iterator[types.FunctionType]:
    from torch._inductor.fx_passes import post_grad

    post_grad.lazy_init()
    for patterns in post_grad.pass_patterns:
        for entries in patterns.patterns.values():
            handlers = (getattr(entry, "handler", None) for entry in entries)
            yield from filter(_is_inductors_lowering, handlers)  # type: ignore[arg-type]
