"""Local functions that torch leaves on modules. They have no importable name, so each has a stand-in here."""

import functools
import importlib
import types
from typing import Any

from graphpickle._torch.names import APPLIED_CLASSES, APPLY_BY_NAME, APPLY_BY_NAME_KIND
from graphpickle.errors import UntrustedError

NEWER_KINDS = ("split_module", APPLY_BY_NAME_KIND)  # than the first release
COMPILED_FUNCTIONS_HOME = "torch._dynamo.eval_frame"  # of the functions that torch.compile returns
METHOD_STUBS = {"train": "fixed_mode", "eval": "fixed_mode", "forward": "split_module"}
"""The methods that torch replaces on an instance by one that raises, each with the kind of that closure."""


def refuse_mode_change(module: Any, mode: bool = True) -> None:
    raise NotImplementedError("An exported program cannot switch between train() and eval(). Export it again.")


def refuse_direct_call(*_: object, **__: object) -> None:
    raise RuntimeError("A pipeline's split module cannot be called itself. Call its Pipe, or its stages in turn.")


def apply_listed_function(class_name: str, *args: object, **kwargs: object) -> object:
    """Stands for torch's function that imports any autograd function by its name, and applies it."""
    if type(class_name) is not str or class_name not in APPLIED_CLASSES:
        raise UntrustedError([".".join(APPLY_BY_NAME)])
    return apply_by_name()(class_name, *args, **kwargs)


def apply_by_name() -> Any:
    module, name = APPLY_BY_NAME
    return getattr(importlib.import_module(module), name)


def enter_module_inputs(module_types: set[type], *_: Any, **__: Any) -> None:
    if module_types:
        from torch._export.non_strict_utils import _enter_enable_graph_inputs_of_type_nn_module

        _enter_enable_graph_inputs_of_type_nn_module(module_types)


def exit_module_inputs(module_types: set[type], *_: Any, **__: Any) -> None:
    if module_types:
        from torch._export.non_strict_utils import _exit_enable_graph_inputs_of_type_nn_module

        _exit_enable_graph_inputs_of_type_nn_module(module_types)


def accept_old_weight_norm_keys(name: str, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets a layer with the weight_norm parametrization load a checkpoint of the older, hook-based one."""
    old_keys = [f"{prefix}{name}_{part}" for part in "gv"]
    if all(key in state for key in old_keys):
        for position, key in enumerate(old_keys):
            state[f"{prefix}parametrizations.{name}.original{position}"] = state.pop(key)


def observer_placement(module: Any) -> dict[str, Any] | None:
    """Puts the observers that a qconfig makes on the module's device."""
    device = next((tensor.device for tensor in (*module.parameters(), *module.buffers())), None)
    return None if device is None else {"device": device}


_STAND_INS: dict[str, Any] = {
    "enter_inputs": enter_module_inputs,
    "exit_inputs": exit_module_inputs,
    "observer_placement": observer_placement,
    "weight_norm_keys": accept_old_weight_norm_keys,
}
_MODE_STUBS = [
    f"{maker}.<locals>.{stub}"
    for maker in ("ExportedProgram.module", "_disallow_eval_train")
    for stub in ("_train", "_eval")
]


def describe_closure(value: Any) -> tuple[str, Any] | None:
    """(kind, what it closes over), if this is one of those functions or our stand-in for one."""
    if isinstance(value, types.MethodType):
        is_stub = value.__func__ is refuse_mode_change or _torch_name(value.__func__) in _MODE_STUBS
        return ("fixed_mode", value.__self__) if is_stub else None
    if isinstance(value, functools.partial):
        return next(((kind, value.args[0]) for kind, function in _STAND_INS.items() if function is value.func), None)
    if _torch_name(value) == "_create_stateful_graph_module.<locals>.<lambda>":
        entering = "_enter_enable_graph_inputs_of_type_nn_module" in value.__code__.co_names
        return "enter_inputs" if entering else "exit_inputs", value.__closure__[0].cell_contents
    if value is apply_listed_function or _torch_name(value) == APPLY_BY_NAME[1]:
        return APPLY_BY_NAME_KIND, None
    if value is refuse_direct_call or _torch_name(value) == "Pipe.__init__.<locals>.throw":
        return "split_module", None
    if _torch_name(value) == "weight_norm.<locals>._weight_norm_compat_hook":
        return "weight_norm_keys", value.__closure__[0].cell_contents
    if _torch_name(value) == "_add_module_to_qconfig_obs_ctr.<locals>.get_factory_kwargs_based_on_module_device":
        return "observer_placement", value.__closure__[0].cell_contents
    return None


def _torch_name(value: Any) -> str | None:
    is_torchs = type(value) is types.FunctionType and str(value.__module__).startswith(("torch.", "torchao."))
    return value.__qualname__ if is_torchs else None


def make_closure(kind: str, subject: Any) -> Any:
    if kind == "fixed_mode":
        return types.MethodType(refuse_mode_change, subject)
    if kind == APPLY_BY_NAME_KIND:
        return apply_listed_function
    if kind == "split_module":
        return refuse_direct_call
    return functools.partial(_STAND_INS[kind], subject)
