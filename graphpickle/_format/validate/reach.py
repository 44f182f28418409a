"""Rows that the root does not reach are never built.

A save leaves only a few behind: the base of a view that turned out to be no plain tensor on the same storage, with all
that it holds, and constants. Those are dropped, and any other is refused.
"""

import itertools
from collections.abc import Iterable

from graphpickle._format.budget import BYTE, Budget
from graphpickle._format.schema import (
    COMPOSITE_TAGS,
    NOTHING,
    BuiltTensor,
    FixedDict,
    GraphValue,
    Leaf,
    Node,
    Operand,
    Sequence,
    Slice,
    Statement,
    tags_of,
)
from graphpickle._format.tables import FAKE, META, Tables
from graphpickle._format.validate.tensor_cost import TENSOR
from graphpickle.errors import InvalidPayloadError

_TENSOR_TAGS = tags_of(BuiltTensor)
_HARMLESS_TAGS = tags_of(Leaf, Sequence, Slice, FixedDict)


def drop_unreached(tables: Tables, budget: Budget) -> None:
    values, held = tables.values, _held_by_each(tables)
    strays = _unreached(tables, held, {tables.root, *(operand for _, operand in tables.externals or ())})
    if not strays:
        return
    bases = {operand for operand in strays if operand < 0 or values[operand][0] in _TENSOR_TAGS}
    apart_from_bases = _unreached(tables, held, bases)
    for operand in (operand for operand in strays if operand >= 0):
        tag = values[operand][0]
        if tag == GraphValue.tag or (tag not in _HARMLESS_TAGS and operand in apart_from_bases):
            raise InvalidPayloadError(f"a {tag!r} entry belongs to nothing that was saved")
        values[operand] = NOTHING
        tables.forget_index()
    tables.module_metadata = [metadata for metadata in tables.module_metadata if metadata.module not in strays]
    # Tensors stay, since the place of each storage's data follows from those before it.
    if unreached := [operand for operand in strays if operand < 0]:
        kept = {storage for tensor, storage in enumerate(tables.tensor_storages) if ~tensor not in strays}
        kinds = (tables.storage_kinds[kind] for storage, kind in enumerate(tables.storages) if storage not in kept)
        nbytes = sum(kind.nbytes for kind in kinds if kind.source not in (FAKE, META))
        budget.spend(len(unreached) * TENSOR + nbytes * BYTE)


def reached_from(tables: Tables, operands: Iterable[Operand]) -> set[Operand]:
    """The rows and tensors that these hold at any depth, themselves included."""
    return {*_every_operand(tables)} - _unreached(tables, _held_by_each(tables), operands)


def _every_operand(tables: Tables) -> range:
    return range(-len(tables.tensor_layouts), len(tables.values))


def _unreached(tables: Tables, held: list[Iterable[Operand]], operands: Iterable[Operand]) -> set[int]:
    """A search in layers, so that sets do all the work. The intersection also drops strings, which lead nowhere."""
    unreached = set(_every_operand(tables))
    while layer := unreached.intersection(operands):
        unreached -= layer
        operands = itertools.chain.from_iterable(map(held.__getitem__, layer))
    return unreached


def _held_by_each(tables: Tables) -> list[Iterable[Operand]]:
    """By operand: its row's operands, the statements about it, a view's base, a node's graph, and a graph's nodes."""
    values, by_tag = tables.values, tables.by_tag()
    held: list[Iterable[Operand]] = [*values, *[()] * len(tables.tensor_layouts)]
    for operand in tables.operands_with(by_tag.keys() - COMPOSITE_TAGS.keys()):
        held[operand] = ()
    graphs = by_tag.get(GraphValue.tag, [])
    for index, operand in enumerate(graphs):
        held[operand] = _held_by_graph(tables, index)
    for operand in by_tag.get(Node.tag, ()):
        node = Node(values[operand])
        is_earlier = node.graph < len(graphs) and graphs[node.graph] < operand
        if not is_earlier or node.position >= len(tables.graphs[node.graph].names):
            raise InvalidPayloadError("a node is none of an earlier graph")
        held[operand] = (graphs[node.graph],)
    for tensor in itertools.compress(itertools.count(), tables.tensor_bases):
        held[~tensor] = (~(tensor - tables.tensor_bases[tensor]),)
    for operand in tables.operands_of(Statement):  # a subject has at most one of each tag
        subject = values[operand][1]
        held[subject] = (*held[subject], operand)
    metadata: dict[int, list[Operand]] = {}
    for module, _, operands, _ in tables.module_metadata:
        metadata.setdefault(module, [*held[module]]).extend(operands)
    for module, entries in metadata.items():
        held[module] = entries
    return held


def _held_by_graph(tables: Tables, index: int) -> list[Operand]:
    graph = tables.graphs[index]
    held: list[Operand] = [graph.codegen]
    for call in map(tables.calls.__getitem__, set(graph.calls)):
        held += call.target, call.args, call.kwargs, call.annotation, call.public_form
    for column in tables.node_metadata[index].columns.values() if tables.node_metadata else ():
        held += column
    return held
