"""What nn.Module and GraphModule keep in their __dict__."""

import functools
import itertools
import operator
import os
import threading
from typing import Any

from torch import fx, nn
from torch.export import UnflattenedModule
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.nn.utils import parametrize

from graphpickle._format.schema import MEMBER_TABLES
from graphpickle._torch.transient import DERIVED_MODULE_ATTRIBUTES, TRANSIENT_ATTRIBUTES

_BLANK = vars(nn.Module())
CONTAINER_TYPES = {name: type(value) for name, value in _BLANK.items() if isinstance(value, dict | set)}
_SCALARS = {name: value for name, value in _BLANK.items() if name not in CONTAINER_TYPES}
_INTERNAL = frozenset(_BLANK) - {"training"}
_NOT_COPIED = frozenset(_BLANK) | TRANSIENT_ATTRIBUTES
# What recompile() makes, and the methods that copy it from __dict__.
GENERATED = ("forward", "_code", "_lineno_map", "_prologue_start", "__reduce__", "__reduce_package__")


COMPILED_MODULE = "torch._dynamo.eval_frame.OptimizedModule"
# A path into an object of one of these modules leads to torch's own machinery, and to no state of a model.
INTERNAL_MODULES = ("sympy", "torch.utils._sympy", "torch.fx.experimental.symbolic_shapes", "torch.export.exported")


def blank_state() -> dict[str, Any]:
    """The __dict__ of a module that holds nothing."""
    state = _BLANK.copy()
    for name, kind in CONTAINER_TYPES.items():
        state[name] = kind()
    return state


def split_state(
    state: dict[str, Any], cls: type, derived: tuple[str, ...]
) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """The plain attributes, and the tables of members and hooks; both less what blank_state() or a load supplies."""
    attributes, tables = {}, []
    for name, blank in _SCALARS.items():
        if state.get(name, blank) is not blank:
            attributes[name] = state[name]
    for name in itertools.filterfalse(_NOT_COPIED.__contains__, state):
        attributes[name] = state[name]
    for name in filter(state.get, CONTAINER_TYPES):
        tables.append((name, state[name]))
    for name in derived:
        attributes.pop(name, None)
    if cls is UnflattenedModule:  # torch wraps this method of the instance, only to hide it from Dynamo
        attributes.pop("process_forward_inputs", None)
    return attributes, tables


@functools.lru_cache(maxsize=1024)
def has_own_getstate(cls: type) -> bool:
    # The quantized layers' version drops their children and hooks, and their packed weights can be saved directly.
    owner = next((base for base in cls.__mro__ if "__getstate__" in vars(base)), object)
    return owner not in (object, nn.Module, fx.GraphModule) and not owner.__module__.startswith("torch.ao.")


@functools.lru_cache(maxsize=1024)
def has_own_setstate(cls: type) -> bool:
    owner = next(base for base in cls.__mro__ if "__setstate__" in vars(base))
    return owner is not nn.Module and not owner.__module__.startswith("torch.ao.")


def has_users_setstate(cls: type) -> bool:
    return getattr(cls.__setstate__, "__module__", "").partition(".")[0] != "torch"  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=1024)
def reserved_names(cls: type) -> frozenset[str]:
    """Names that an instance may not hold, because torch's own code would call them, or be misled by them."""
    names = {"forward", "_compiled_call_impl", "_wrapped_call"}
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] in ("torch", "builtins"):
            names.update(name for name, value in vars(base).items() if hasattr(value, "__get__"))
    return frozenset(names)


@functools.lru_cache(maxsize=1024)
def has_slots(cls: type) -> bool:
    return any(vars(base).get("__slots__") for base in cls.__mro__)


def instance_class(module: nn.Module) -> type:
    """The module's class, below the one that parametrizations make."""
    return type(module).__bases__[0] if parametrized_names(module) else type(module)


