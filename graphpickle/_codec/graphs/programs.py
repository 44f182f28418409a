"""ExportedPrograms, and the input guards of their .module(). torch turns several of their fields into code."""

import enum
import itertools
import unicodedata
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import InputSpec, OutputSpec

from graphpickle._codec.decoder import Decoder, refusal_of
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.graphs.modules import ModuleWriter
from graphpickle._codec.registry import Codecs
from graphpickle._codec.values.containers import as_pairs
from graphpickle._codec.values.references import encode_set_attributes
from graphpickle._format import text
from graphpickle._format.guards import is_guard
from graphpickle._format.schema import Operand
from graphpickle._torch import input_guards, modules, programs, pytrees
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError

codecs = Codecs()

_EMPTY_MODULE = nn.Module()  # what .module() makes where a path has no module yet


class ProgramWriter:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def parts(self, program: ExportedProgram) -> list[object]:
        return programs.program_parts(program)


@codecs.encodes(ExportedProgram)
def _encode_program(encoder: Encoder, program: ExportedProgram) -> Operand:
    if type(encoder.operands.get(id(program))) is int:
        return encoder.operands[id(program)]
    if not _has_torchs_types(program):
        raise UnsupportedValueError(
            "its signature or call graph is not of torch's own types", remedy="Export it again."
        )
    if problem := next(_unsafe_text(program), None):
        raise UnsupportedValueError(
            f"{problem}, which .module() would paste into code", remedy="Export it with plainer names."
        )
    encoder.tables.needs_fake_values = True
    parts = encoder.part(ProgramWriter).parts(program)
    operand = encoder.shared(
        program, lambda: ("program", *encoder.items(parts, lambda index: f".{programs.PART_NAMES[index]}"))
    )
    encode_set_attributes(encoder, operand, program, programs.added_attributes(program))
    return operand


@codecs.decodes("program")
def _decode_program(decoder: Decoder, *parts: Any) -> ExportedProgram:
    program = programs.make_program(parts)
    with refusal_of("a program", AttributeError):  # one of its records lacks a field
        if not _has_torchs_types(program):
            raise InvalidPayloadError("the signature or the call graph of a program is malformed")

    def check() -> None:
        if not all(hasattr(spec, "target") for spec in _specs(program)):
            raise InvalidPayloadError("the signature of a program is malformed")
        if problem := next(_unsafe_text(program), None):
            raise InvalidPayloadError(problem)

    decoder.final_checks.append(check)
    return program


def _specs(program: ExportedProgram) -> list[InputSpec | OutputSpec]:
    return [*program.graph_signature.input_specs, *program.graph_signature.output_specs]


def _has_torchs_types(program: ExportedProgram) -> bool:
    """torch calls methods of these parts, so nothing may stand in for them."""
    signature, entries = program.graph_signature, program.module_call_graph
    if type(signature) is not ExportGraphSignature or not all(type(entry) is ModuleCallEntry for entry in entries):
        return False
    calls = [entry.signature for entry in entries if entry.signature is not None]
    if not all(type(call) is ModuleCallSignature for call in calls):
        return False
    lists: list[Any] = [
        signature.input_specs,
        signature.output_specs,
        *(part for call in calls for part in (call.inputs, call.outputs)),
    ]
    if not all(isinstance(part, list | tuple) for part in lists):
        return False
    specs = [*lists[0], *lists[1]]
    return (
        all(type(spec) in (InputSpec, OutputSpec) and isinstance(spec.kind, enum.Enum) for spec in specs)
        and all(
            type(argument).__module__ == InputSpec.__module__ and type(argument.name) is str
            for argument in (*(spec.arg for spec in specs), *itertools.chain(*lists[2:]))
        )
        and all(isinstance(spec, pytrees.TreeSpec | None) for call in calls for spec in (call.in_spec, call.out_spec))
        and all(isinstance(call.forward_arg_names, list | None) for call in calls)
        and all(isinstance(verifier, type) for verifier in program.verifiers)
    )


