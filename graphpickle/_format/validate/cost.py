"""What building the tables will take, held against the limits. A save runs these counts too.

A row can be shared, so a few rows can stand for a huge tree. That is harmless until something walks the tree, and the
schema says which operands are walked: those are counted at their full size.
"""

import collections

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
_INLINED_NODE = 30 * MICROSECOND
_USUAL_PUBLIC_FORM = 64  # nodes

_EFFORTS = {
    tag: efforts for tag, fields in OPERAND_FIELDS.items() if (efforts := [e for f in fields for e in f.efforts()])
}
# The modules that a load returns are its job, and those that it does not return are never built.
_BUILDING = {tag: view.cost * MICROSECOND for tag, view in VIEWS.items() if not issubclass(view, schema.Shell)}


def pay_for_values(tables: Tables, budget: Budget) -> list[int]:
    """Checks that operands point backwards. Returns how many values each row stands for when written out in full."""
    sizes, walked_rows = _measure(tables, budget)
    tags = collections.Counter([row[0] for row in tables.values])
    cost = sum(count * _BUILDING.get(tag, 0) for tag, count in tags.items())
    values = sum(map(len, tables.values))
    for row in walked_rows:
        for effort, places in _EFFORTS[row[0]]:
            operands = row[places]
            if effort is Effort.COPIED:
                cost += _COPYING * sum([_width(tables, operand) for operand in operands])
                continue
            size = sum([sizes[operand] for operand in operands if type(operand) is int and operand >= 0])
            values += size
            cost += _cost_of_walking(effort, operands, size)
    budget.limits.enforce("max_values", values)
    budget.spend(cost)
    return sizes


def _cost_of_walking(effort: Effort, operands: Row, size: int) -> int:
    """`size` is that of the rows among the operands."""
    if effort is Effort.HASHED:
        has_large_keys = size > _SMALL_KEY * len(operands)
        return size * (_HASHING + (_COMPARING * min(len(operands), _MOST_EQUAL_HASHES) if has_large_keys else 0))
    texts = [operand for operand in operands if type(operand) is str]
    size += len(texts) + sum(map(len, texts)) // _VALUE_BYTES
    if effort is Effort.COMPARED:
        return size * (_VISITING + _COPYING * len(operands))
    return size * _WALKING[effort]


def _measure(tables: Tables, budget: Budget) -> tuple[list[int], list[Row]]:
    lowest, max_depth = -len(tables.tensor_layouts), budget.limits.max_depth
    sizes: list[int] = []
    depths: list[int] = []
    walked_rows = []
    for index, row in enumerate(tables.values):
        tag, size, depth = row[0], len(row), 0
        if tag in COMPOSITE_TAGS:
            for operand in row:
                if type(operand) is int:
                    if not lowest <= operand < index:
                        raise InvalidPayloadError(f"a {tag!r} entry refers to no earlier value")
                    if operand >= 0:
                        size += sizes[operand] - 1
                        if depths[operand] > depth:
                            depth = depths[operand]
                elif type(operand) is str:
                    size += len(operand) // _VALUE_BYTES
                elif operand is not None:
                    raise InvalidPayloadError(f"a {tag!r} entry refers to no earlier value")
            if depth >= max_depth:
                budget.limits.enforce("max_depth", depth + 1)
            if tag in _EFFORTS:
                walked_rows.append(row)
        else:
            size = 1 + len(row[-1]) // _VALUE_BYTES if type(row[-1]) is bytes or type(row[-1]) is str else 1
        sizes.append(size)
        depths.append(depth + 1)
    return sizes, walked_rows


def _width(tables: Tables, operand: schema.Operand) -> int:
    """How many items a shallow copy takes. The state of an object may be a pair of dicts."""
    if type(operand) is not int or operand < 0:
        return 0
    row = tables.values[operand]
    if row[0] == "tuple" and len(row) == 3:
        return sum(len(tables.values[part]) for part in row[1:] if type(part) is int and part >= 0)
    return len(row)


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
    """Each GraphModule and each program checks the nodes of its graph."""
    graph_of: dict[int, int] = {}
    for _, state in tables.each(schema.ModuleState) if tables.graphs else ():
        if graph := tables.view_as(state.graph, schema.GraphValue):
            graph_of[state.subject] = graph.graph
    programs = [graph_of.get(program.graph_module) for _, program in tables.each(schema.Program)]
    users = collections.Counter([*graph_of.values(), *programs])
    extra = sum(
        max(0, count - 2) * len(tables.graphs[graph].names) for graph, count in users.items() if graph is not None
    )
    budget.spend(extra * 2 * MICROSECOND)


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
    budget.spend(copied * _COPYING + printed * _VISITING)
