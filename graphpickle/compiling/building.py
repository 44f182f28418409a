"""graphpickle.compile."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from graphpickle._codec.saving import own_frames
from graphpickle._compiler import machine
from graphpickle._compiler.inductor.builders import building_for
from graphpickle._compiler.inductor.layouts import dimension_order
from graphpickle._compiler.inductor.lowering import lower
from graphpickle._compiler.inductor.options import inductor_settings
from graphpickle._compiler.inductor.runtime import Variant, cpp_kernels_in
from graphpickle._compiler.targets import Description, Target
from graphpickle._devices.moves import numbered, requested
from graphpickle._torch import tensors
from graphpickle._torch.modes import neutral_modes
from graphpickle.compiled.kernels import Build, KernelSet, layout_of
from graphpickle.compiled.program import CompiledProgram, devices_of, needed_weights
from graphpickle.compiled.torch_private.flattening import flatten_program
from graphpickle.compiled.torch_private.subclasses import without_subclasses
from graphpickle.compiled.weights import has_memory, weights_of
from graphpickle.compiling.placing import fake_copy, has_data, moved
from graphpickle.errors import (
    Argument,
    CompileError,
    DeviceError,
    GraphPickleError,
    GraphPickleWarning,
    Phrase,
    UsageError,
)
from graphpickle.pickler import Placement

Targets = Description | Target | Sequence[Description | Target] | None


def compile(
    program: ExportedProgram | CompiledProgram,
    /,
    target: Targets = None,
    *,
    device: Placement = None,
    **options: object,
) -> CompiledProgram:
    """Build kernels with Inductor, for this machine or for others.

    Args:
        program: An exported program, which is left as it is. Its weights may be fake or on the meta device. For a
            CompiledProgram, the kernels that it has for other machines are kept.
        target: What `graphpickle machine` printed on the machine to build for, as a path or a dict, or a list of those.
            Nothing is then run, and no GPU is needed. By default the kernels are built and tuned for this machine.
        device: The device to compile for, as in `load`. By default the program's own. A program on the meta device goes
            to the GPU if every target has one, and otherwise to the CPU.
        **options: Inductor's options, which `torch._inductor.list_options()` lists.

    Returns:
        A program with the new kernels, which shares its weights with `program` unless they have moved. Tensor
        subclasses are replaced by their inner tensors, as `run_decompositions({})` does. If it has no weights, or is
        for a target's GPU, it can be saved but not called. Weights without data are saved as external, for
        `load(..., state_dict=...)` to bind.

    Raises:
        UsageError: `program` is not exported; a description is damaged, or is of other software or lacks the device; or
            an option is unknown, cannot be used for a stored program, or needs the target itself.
        FileError: A description cannot be read.
        DeviceError: The program cannot move to `device`, or that is absent and there is no target.
        CompileError: Inductor or the C++ compiler failed, or the program does something that kernels cannot.

    Warns:
        GraphPickleWarning: The target's own build could be better, or a constant that no checkpoint holds has no data.
    """
    targets = as_targets(target)
    settings = inductor_settings(options, is_for_target=bool(targets))
    earlier = program.kernel_sets() if isinstance(program, CompiledProgram) else []
    exported = program.program if isinstance(program, CompiledProgram) else program
    if not isinstance(exported, ExportedProgram):
        raise UsageError(
            f"compile takes an ExportedProgram, not a {type(program).__name__}",
            remedy="Make one with torch.export.export(model, example_inputs).",
        )
    with neutral_modes():
        with _as_compile_error("torch could not unwrap the weights", "Export it with ordinary weights."):
            exported = without_subclasses(exported)
        _require_plain(exported)
        exported = _placed(exported, device, targets)
        devices = devices_of(exported)
        if settings["cpp_wrapper"] and any(device.type != "cpu" for device in devices):
            raise UsageError("a C++ wrapper names the files of its GPU kernels", remedy="Leave cpp_wrapper out.")
        machines = _distinct_machines(targets, devices)
        _warn_of_lost_constants(exported)
        built = [KernelSet.of(_build(exported, settings, own), description) for own, description in machines]
    kept = [old for old in earlier if not any(new.replaces(old) for new in built)]
    call: Any = exported.module_call_graph[0].signature
    compiled = CompiledProgram(lambda: exported, call, [*built, *kept])
    weights = weights_of(compiled.program.state_dict, compiled.program.constants)
    if all(map(has_memory, weights.values())) and not (targets and any(device.type != "cpu" for device in devices)):
        reason = compiled.start(weights, devices, first=len(built))
        if reason and not targets:
            raise CompileError(f"the new kernels do not fit: {reason}", remedy="Save the ExportedProgram itself.")
    return compiled


def as_targets(given: Targets) -> list[Target]:
    """Read and check the descriptions."""
    if isinstance(given, list | tuple) and not given:
        raise UsageError("the list of targets is empty", remedy="Leave it out to compile for this machine.")
    each: Sequence[Any] = [] if given is None else given if isinstance(given, list | tuple) else [given]
    return [target if isinstance(target, Target) else Target(target) for target in each]


def _require_plain(program: ExportedProgram) -> None:
    for key, weight in weights_of(program.state_dict, program.constants).items():
        is_dense = isinstance(weight, torch.Tensor) and tensors.classify(weight) == "dense"
        if not (has_memory(weight) or (is_dense and (weight.is_meta or tensors.is_fake(weight)))):
            raise CompileError(
                f"{key!r} is a {type(weight).__name__}, and kernels take only ordinary tensors",
                remedy="Export the model with weights that are tensors, or subclasses with __tensor_flatten__.",
            )


def _placed(program: ExportedProgram, device: Placement, targets: Sequence[Target]) -> ExportedProgram:
    present = devices_of(program)
    is_meta = any(own.type == "meta" for own in present)
    if device is None and is_meta:
        device = "cuda" if targets and all(target.gpus for target in targets) else "cpu"
    wanted = None if device is None else requested(device)
    if isinstance(wanted, str) and {numbered(str(own)) for own in present} == {numbered(wanted)}:
        wanted = None
    if is_meta or not all(map(has_memory, weights_of(program.state_dict, program.constants).values())):
        return fake_copy(program, wanted)
    if wanted is None:
        return program
    return fake_copy(program, wanted) if targets and wanted != "cpu" else moved(program, wanted)


def _distinct_machines(
    targets: Sequence[Target], devices: set[torch.device]
) -> list[tuple[Target | None, Mapping[str, str]]]:
    """Each with what its kernels are built for. A load takes the first that fits, so newer processors come first."""
    if not targets:
        here = machine.describe_machine(devices)
        if absent := [name for name, text in here.items() if name.startswith("GPU ") and text == machine.ABSENT]:
            raise DeviceError(
                f"the program is for the {absent[0]}, and this machine has no such device",
                remedy=Phrase("Describe one that has with `graphpickle machine`, and pass ", Argument("target"), "."),
            )
        return [(None, here)]
    described = [(target, target.built_for(devices)) for target in targets]
    described.sort(key=lambda pair: -machine.strength(pair[1]))
    return list({tuple(description.items()): (target, description) for target, description in described}.values())


def _warn_of_lost_constants(program: ExportedProgram) -> None:
    if lost := [
        key for key, weight in needed_weights(program).items() if key in program.constants and not has_data(weight)
    ]:
        _warn(
            f"the constants {lost!r:.300} have no data, and a checkpoint does not hold such tensors. A load will need "
            "them in its state_dict as well. To store them instead, put real tensors into the program's `constants`."
        )


def _build(program: ExportedProgram, settings: dict[str, object], target: Target | None) -> Build:
    graph, signature = flatten_program(program)
    held = weights_of(program.state_dict, program.constants)
    weights = [held[key] for key in signature.weights]
    examples = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")[len(weights) :]]
    shortcomings: list[str] = []
    remedy = "Check that a C++ compiler is installed, try other options, or save the ExportedProgram itself."
    with (
        _as_compile_error("Inductor could not compile the program", remedy),
        building_for(target, devices_of(program), shortcomings.append),
    ):
        variants = lower(graph, weights, examples, program.range_constraints, settings)
    if target is not None:
        _require_fitting_processor(target, variants)
        for shortcoming in dict.fromkeys(shortcomings):
            _warn(f"kernels built for {target.name} may fall short of its own: {shortcoming}. Compile again there.")
    return Build(signature, list(map(layout_of, weights)), list(map(dimension_order, examples)), variants)


def _require_fitting_processor(target: Target, variants: Sequence[Variant]) -> None:
    if target.is_x86 or target.has_this_processor():
        return
    if any(cpp_kernels_in(variant.wrapper.libraries) for variant in variants):
        raise CompileError(
            f"the program has C++ kernels, and only those for x86 can be built for a processor such as {target.name}'s",
            remedy="Compile on a machine with the same processor.",
        )


def _warn(message: str) -> None:
    warnings.warn(message, GraphPickleWarning, stacklevel=own_frames())


@contextlib.contextmanager
def _as_compile_error(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except GraphPickleError:
        raise
    except Exception as error:  # Inductor, AOTAutograd, sympy and the C++ compiler share no class of errors
        raise CompileError(f"{problem} ({type(error).__name__}: {error!s:.1000})", remedy=remedy) from error
