"""Everything that is checked on the tables, before any torch object is made."""

import collections

from graphpickle._format.budget import Budget
from graphpickle._format.schema import GraphValue
from graphpickle._format.tables import NodeMetadata, Tables
from graphpickle._format.validate import cost, tensor_cost
from graphpickle._format.validate.graphs import GraphValidator
from graphpickle._format.validate.reach import drop_unreached
from graphpickle._format.validate.symbols import ExpressionSize, validate_symbols
from graphpickle._format.validate.tensors import validate_tensor_rows, validate_views
from graphpickle._format.validate.values import require_indices, require_operand, validate_values
from graphpickle.errors import InvalidPayloadError


def validate(tables: Tables, budget: Budget) -> None:
    """Each check relies on those before it, and work is paid for before a check does it."""
    expressions = _pay_for_symbols(tables, budget)
    validate_tensor_rows(tables)
    tensor_cost.pay_for_tensors(tables, expressions, budget)
    validate_views(tables)
    sizes = cost.pay_for_values(tables, budget)
    validate_values(tables)
    _validate_references_of_graphs(tables)
    tensor_cost.pay_for_reading_data(tables, budget)
    cost.pay_for_nodes(tables, sizes, budget)
    validator = GraphValidator(tables)
    for operand, entry in tables.each(GraphValue):
        validator.validate(tables.graphs[entry.graph], operand)
    _validate_metadata(tables)
    cost.pay_for_metadata(tables, sizes, budget)
    drop_unreached(tables, budget)


def pay_for_building(tables: Tables, budget: Budget) -> None:
    """What validate() spends, for tables that are known to be sound."""
    tensor_cost.pay_for_tensors(tables, _pay_for_symbols(tables, budget), budget)
    sizes = cost.pay_for_values(tables, budget)
    tensor_cost.pay_for_reading_data(tables, budget)
    cost.pay_for_nodes(tables, sizes, budget)
    cost.pay_for_metadata(tables, sizes, budget)


def _pay_for_symbols(tables: Tables, budget: Budget) -> list[ExpressionSize]:
    tensor_cost.pay_for_checking(tables, budget)
    sizes = validate_symbols(tables, budget.limits)
    tensor_cost.pay_for_expressions(tables, sizes, budget)
    return sizes


def _validate_references_of_graphs(tables: Tables) -> None:
    if [entry.graph for _, entry in tables.each(GraphValue)] != list(range(len(tables.graphs))):
        raise InvalidPayloadError("the graphs and their entries do not match")
    used = set().union(*(graph.calls for graph in tables.graphs))
    require_indices(tuple(used), len(tables.calls), "a call")
    if len(used) != len(tables.calls):
        raise InvalidPayloadError("a call belongs to no node")
    operands = [operand for call in tables.calls for operand in (call.args, call.kwargs, call.public_form or 0)]
    operands += [graph.codegen for graph in tables.graphs if graph.codegen is not None]
    require_indices(operands, tables.structure_lengths["values"], "a node's arguments")


def _validate_metadata(tables: Tables) -> None:
    if tables.node_metadata and len(tables.node_metadata) != len(tables.graphs):
        raise InvalidPayloadError("the metadata is not that of these graphs")
    for metadata, graph in zip(tables.node_metadata, tables.graphs, strict=False):
        _validate_node_metadata(metadata, len(graph.names), tables)
    for module, keys, operands, _ in tables.module_metadata:
        for operand in (module, *operands):
            require_operand(tables, operand, len(tables.values))
        if tables.tag(module) != "graph_module" or len(keys) != len(operands) or set(map(type, keys)) - {str}:
            raise InvalidPayloadError("a module's metadata is malformed")


def _validate_node_metadata(metadata: NodeMetadata, nodes: int, tables: Tables) -> None:
    require_indices(metadata.node_key_sets, len(metadata.key_sets), "a set of metadata keys")
    expected: collections.Counter[str] = collections.Counter()
    for index, count in collections.Counter(metadata.node_key_sets).items():
        for key in metadata.key_sets[index]:
            expected[key] += count
    lengths = {key: len(column) for key, column in metadata.columns.items()}
    has_repeats = any(len(set(keys)) != len(keys) for keys in metadata.key_sets)
    if len(metadata.node_key_sets) not in (0, nodes) or expected != lengths or has_repeats:
        raise InvalidPayloadError("the metadata columns do not match the nodes")
    for column in metadata.columns.values():
        require_indices(column, len(tables.values), "a metadata value", start=-len(tables.tensor_layouts))
