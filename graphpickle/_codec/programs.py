"""ExportedPrograms, and the input guards of their .module(). torch turns several of their fields into code."""

import enum
import unicodedata
from collections.abc import Iterator
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram, ExportGraphSignature

from graphpickle._codec.containers import as_pairs
from graphpickle._codec.decoder import Decoder, decodes, expect
from graphpickle._codec.encoder import Encoder, encodes, encodes_instances
from graphpickle._codec.modules import ModuleWriter
from graphpickle._format import text
from graphpickle._format.guards import is_guard
from graphpickle._format.tables import Operand
from graphpickle._torch import input_guards, programs, pytrees
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError

_PART_TYPES = (fx.GraphModule, ExportGraphSignature, dict, dict, list, tuple | None, dict, list, list)


@encodes(ExportedProgram)
def _encode_program(encoder: Encoder, program: ExportedProgram) -> Operand:
    if problem := next(_unsafe_text(program), None):
        raise UnsupportedValueError(f"{problem}, which .module() would paste into code. Export it with plainer names.")
    encoder.tables.needs_fake_values = True
    parts = programs.program_parts(program)
    if encoder.canonical:
        parts = [
            dict(sorted(part.items())) if name in ("state_dict", "constants") else part
            for name, part in zip(programs.PART_NAMES, parts, strict=True)
        ]
    return encoder.shared(
        program, lambda: ("program", *encoder.items(parts, lambda index: f".{programs.PART_NAMES[index]}"))
    )


@decodes("program")
def _decode_program(decoder: Decoder, *parts: Any) -> ExportedProgram:
    for part, kind, name in zip(parts, _PART_TYPES, programs.PART_NAMES, strict=True):
        expect(part, kind, f"a program's {name}")
    program = programs.make_program(parts)

    def check() -> None:
        if problem := next(_unsafe_text(program), None):
            raise InvalidPayloadError(problem)

    decoder.final_checks.append(check)
    return program


def _unsafe_text(program: ExportedProgram) -> Iterator[str]:
    for guard in programs.guards_code(program):
        if not is_guard(guard):
            yield f"the guard {guard!r} is more than arithmetic on the inputs"
    signature = program.graph_signature
    for spec in (*signature.input_specs, *signature.output_specs):
        if spec.target is not None and not _is_plain_path(spec.target):
            yield f"the signature names {spec.target!r}"
    for name in _argument_names(program):
        if not text.is_identifier(name):
            yield f"an input is named {name!r}"
    for node in program.graph.find_nodes(op="placeholder", sort=False):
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


@encodes_instances(programs.GUARDS_MODULE)
def _encode_guards(encoder: Encoder, module: nn.Module) -> Operand:
    try:
        guards = input_guards.recover_guards(module, encoder.part(ModuleWriter).owner)
        if not all(is_guard(expression) for expression, _ in guards):
            raise ValueError("its input guards are more than arithmetic on the inputs")
    except (ValueError, SyntaxError) as error:
        raise UnsupportedValueError(f"{error}. Save the ExportedProgram, or its .module(check_guards=False).") from None
    flat = [part for guard in guards for part in guard]
    return encoder.shared(module, lambda: ("guards", encoder.value(module.training), *flat))


@decodes("guards")
def _decode_guards(_: Decoder, training: bool, *flat: str) -> nn.Module:
    guards = list(as_pairs(flat))
    if not all(is_guard(expression) and type(message) is str for expression, message in guards):
        raise InvalidPayloadError("an input guard is more than arithmetic on the inputs")
    return input_guards.make_guards_module(guards).train(training)
