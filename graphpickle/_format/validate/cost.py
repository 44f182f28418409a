"""What building the tables will take, held against the limits. A save runs these counts too.

A row can be shared, so a few rows can stand for a huge tree. That is harmless until something walks the tree, and the
schema says which operands are walked: those are counted at their full size.
"""

import collections
import itertools
from collections.abc import Iterator

from graphpickle._format import schema
from graphpickle._format.budget import BYTE, MICROSECOND, Budget
from graphpickle._format.schema import COMPOSITE_TAGS, OPERAND_FIELDS, VIEWS, Effort, Row
from graphpickle._format.tables import Tables
from graphpickle.errors import InvalidPayloadError

_VALUE_BYTES = 64  # text and bytes count as one value for each so many
_HASHING = 15
_COMPARING = 3  # with each other key of the same hash
_SMALL_KEY = 16  # values
_MOST_EQUAL_HASHES = 200  # the decoder refuses more
_VISITING = _VALUE_BYTES * BYTE
_WALKING = {Effort.VISITED: _VISITING, Effort.CALLED: 8 * MICROSECOND, Effort.PARSED: 100 * MICROSECOND}
_COPYING = 150
_CHECKING = MICROSECOND
_GRAPH = 60 * MICROSECOND
_INLINED_NODE = 30 * MICROSECOND
_USUAL_METADATA = 32  # keys of a node
_USUAL_PUBLIC_FORM = 64  # nodes

_EFFORTS = {
    tag: efforts for tag, fields in OPERAND_FIELDS.items() if (efforts := [e for f in fields for e in f.efforts()])
}
_PRICES = {
    **_WALKING,
    Effort.COPIED: 3 * _COPYING,  # a row of plain fields has up to three, and counts as one value
    Effort.HASHED: _HASHING + _COMPARING * _MOST_EQUAL_HASHES,
    Effort.COMPARED: _VISITING,
}
_GREATEST_PRICES = {tag: max(_PRICES[effort] for effort, _ in efforts) for tag, efforts in _EFFORTS.items()}
_COMPARING_TAGS = {tag for tag, efforts in _EFFORTS.items() if Effort.COMPARED in dict(efforts)}
# The modules that a load returns are its job, and those that it does not return are never built.
_BUILDING = {tag: view.cost * MICROSECOND for tag, view in VIEWS.items() if not issubclass(view, schema.Shell)}


def pay_for_values(tables: Tables, budget: Budget) -> list[int]:
    """Checks that operands point backwards. Returns how many values each row stands for when written out in full."""
    sizes = _measure(tables, budget)
    stored = sum(map(len, tables.values))
    # No operand is larger than its row, so the rows' own sizes give quick bounds.
    if stored + 3 * sum(sizes) > budget.limits.max_values:
        budget.limits.enforce("max_values", stored + sum(size for _, _, size in _walks(tables, sizes)))
    by_tag = tables.by_tag()
    budget.spend(sum(_BUILDING.get(tag, 0) * len(operands) for tag, operands in by_tag.items()))
    walked = by_tag.keys() & _GREATEST_PRICES.keys()
    estimate = sum(_GREATEST_PRICES[tag] * sum(map(sizes.__getitem__, by_tag[tag])) for tag in walked)
    compared = sum(sizes[operand] ** 2 for operand in tables.operands_with(_COMPARING_TAGS))
    budget.spend_at_most(
        estimate + compared * _COPYING, lambda _: sum(itertools.starmap(_cost_of_walking, _walks(tables, sizes)))
    )
    return sizes


def _walks(tables: Tables, sizes: list[int]) -> Iterator[tuple[Effort, Row, int]]:
    """Each effort, the operands that it goes into, and how many values of other rows it meets."""
    for row in tables.values:
        for effort, places in _EFFORTS.get(row[0], ()):
            operands = row[places]
            rows = [operand for operand in operands if type(operand) is int and operand >= 0]
            if effort is Effort.COPIED:
                yield effort, operands, sum([_width(tables, operand) for operand in rows])
            else:
                yield effort, operands, sum(map(sizes.__getitem__, rows))


def _cost_of_walking(effort: Effort, operands: Row, size: int) -> int:
    if effort is Effort.COPIED:
        return size * _COPYING
    if effort is Effort.HASHED:
        has_large_keys = size > _SMALL_KEY * len(operands)
        return size * (_HASHING + (_COMPARING * min(len(operands), _MOST_EQUAL_HASHES) if has_large_keys else 0))
    texts = [operand for operand in operands if type(operand) is str]
    size += len(texts) + sum(map(len, texts)) // _VALUE_BYTES
    if effort is Effort.COMPARED:
        return size * (_VISITING + _COPYING * len(operands))
    return size * _WALKING[effort]


