"""The parts of an ExportedProgram."""

from typing import Any

from torch import nn
from torch.export import ExportedProgram

from graphpickle._torch.hooks import is_input_check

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


def added_attributes(program: ExportedProgram) -> dict[str, object]:
    return {name: value for name, value in vars(program).items() if name not in _FIELDS}


def is_own_attribute(name: str) -> bool:
    return name in _FIELDS or hasattr(ExportedProgram, name)


def guards_code(program: ExportedProgram) -> list[str]:
    return program._guards_code


def make_program(parts: tuple[Any, ...]) -> ExportedProgram:
    # The constructor would rewrite the graph, and derive the guards anew.
    program = ExportedProgram.__new__(ExportedProgram)
    vars(program).update(zip(_FIELDS, parts, strict=True))
    return program


def checks_inputs_by_metadata(module: nn.Module) -> bool:
    """Whether this is a result of .module() that compares its inputs with meta["val"] on each call."""
    checks = any(map(is_input_check, module._forward_pre_hooks.values()))
    return checks and "_guards_fn" not in module._modules
