"""The parts of an ExportedProgram, and the closures that its .module() leaves on a GraphModule."""

import functools
import types
from typing import Any

from torch.export import ExportedProgram

_FIELDS = (
    "_graph_module",
    "_graph_signature",
    "_state_dict",
    "_range_constraints",
    "_module_call_graph",
    "_example_inputs",
    "_constants",
    "_verifiers",
    "_guards_code",
)
PART_NAMES = tuple(field.lstrip("_") for field in _FIELDS)
GUARDS_MODULE = "torch.export._unlift.GuardsFn"


def program_parts(program: ExportedProgram) -> list[Any]:
    return [getattr(program, field) for field in _FIELDS]


def guards_code(program: ExportedProgram) -> list[str]:
    return program._guards_code


def make_program(parts: tuple[Any, ...]) -> ExportedProgram:
    # The constructor would rewrite the graph, and derive the guards anew.
    program = ExportedProgram.__new__(ExportedProgram)
    vars(program).update(zip(_FIELDS, parts, strict=True))
    return program


def checks_inputs_by_metadata(module: Any) -> bool:
    """Whether this is a result of .module() that compares its inputs with meta["val"] on each call."""
    hooks = [getattr(hook, "__name__", None) for hook in module._forward_pre_hooks.values()]
    return "_check_input_constraints_pre_hook" in hooks and "_guards_fn" not in module._modules


def refuse_mode_change(module: Any, mode: bool = True) -> None:
    raise NotImplementedError("An exported program cannot switch between train() and eval(). Export it again.")


def enter_module_inputs(module_types: set[type], *_: Any, **__: Any) -> None:
    if module_types:
        from torch._export.non_strict_utils import _enter_enable_graph_inputs_of_type_nn_module

        _enter_enable_graph_inputs_of_type_nn_module(module_types)


def exit_module_inputs(module_types: set[type], *_: Any, **__: Any) -> None:
    if module_types:
        from torch._export.non_strict_utils import _exit_enable_graph_inputs_of_type_nn_module

        _exit_enable_graph_inputs_of_type_nn_module(module_types)


def describe_helper(value: Any) -> tuple[str, Any] | None:
    """(kind, what it closes over), if this is one of the closures of .module() or our stand-in for one."""
    if isinstance(value, types.MethodType):
        stubs = ("ExportedProgram.module.<locals>._train", "ExportedProgram.module.<locals>._eval")
        is_stub = value.__func__ is refuse_mode_change or getattr(value.__func__, "__qualname__", None) in stubs
        return ("fixed_mode", value.__self__) if is_stub else None
    if isinstance(value, functools.partial):
        kind = {id(enter_module_inputs): "enter_inputs", id(exit_module_inputs): "exit_inputs"}.get(id(value.func))
        return (kind, value.args[0]) if kind else None
    if getattr(value, "__qualname__", None) == "_create_stateful_graph_module.<locals>.<lambda>":
        entering = "_enter_enable_graph_inputs_of_type_nn_module" in value.__code__.co_names
        return "enter_inputs" if entering else "exit_inputs", value.__closure__[0].cell_contents
    return None


def make_helper(kind: str, subject: Any) -> Any:
    if kind == "fixed_mode":
        return types.MethodType(refuse_mode_change, subject)
    return functools.partial({"enter_inputs": enter_module_inputs, "exit_inputs": exit_module_inputs}[kind], subject)