def declared_class(module: nn.Module) -> type:
    """The class that the user wrote, below the one that each GraphModule has to itself."""
    cls = instance_class(module)
    if cls.__qualname__.endswith(".GraphModuleImpl"):
        cls = cls.__bases__[0]
    return fx.GraphModule if cls is _LazyGraphModule else cls


def parametrized_names(module: nn.Module) -> list[str]:
    cls = type(module)
    if cls.__module__ != parametrize.__name__ or not cls.__name__.startswith("Parametrized"):
        return []
    return [name for name, value in vars(cls).items() if isinstance(value, property)]


def parametrize_class(module: nn.Module, names: list[str]) -> None:
    """Give the module the properties that compute these tensors, without running the parametrizations."""
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)


def is_internal(module: nn.Module, name: str) -> bool:
    of_a_graph_module = name in DERIVED_MODULE_ATTRIBUTES or name in ("_in_spec", "_out_spec")
    cls: type = type(module)
    return name in _BLANK or name in reserved_names(cls) or (of_a_graph_module and isinstance(module, fx.GraphModule))


def member(module: nn.Module, name: str, missing: object) -> Any:
    """The parameter, buffer, child or plain attribute of that name, found without running any code."""
    state = vars(module)
    if name in state:
        is_derived = name in DERIVED_MODULE_ATTRIBUTES and isinstance(module, fx.GraphModule)
        return missing if is_derived or name in _INTERNAL else state[name]
    for table in MEMBER_TABLES:
        if name in state[table]:
            return state[table][name]
    return missing


def names_recurrent_weights(state: dict[str, Any]) -> bool:
    """Otherwise RNNBase.__setstate__ takes the state for an old one, and loops as often as it says."""
    names = state.get("_all_weights")
    return type(names) is list and all(type(layer) is list and set(map(type, layer)) == {str} for layer in names)


def new_graph_module(cls: type, class_name: str) -> fx.GraphModule:
    module: fx.GraphModule = fx.GraphModule.__new__(cls)  # type: ignore[arg-type]
    type(module).__name__ = class_name
    vars(module).update(blank_state())
    vars(module).update(
        {name: value.copy() if value is not None else None for name, value in _graph_defaults().items()}
    )
    return module


def attach_graph(module: fx.GraphModule, graph: fx.Graph) -> None:
    """Like `module.graph = graph`, but code is generated when it is first needed."""
    vars(module)["_graph"] = graph
    graph.owning_module = module
    generation = _Generation(module, instance_class(module))
    for name in GENERATED:
        setattr(generation.cls, name, _GeneratedOnUse(generation, name))


class _Generation:
    """Generates one module's code, once, whichever threads ask for it."""

    def __init__(self, module: fx.GraphModule, cls: type) -> None:
        self.module, self.cls = module, cls
        self._unfinished = False  # after an interrupt, or in a child that was forked meanwhile
        self._locks: dict[int, threading.RLock] = {}  # by process: a child has not the thread that holds its parent's

    def run(self) -> None:
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            if self._unfinished or "_code" not in vars(self.module):
                self._unfinished = True
                self.module.recompile()
                self._unfinished = False
            for name in GENERATED:
                if isinstance(vars(self.cls).get(name), _GeneratedOnUse):
                    delattr(self.cls, name)


class _GeneratedOnUse:
    """Sits on the class that each GraphModule has to itself, until the first use of the attribute compiles the graph.

    torch's _LazyGraphModule would run the module's hooks twice on the first call, and cannot serve for a subclass.
    """

    def __init__(self, generation: _Generation, name: str) -> None:
        self._generation, self._name = generation, name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        self._generation.run()
        return getattr(owner if instance is None else instance, self._name)


@functools.cache
def _graph_defaults() -> dict[str, Any]:
    """The empty lists, dicts and Nones that GraphModule.__init__ adds in this version of torch."""
    state = vars(fx.GraphModule(nn.Module(), fx.Graph()))
    added = itertools.filterfalse(functools.partial(operator.contains, _BLANK), state)
    return {name: state[name] for name in added if state[name] is None or state[name] in ([], {})}
