"""Everything that is checked on the tables, before any torch object is made."""

import collections

from graphpickle._format.tables import NodeMetadata, Tables
from graphpickle._format.validate.graphs import GraphValidator
from graphpickle._format.validate.symbols import validate_symbols
from graphpickle._format.validate.tensors import validate_tensors
from graphpickle._format.validate.values import require_indices, require_operand, validate_values
from graphpickle.errors import InvalidPayloadError
from graphpickle.options import Limits


def validate(tables: Tables, limits: Limits) -> None:
    limits.enforce("max_nodes", sum(len(graph.names) for graph in tables.graphs))
    validate_symbols(tables, limits)
    validate_tensors(tables, limits)
    sizes = validate_values(tables, limits)
    _validate_graphs(tables, sizes, limits)
    _validate_metadata(tables, sizes, limits)


def _validate_graphs(tables: Tables, sizes: list[int], limits: Limits) -> None:
    entries = [(index, entry[1]) for index, entry in enumerate(tables.values) if entry[0] == "graph"]
    if [graph for _, graph in entries] != list(range(len(tables.graphs))):
        raise InvalidPayloadError("the graphs and their entries do not match")
    validator = GraphValidator(tables)
    uses: collections.Counter[int] = collections.Counter()
    for index, graph in entries:
        validator.validate(tables.graphs[graph], index)
        uses.update(tables.graphs[graph].calls)
    if len(uses) != len(tables.calls):
        raise InvalidPayloadError("a call belongs to no node")
    # Each node gets its own copy of its arguments, and perhaps of its public form.
    total = 0
    for call_index, count in uses.items():
        call = tables.calls[call_index]
        total += count * (sizes[call.args] + sizes[call.kwargs])
        if call.public_form is not None:
            form = tables.graphs[tables.values[call.public_form][1]]
            total += count * sum(sizes[tables.calls[i].args] + sizes[tables.calls[i].kwargs] for i in form.calls)
        limits.enforce("max_values", total)


def _validate_metadata(tables: Tables, sizes: list[int], limits: Limits) -> None:
    if tables.node_metadata and len(tables.node_metadata) != len(tables.graphs):
        raise InvalidPayloadError("the metadata is not that of these graphs")
    total = 0
    for metadata, graph in zip(tables.node_metadata, tables.graphs, strict=False):
        _validate_node_metadata(metadata, len(graph.names), tables)
        for column in metadata.columns.values():
            total += sum([len(tables.values[operand]) for operand in column if operand >= 0])
    limits.enforce("max_values", total // 4)  # stacks are copied for each node, but shallowly
    for module, keys, operands, _ in tables.module_metadata:
        for operand in (module, *operands):
            require_operand(tables, operand, len(sizes))
        if tables.tag(module) != "graph_module" or len(keys) != len(operands) or set(map(type, keys)) - {str}:
            raise InvalidPayloadError("a module's metadata is malformed")


def _validate_node_metadata(metadata: NodeMetadata, nodes: int, tables: Tables) -> None:
    require_indices(metadata.node_key_sets, len(metadata.key_sets), "a set of metadata keys")
    expected: collections.Counter[str] = collections.Counter()
    for index, count in collections.Counter(metadata.node_key_sets).items():
        for key in metadata.key_sets[index]:
            expected[key] += count
    lengths = {key: len(column) for key, column in metadata.columns.items() if type(key) is str}
    if len(metadata.node_key_sets) not in (0, nodes) or expected != lengths:
        raise InvalidPayloadError("the metadata columns do not match the nodes")
    for column in metadata.columns.values():
        require_indices(column, len(tables.values), "a metadata value", start=-len(tables.tensor_layouts))