def _leads_to_a_free_place(module: Any, path: str) -> bool:
    """.module() makes the path a get_attr node, and leaves in place whatever it already leads to."""
    for name in path.split("."):
        held = vars(module)
        is_taken = name in held and not isinstance(held[name], torch.Tensor | torch.ScriptObject)
        if is_taken or name in modules.GENERATED or hasattr(type(module), name):
            return False
        child = modules.member(module, name, None)
        module = child if isinstance(child, nn.Module) else _EMPTY_MODULE
    return True


def _unsafe_text(program: ExportedProgram) -> Iterator[str]:
    for guard in programs.guards_code(program):
        if not is_guard(guard):
            yield f"the guard {guard!r} is more than arithmetic on the inputs"
    signature = program.graph_signature
    lifted = [spec.target for spec in signature.input_specs if spec.target is not None]
    for target in (*lifted, *program.constants, *(spec.target for spec in signature.output_specs)):
        if target is not None and not _is_plain_path(target):
            yield f"the signature names {target!r}"
    for target in lifted:
        if _is_plain_path(target) and not _leads_to_a_free_place(program.graph_module, target):
            yield f"the signature names {target!r}, an attribute that the module already has"
    for name in _argument_names(program):
        if not text.is_identifier(name):
            yield f"an input is named {name!r}"
    for node in program.graph.find_nodes(op="placeholder", sort=False):
        if not all(isinstance(default, int | float | None) for default in node.args) or "*" in str(node.target):
            yield f"the input {node.name} has a default or a star"
        value = node.meta.get("val")
        if isinstance(value, str) and not text.is_quotable(value):
            yield f"the input {node.name} is the string {value!r}"
    for path, _ in pytrees.leaves_with_paths(program.example_inputs):
        keys = [step.key for step in path if isinstance(step, pytrees.MappingKey)]
        plain = all(text.is_quotable(key) or isinstance(key, int | float | enum.Enum | tuple | None) for key in keys)
        if not (plain and text.is_quotable(pytrees.path_text(path), '"')):
            yield f"an input has the keys {keys!r}"


def _is_plain_path(path: Any) -> bool:
    return text.is_quotable(path, '"') and not any(map(text.is_dunder, unicodedata.normalize("NFKC", path).split(".")))


def _argument_names(program: ExportedProgram) -> Iterator[Any]:
    for position, entry in enumerate(program.module_call_graph):
        if entry.signature is not None:
            yield from entry.signature.forward_arg_names or ()
            children = pytrees.spec_parts(entry.signature.in_spec)[2] if entry.signature.in_spec is not None else ()
            if not position and len(children) == 2 and children[1].type is dict:
                yield from children[1].context


@codecs.encodes_instances(programs.GUARDS_MODULE)
def _encode_guards(encoder: Encoder, module: nn.Module) -> Operand:
    try:
        guards = input_guards.recover_guards(module, encoder.part(ModuleWriter).owner)
        if not all(is_guard(expression) for expression, _ in guards):
            raise ValueError("its input guards are more than arithmetic on the inputs")
    except (ValueError, SyntaxError) as error:
        raise UnsupportedValueError(
            f"{error}", remedy="Save the ExportedProgram, or its .module(check_guards=False)."
        ) from None
    flat = [part for guard in guards for part in guard]
    return encoder.shared(module, lambda: ("guards", encoder.value(module.training), *flat))


@codecs.decodes("guards")
def _decode_guards(_: Decoder, training: bool, *flat: str) -> nn.Module:
    if len(flat) % 2:
        raise InvalidPayloadError("an input guard has no message")
    guards = list(as_pairs(flat))
    if not all(is_guard(expression) and type(message) is str for expression, message in guards):
        raise InvalidPayloadError("an input guard is more than arithmetic on the inputs")
    return input_guards.make_guards_module(guards).train(training)
