"""Programs whose weights are tensor subclasses that wrap other tensors, such as torchao's quantized ones."""

from torch.export import ExportedProgram
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from graphpickle._torch import programs
from graphpickle.compiled.weights import weights_of


def without_subclasses(program: ExportedProgram) -> ExportedProgram:
    """A program on the inner tensors, which it shares with this one. If there are no such weights, this one itself."""
    if not any(map(is_traceable_wrapper_subclass, weights_of(program.state_dict, program.constants).values())):
        return program
    plain = program.run_decompositions({})
    # torch derives the guards again from the ShapeEnv, and that of a loaded program no longer has them all.
    plain._guards_code = list(dict.fromkeys([*programs.guards_code(program), *programs.guards_code(plain)]))
    return plain
