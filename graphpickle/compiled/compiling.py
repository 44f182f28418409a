"""graphpickle.compile."""

from typing import Any

import torch
from torch.export import ExportedProgram

from graphpickle._torch.modes import neutral_modes
from graphpickle.compiled.kernels import KernelSet, is_plain
from graphpickle.compiled.machines import describe_machine
from graphpickle.compiled.program import CompiledProgram, devices_of, weights_of
from graphpickle.compiled.torch_private.flattening import flatten_program
from graphpickle.compiled.torch_private.lowering import inductor_settings, lower
from graphpickle.errors import CompileError, GraphPickleError, UsageError


def compile(program: ExportedProgram | CompiledProgram, /, **options: object) -> CompiledProgram:
    """Build kernels for this machine with Inductor, whose options these are. Kernels for other machines are kept."""
    settings = inductor_settings(options)
    earlier = program.kernel_sets() if isinstance(program, CompiledProgram) else []
    exported = program.program if isinstance(program, CompiledProgram) else program
    if not isinstance(exported, ExportedProgram):
        raise UsageError(
            f"compile takes an ExportedProgram, not a {type(program).__name__}",
            remedy="Make one with torch.export.export(model, example_inputs).",
        )
    weights, devices = weights_of(exported.state_dict, exported.constants), devices_of(exported)
    _require_plain(weights)
    if settings["cpp_wrapper"] and any(device.type != "cpu" for device in devices):
        raise UsageError("a C++ wrapper names the files of its GPU kernels", remedy="Leave cpp_wrapper out.")
    with neutral_modes():
        graph, signature = flatten_program(exported)
        try:
            build = lower(
                graph, signature, [weights[key] for key in signature.weights], exported.range_constraints, settings
            )
        except GraphPickleError:
            raise
        except Exception as error:  # Inductor, AOTAutograd, sympy and the C++ compiler share no class of errors
            raise CompileError(
                f"Inductor could not compile the program ({type(error).__name__}: {error!s:.1000})",
                remedy="Check that a C++ compiler is installed, try other options, or save the ExportedProgram itself.",
            ) from error
    built_for, packed = describe_machine(devices), build.pack()
    others = [kernel_set for kernel_set in earlier if kernel_set.built_for != built_for]
    call: Any = exported.module_call_graph[0].signature
    compiled = CompiledProgram(lambda: exported, call, [KernelSet(built_for, lambda: packed), *others])
    if reason := compiled.start(weights, devices_of(compiled.program), only_first=True):
        raise CompileError(f"the new kernels do not fit: {reason}", remedy="Save the ExportedProgram itself.")
    return compiled


def _require_plain(weights: dict[str, object]) -> None:
    for key, weight in weights.items():
        if not (isinstance(weight, torch.Tensor) and is_plain(weight)):
            raise CompileError(
                f"{key!r} is a {type(weight).__name__}, and kernels take only ordinary tensors with data",
                remedy="Export the model with its real weights, and unwrap tensor subclasses first.",
            )
