"""Loading a compiled program without its graph, whose fake tensors and symbols would import Dynamo and sympy.

The payload is decoded twice. The first time, all is blanked but the weights and how the program is called. The second
time, when the graph is first needed, the tensors of the first are used again, so the file need not stay open.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram

from graphpickle._codec.decoder import Decoder, Request
from graphpickle._codec.graphs.compiled import KernelReader, is_whole_call, warn_of_misfit
from graphpickle._codec.loading import decode
from graphpickle._codec.saving import own_frames, warn_left_out
from graphpickle._format import schema
from graphpickle._format.payload import Payload
from graphpickle._format.schema import COMPOSITE_TAGS, NOTHING, Operand
from graphpickle._format.sources import Source
from graphpickle._format.tables import COLUMN_TABLES, DATA, EXTERNAL, FAKE, Tables
from graphpickle._torch.modes import run_undisturbed
from graphpickle.compiled.program import CompiledProgram, weights_of
from graphpickle.errors import InvalidPayloadError

_TORCHS = ("aten.", "prims.", "higher_order.")
# Values that are whole without a statement, a symbol or a graph.
_SELF_CONTAINED = schema.tags_of(
    schema.Const,
    schema.Name,
    schema.Sequence,
    schema.Mapping,
    schema.Record,
    schema.EnumMember,
    schema.TreeSpec,
    schema.Native,
)


def load_kernels_first(payload: Payload, request: Request) -> CompiledProgram | None:
    """None, with nothing read, for a payload that has to be loaded whole."""
    tables = payload.tables
    row = tables.view_as(tables.root, schema.CompiledProgram)
    if row is None or not request.native or request.fake or request.fake_mode is not None:
        return None
    program = schema.Program(tables.values[row.program])
    wanted = _reached(tables, {program.state_dict, program.constants, program.module_call_graph, *row.kernels})
    if wanted is None or not _has_only_plain_tensors(tables):
        return None
    parts: dict[str, Any] = {}

    def take_parts(decoder: Decoder, _: object) -> None:
        parts["tensors"] = [decoder.value(~tensor) for tensor in range(len(decoder.tables.tensor_layouts))]
        parts["weights"] = weights_of(decoder.value(program.state_dict), decoder.value(program.constants))
        parts["calls"] = [getattr(entry, "signature", None) for entry in decoder.value(program.module_call_graph)]
        parts["kernels"] = decoder.part(KernelReader).read(row)

    # Resolving a custom operator may import what registers it, and the kernels call it too.
    wanted |= {operand for operand, entry in tables.each(schema.Operator) if not entry.name.startswith(_TORCHS)}
    decode(payload._replace(tables=_only(tables, wanted), has_metadata=False), request, take_parts)
    call = next(iter(parts["calls"]), None)
    if call is None or not is_whole_call(call):
        raise InvalidPayloadError("a compiled program does not say how it is called")
    compiled = CompiledProgram(_program_loader(payload, request, row, parts["tensors"]), call, parts["kernels"])
    if reason := compiled.start(parts["weights"], None):
        _ = compiled.program  # what would stop the graph from loading is reported now
        warn_of_misfit(reason, own_frames())
    return compiled


def _program_loader(
    payload: Payload, request: Request, row: schema.CompiledProgram, tensors: list[Any]
) -> Callable[[], ExportedProgram]:
    container = copy.copy(payload.container)
    container.source = Source(b"")  # or the payload's bytes would stay in memory
    values = list(payload.tables.values)
    for operand in (payload.tables.root, *row.kernels):
        values[operand] = NOTHING  # type: ignore[index]
    rest = Payload(container, dataclasses.replace(payload.tables, root=row.program, values=values), True)
    request = request._replace(state_dict=None, progress=None)
    return lambda: run_undisturbed(lambda: decode(rest, request, lambda _, left_out: warn_left_out(left_out), tensors))


def _reached(tables: Tables, operands: set[Operand]) -> set[int] | None:
    """The rows that these are made of, or None if one of them is not self-contained."""
    reached: set[int] = set()
    while rows := {operand for operand in operands if type(operand) is int and operand >= 0} - reached:
        if any(tables.tag(operand) not in _SELF_CONTAINED for operand in rows):
            return None
        reached |= rows
        operands = {item for row in rows if tables.tag(row) in COMPOSITE_TAGS for item in tables.items(row)}
    return reached


def _has_only_plain_tensors(tables: Tables) -> bool:
    """Whether the structure's tensors have data and fixed sizes, and the metadata's need nothing from the file."""
    lengths = tables.structure_lengths
    sources = [tables.storage_kinds[kind].source for kind in tables.storages]
    layouts = tables.layouts[: lengths["layouts"]]
    return (
        set(sources[: lengths["storages"]]) <= {DATA, EXTERNAL}
        and set(sources[lengths["storages"] :]) <= {FAKE}
        and all(min(*layout.shape, *layout.stride, layout.offset, 0) >= 0 for layout in layouts)
        and not any(tables.each(schema.External))
    )


def _only(tables: Tables, wanted: set[int]) -> Tables:
    """The structure's tensors, and these rows."""
    lengths = tables.structure_lengths
    return Tables(
        values=[row if operand in wanted else NOTHING for operand, row in enumerate(tables.structure_values())],
        layouts=tables.layouts[: lengths["layouts"]],
        storage_kinds=tables.storage_kinds,
        externals=tables.externals,
        structure_lengths=lengths,
        **{name: getattr(tables, name)[: lengths[name]] for name in COLUMN_TABLES},
    )
