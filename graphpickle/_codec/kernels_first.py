"""Loading compiled programs without their graphs, whose fake tensors and symbols would import Dynamo and sympy.

The payload is decoded twice. The first time, all is blanked but the weights, how each program is called, and the plain
values around the programs. The second time, when a graph is first needed, the tensors of the first are used again, so
the file need not stay open.
"""

import copy
import dataclasses
import functools
import threading
import weakref
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram

from graphpickle._codec.decoder import Decoder, Request
from graphpickle._codec.graphs.compiled import KernelReader, warn_of_misfit
from graphpickle._codec.loading import decode
from graphpickle._codec.saving import own_frames, warn_left_out
from graphpickle._format import schema
from graphpickle._format.payload import Payload
from graphpickle._format.schema import COMPOSITE_TAGS, NOTHING, Operand
from graphpickle._format.sources import Source
from graphpickle._format.tables import COLUMN_TABLES, DATA, EXTERNAL, FAKE, Tables
from graphpickle._torch.modes import run_undisturbed

if TYPE_CHECKING:
    from graphpickle.compiled.program import CompiledProgram

_TORCHS = ("aten.", "prims.", "higher_order.")
_MUTABLE = schema.tags_of(
    schema.List, schema.Dict, schema.OrderedDict, schema.Set, schema.Record, schema.ByteArray, schema.NumpyArray
)
# Values that are whole without a symbol or a graph.
_SELF_CONTAINED = _MUTABLE | schema.tags_of(
    *(schema.Const, schema.BigInt, schema.Complex, schema.TorchConstant, schema.NumpyScalar, schema.Range),
    *(schema.Sequence, schema.Mapping, schema.AnySet, schema.NamedTupleValue, schema.EnumMember, schema.TreeSpec),
    *(schema.Name, schema.Attributes, schema.Native, schema.CompiledProgram),
)
_ENTERED = COMPOSITE_TAGS.keys() - schema.CompiledProgram.tags


def load_kernels_first(payload: Payload, request: Request) -> Any | None:
    """The payload's root. None, with nothing read, if it holds no compiled program or has to be loaded whole."""
    tables = payload.tables
    if not request.native or request.fake or request.fake_mode is not None:
        return None
    rows = dict(tables.each(schema.CompiledProgram))
    if not rows or (visible := _visible_rows(tables)) is None or not _has_only_plain_tensors(tables):
        return None
    programs = {operand: schema.Program(tables.values[row.program]) for operand, row in rows.items()}
    parts = [part for own in programs.values() for part in (own.state_dict, own.constants, own.module_call_graph)]
    wanted = _rows(_reached(tables, [*parts, *(code for row in rows.values() for code in row.kernels)]))
    if not (rows.keys() <= visible and _are_self_contained(tables, wanted)) or rows.keys() & wanted:
        return None
    from graphpickle.compiled.weights import weights_of

    graphs = _Graphs(payload, request, visible)
    weights, root = {}, []
    # Names are resolved before anything is built. The rows that may hold a program have to wait for it.
    waiting = sorted(operand for operand in visible - wanted if tables.tag(operand) in COMPOSITE_TAGS)

    def build_root(decoder: Decoder, _: object) -> None:
        graphs.tensors = [decoder.value(~tensor) for tensor in range(len(decoder.tables.tensor_layouts))]
        for operand in waiting:
            if (program := programs.get(operand)) is None:
                decoder.tables.values[operand] = tables.values[operand]
                decoder.decode(operand, operand + 1)
                continue
            get_program = functools.partial(graphs.program, rows[operand].program)
            calls = decoder.value(program.module_call_graph)
            decoder.objects[operand] = compiled = decoder.part(KernelReader).make(rows[operand], get_program, calls)
            weights[compiled] = weights_of(decoder.value(program.state_dict), decoder.value(program.constants))
        root.append(decoder.value(tables.root))

    # Resolving a custom operator may import what registers it, and the kernels call it too.
    wanted |= {operand for operand, entry in tables.each(schema.Operator) if not entry.name.startswith(_TORCHS)}
    first = _only(tables, (wanted | visible) - set(waiting))
    decode(payload._replace(tables=first, has_metadata=False), request, build_root)
    reasons = {compiled: compiled.start(held, None) for compiled, held in weights.items()}
    graphs.owners.update(weights)
    for compiled, reason in reasons.items():
        if reason is not None:
            _ = compiled.program  # what would stop the graph from loading is reported now
            warn_of_misfit(reason, own_frames())
    return root[0]


class _Graphs:
    """The second decoding. It builds all of a payload's programs at once, since they may share their parts."""

    def __init__(self, payload: Payload, request: Request, visible: set[int]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.owners: weakref.WeakSet[CompiledProgram] = weakref.WeakSet()  # a cycle would hold on to the weights
        tables, container = payload.tables, copy.copy(payload.container)
        container.source = Source(b"")  # or the payload's bytes would stay in memory
        values = list(tables.values)
        applied = visible.intersection(tables.operands_of(schema.Statement))
        kernels = [code for _, row in tables.each(schema.CompiledProgram) for code in row.kernels]
        for operand in _rows([*tables.operands_of(schema.CompiledProgram), *kernels, *applied]):
            values[operand] = NOTHING
        self._payload = Payload(container, dataclasses.replace(tables, root=None, values=values), True)
        self._request = request._replace(state_dict=None, progress=None)
        self._programs: dict[int, ExportedProgram] = {}
        self._lock = threading.RLock()

    def program(self, operand: int) -> ExportedProgram:
        with self._lock:
            if not self._programs:
                run_undisturbed(lambda: decode(self._payload, self._request, self._take_programs, self.tensors))
                for owner in self.owners:  # an edit through one of them may concern the others
                    _ = owner.program
        return self._programs[operand]

    def _take_programs(self, decoder: Decoder, left_out: dict[str, str]) -> None:
        warn_left_out(left_out)
        self._programs = {operand: decoder.value(operand) for operand, _ in decoder.tables.each(schema.Program)}


def _visible_rows(tables: Tables) -> set[int] | None:
    """The rows that a caller can reach without asking for a graph, or None if they cannot be built apart from it."""
    statements = {operand: row.subject for operand, row in tables.each(schema.Statement)}
    reached = _reached(tables, [tables.root])
    while more := {operand for operand, subject in statements.items() if subject in reached} - reached:
        reached |= _reached(tables, more)
    visible = _rows(reached)
    if not _are_self_contained(tables, visible):
        return None
    # What a program holds too is built again for it, which must not make two lists out of one.
    hidden = (row for operand, row in enumerate(tables.structure_values()) if operand not in visible)
    shared = _reached(tables, visible & {item for row in hidden if row[0] in COMPOSITE_TAGS for item in row[1:]})
    return None if any(tables.tag(operand) in _MUTABLE | schema.CompiledProgram.tags for operand in shared) else visible


def _reached(tables: Tables, operands: Iterable[Operand]) -> set[Operand]:
    """These operands and all that they are made of, except for the parts of compiled programs."""
    reached: set[Operand] = set()
    while operands := set(operands) - reached:
        reached |= operands
        operands = [item for row in operands if tables.tag(row) in _ENTERED for item in tables.items(row)]
    return reached


def _rows(operands: Iterable[Operand]) -> set[int]:
    return {operand for operand in operands if type(operand) is int and operand >= 0}


def _are_self_contained(tables: Tables, rows: Collection[int]) -> bool:
    return all(tables.tag(row) in _SELF_CONTAINED for row in rows)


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
