"""Rows that the root does not reach are never built.

A save leaves only a few behind: the base of a view that turned out to be no plain tensor on the same storage, with all
that it holds, and constants. Those are dropped, and any other is refused.
"""

import itertools

from graphpickle._format.budget import BYTE, Budget
from graphpickle._format.schema import (
    COMPOSITE_TAGS,
    NOTHING,
    STATEMENTS,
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
    values, links = tables.values, _links_outside_rows(tables)
    reached = _reached(tables, links, {tables.root, *(operand for _, operand in tables.externals or ())})
    if reached.issuperset(operands := range(-len(tables.tensor_layouts), len(values))):
        return
    strays = set(operands) - reached
    bases: set[Operand] = {operand for operand in strays if operand < 0 or values[operand][0] in _TENSOR_TAGS}
    held_by_bases = _reached(tables, links, bases)
    for operand in (operand for operand in strays if operand >= 0):
        tag = values[operand][0]
        if tag == GraphValue.tag or not (tag in _HARMLESS_TAGS or operand in held_by_bases):
            raise InvalidPayloadError(f"a {tag!r} entry belongs to nothing that was saved")
        values[operand] = NOTHING
        tables.forget_index()
    tables.module_metadata = [metadata for metadata in tables.module_metadata if metadata.module in reached]
    # Tensors stay, since the place of each storage's data follows from those before it.
    if unreached := [operand for operand in strays if operand < 0]:
        kept = {tables.tensor_storages[~operand] for operand in reached if type(operand) is int and operand < 0}
        kinds = (tables.storage_kinds[kind] for storage, kind in enumerate(tables.storages) if storage not in kept)
        nbytes = sum(kind.nbytes for kind in kinds if kind.source not in (FAKE, META))
        budget.spend(len(unreached) * TENSOR + nbytes * BYTE)


def reached_from(tables: Tables, operands: set[Operand]) -> set[Operand]:
    return _reached(tables, _links_outside_rows(tables), operands)


def _reached(tables: Tables, links: dict[Operand, list[Operand]], layer: set[Operand]) -> set[Operand]:
    """A search in layers, so that sets do most of the work. Strings are reached too, and lead nowhere."""
    values = tables.values
    reached: set[Operand] = set()
    while layer:
        reached |= layer
        rows = [values[operand] for operand in layer if type(operand) is int and operand >= 0]
        following = set().union(*[row for row in rows if row[0] in COMPOSITE_TAGS])
        following.update(*[links[operand] for operand in links.keys() & layer])
        layer = following - reached
    return reached


def _links_outside_rows(tables: Tables) -> dict[Operand, list[Operand]]:
    """By operand: the statements about it, a view's base, a node's graph, and what a graph's nodes hold."""
    links: dict[Operand, list[Operand]] = {}
    graph_operands: list[int] = []
    for operand in tables.operands_of(Statement, GraphValue, Node):
        row = tables.values[operand]
        if row[0] in STATEMENTS:
            links.setdefault(row[1], []).append(operand)
        elif row[0] == GraphValue.tag:
            links[operand] = _held_by_graph(tables, len(graph_operands))
            graph_operands.append(operand)
        elif row[0] == Node.tag:
            node = Node(row)
            if node.graph >= len(graph_operands) or node.position >= len(tables.graphs[node.graph].names):
                raise InvalidPayloadError("a node is none of an earlier graph")
            links[operand] = [graph_operands[node.graph]]
    for tensor in itertools.compress(itertools.count(), tables.tensor_bases):
        links.setdefault(~tensor, []).append(~(tensor - tables.tensor_bases[tensor]))
    for metadata in tables.module_metadata:
        links.setdefault(metadata.module, []).extend(metadata.operands)
    return links


def _held_by_graph(tables: Tables, index: int) -> list[Operand]:
    graph = tables.graphs[index]
    held: list[Operand] = [graph.codegen]
    for call in map(tables.calls.__getitem__, set(graph.calls)):
        held += call.target, call.args, call.kwargs, call.annotation, call.public_form
    for column in tables.node_metadata[index].columns.values() if tables.node_metadata else ():
        held += column
    return held