def _measure(tables: Tables, budget: Budget) -> list[int]:
    lowest, max_depth = -len(tables.tensor_layouts), budget.limits.max_depth
    sizes: list[int] = []
    depths: list[int] = []
    for index, row in enumerate(tables.values):
        tag, size, depth = row[0], 0, 0
        if tag in COMPOSITE_TAGS:
            for operand in row:  # the tag counts for the row itself
                if type(operand) is str:
                    size += 1 if len(operand) < _VALUE_BYTES else 1 + len(operand) // _VALUE_BYTES
                elif type(operand) is int and 0 <= operand < index:
                    size += sizes[operand]
                    if depths[operand] > depth:
                        depth = depths[operand]
                elif operand is None or (type(operand) is int and lowest <= operand < 0):
                    size += 1
                else:
                    raise InvalidPayloadError(f"a {tag!r} entry refers to no earlier value")
            if depth >= max_depth:
                budget.limits.enforce("max_depth", depth + 1)
        else:
            size = 1 + len(row[-1]) // _VALUE_BYTES if type(row[-1]) is bytes or type(row[-1]) is str else 1
        sizes.append(size)
        depths.append(depth + 1)
    return sizes


def _width(tables: Tables, operand: int) -> int:
    """How many items a shallow copy takes. The state of an object may be a pair of dicts."""
    row = tables.values[operand]
    parts = row[1:] if row[0] == "tuple" and len(row) == 3 else ()
    return len(row) + sum(len(tables.values[part]) - 1 for part in parts if type(part) is int and part >= 0)


def pay_for_nodes(tables: Tables, sizes: list[int], budget: Budget) -> None:
    """Each node gets its own copy of its arguments, and perhaps of its public form."""
    budget.limits.enforce("max_nodes", sum(len(graph.names) for graph in tables.graphs))
    arguments = [sizes[call.args] + sizes[call.kwargs] for call in tables.calls]
    by_graph = [sum(map(arguments.__getitem__, graph.calls)) for graph in tables.graphs]
    values, inlined = sum(by_graph), 0
    forms = {
        index: form.graph
        for index, call in enumerate(tables.calls)
        if call.public_form is not None and (form := tables.view_as(call.public_form, schema.GraphValue))
    }
    for graph in tables.graphs if forms else ():
        for call in filter(forms.__contains__, graph.calls):
            values += by_graph[forms[call]]
            inlined += max(0, len(tables.graphs[forms[call]].names) - _USUAL_PUBLIC_FORM)
    budget.limits.enforce("max_values", values)
    distinct = {operand for call in tables.calls for operand in (call.args, call.kwargs)}
    checked = sum(map(sizes.__getitem__, distinct)) + _checked_for_each_graph(tables, sizes)
    paths = sum([len(call.target) for call in tables.calls if type(call.target) is str])
    budget.spend((values + paths // 2) * _COPYING + checked * _CHECKING + inlined * _INLINED_NODE)
    _pay_for_shared_graphs(tables, budget)


def _checked_for_each_graph(tables: Tables, sizes: list[int]) -> int:
    """A code generator, with the defaults and outputs that it will print."""
    ends = [sizes[call.args] if call.op in ("placeholder", "output") else 0 for call in tables.calls]
    return sum(
        sizes[graph.codegen] + sum(map(ends.__getitem__, graph.calls))
        for graph in tables.graphs
        if graph.codegen is not None
    )


def _pay_for_shared_graphs(tables: Tables, budget: Budget) -> None:
    """Each GraphModule and each program checks the nodes of its graph. A graph without either is no module."""
    checkers = tables.operands_of(schema.GraphModule, schema.Program, schema.CompiledProgram)
    if len(tables.graphs) <= 2 and len(checkers) <= 2:
        return
    graph_of: dict[int, int] = {}
    for _, state in tables.each(schema.ModuleState):
        if graph := tables.view_as(state.graph, schema.GraphValue):
            graph_of[state.subject] = graph.graph
    programs = {operand: graph_of.get(program.graph_module) for operand, program in tables.each(schema.Program)}
    compiled = [programs.get(row.program) for _, row in tables.each(schema.CompiledProgram)]
    users = collections.Counter([*graph_of.values(), *programs.values(), *compiled])
    extra = sum(
        max(0, count - 2) * len(tables.graphs[graph].names) for graph, count in users.items() if graph is not None
    )
    budget.spend(extra * 2 * MICROSECOND + (len(tables.graphs) - len(set(graph_of.values()))) * _GRAPH)


def pay_for_metadata(tables: Tables, sizes: list[int], budget: Budget) -> None:
    widths = [*map(len, tables.values), *[1] * len(tables.tensor_layouts)]  # so that any operand is an index
    copied = printed = 0
    for metadata in tables.node_metadata:
        for key, column in metadata.columns.items():
            if key in schema.STACK_KEYS:
                copied += sum(map(widths.__getitem__, column))
            elif key == "desc":
                printed += sum(sizes[operand] for operand in column if operand >= 0)
    for module in tables.module_metadata:
        for key, operand in zip(module.keys, module.operands, strict=True):
            if type(operand) is int and operand >= 0:
                copied += widths[operand] if key in schema.STACK_KEYS else 0
                printed += sizes[operand] if key == "desc" else 0
    budget.limits.enforce("max_values", copied // 4 + printed)
    entries = sum(len(column) for metadata in tables.node_metadata for column in metadata.columns.values())
    unusual = max(0, entries - _USUAL_METADATA * sum(len(graph.names) for graph in tables.graphs))
    budget.spend(copied * _COPYING + (printed + unusual) * _VISITING)
