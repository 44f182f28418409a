"""node.meta and gm.meta, one column to a key. An entry that cannot be kept is left out, with a warning.

What must not be lost is saved with the structure instead: see state.py.
"""

import collections
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import fx
from torch.fx.passes.shape_prop import TensorMetadata
from torch.fx.traceback import NodeSource

from graphpickle._codec import origins
from graphpickle._codec.decoder import Decoder, refusal_of
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.graphs.modules import ModuleWriter
from graphpickle._codec.graphs.nodes import GraphReader, GraphWriter
from graphpickle._codec.graphs.stacks import STACK_TAGS, StackWriter
from graphpickle._codec.graphs.state import MetaEntry, StateWriter
from graphpickle._codec.registry import Codecs
from graphpickle._codec.tensors.fake_world import FakeWorld
from graphpickle._codec.tensors.symbols import SymbolWriter
from graphpickle._codec.torch_private import fake_modes
from graphpickle._codec.values.references import KeptByName
from graphpickle._format.schema import LITERAL_TAGS, STACK_KEYS, STATEMENTS, Operand, Row
from graphpickle._format.tables import ModuleMetadata, NodeMetadata, Tables
from graphpickle._torch import codegen, provenance
from graphpickle._torch.transient import (
    TRANSIENT_GRAPH_ATTRIBUTES,
    TRANSIENT_MODULE_META,
    TRANSIENT_NODE_ATTRIBUTES,
    TRANSIENT_NODE_META,
)
from graphpickle.errors import DeviceError, LimitError, ProcessGroupError, UnsupportedValueError, UntrustedError

codecs = Codecs()

_PROVENANCE_KEYS = STACK_KEYS | {"original_aten", "torch_fn"}
# The first release kept this here. torch calls it, so a name cannot stand in for the function.
_CALLED_KEYS = ("_checkpoint_context_fn",)
_UNAVAILABLE = object()

LeftOut = dict[MetaEntry, str]
"""Why each entry cannot be kept."""


@functools.cache
def _own_graph_attributes() -> frozenset[str]:
    return frozenset(vars(fx.Graph()))


class MetadataWriter:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._descriptions: dict[tuple[Operand, ...], int] = {}
        self._descriptions_seen: dict[tuple[Any, ...], int] = {}
        self._graph_numbers: dict[int, int] = {}  # in place of the id() by which NodeSource tells graphs apart
        self._left_out: LeftOut = {}
        self._skipped: set[MetaEntry] = set()
        # Set on nodes and graphs themselves, where not even deepcopy keeps them.
        self._node_attributes: set[str] = set()
        self._graph_attributes: set[str] = set()

    def stray_attributes(self) -> dict[str, str]:
        """By name: why each is left out."""
        on_nodes = sorted(self._node_attributes - TRANSIENT_NODE_ATTRIBUTES)
        on_graphs = sorted(self._graph_attributes - TRANSIENT_GRAPH_ATTRIBUTES - _own_graph_attributes())
        return {
            **dict.fromkeys(on_nodes, "it is an attribute of a node. Put it in node.meta."),
            **dict.fromkeys(on_graphs, "it is an attribute of a graph. Put it in gm.meta."),
        }

    def graph_ids(self) -> list[int]:
        return list(self._graph_numbers)

    def write(self, left_out: LeftOut) -> None:
        """Skips the entries in `left_out`, and adds to it those that fail. After a failure the tables are unusable."""
        encoder, self._left_out = self._encoder, left_out
        self._skipped = left_out.keys() | encoder.part(StateWriter).written
        encoder.in_metadata = True
        self._number_first_graphs()
        for graph, nodes in encoder.part(GraphWriter).graphs:
            self._graph_attributes.update(vars(graph))
            encoder.part(SymbolWriter).graph = graph
            encoder.tables.node_metadata.append(self._nodes(nodes))
        self._write_modules()

    def _number_first_graphs(self) -> None:
        """Tools match two programs' nodes by the graph that they first came from, so it gets one number in both."""
        writer = self._encoder.part(GraphWriter)
        for graph, nodes in writer.graphs:
            candidates = nodes if "from_node" in writer.meta_keys[graph] else []
            calls = (node for node in candidates if "from_node" in node.meta and node.op == "call_function")
            if (call := next(calls, None)) is not None and self._is_wanted("from_node"):
                graph_id = provenance.first_graph_id(call.meta["from_node"])
                if graph_id is not None:
                    self._graph_numbers.setdefault(graph_id, len(self._graph_numbers))

    def _write_modules(self) -> None:
        encoder, left_out = self._encoder, self._skipped
        for shell, module in encoder.part(ModuleWriter).graph_modules:
            encoder.part(SymbolWriter).graph = module.graph
            meta = getattr(module, "meta", {})
            keys = tuple(key for key in meta if key not in TRANSIENT_MODULE_META and (id(meta), key) not in left_out)
            operands = tuple(self._column(key, [meta])[0] for key in keys)
            has_shape_env = getattr(module, "shape_env", None) is not None
            if keys or has_shape_env:
                encoder.tables.module_metadata.append(ModuleMetadata(shell, keys, operands, has_shape_env))

    def _metas(self, nodes: list[fx.Node]) -> list[dict[Any, Any]]:
        for attributes in filter(None, map(vars, nodes)):
            self._node_attributes.update(attributes)
        return [node.meta for node in nodes]

    def _nodes(self, nodes: list[fx.Node]) -> NodeMetadata:
        metas = self._metas(nodes)
        key_sets = list(map(tuple, metas))
        if self._skipped:
            key_sets = [tuple(key for key in meta if (id(meta), key) not in self._skipped) for meta in metas]
        distinct: dict[tuple[Any, ...], int] = collections.defaultdict(itertools.count().__next__)
        own_sets = list(map(distinct.__getitem__, key_sets))
        wanted = {key for key in dict.fromkeys(itertools.chain(*distinct)) if self._is_wanted(key)}
        kept = {keys: tuple(key for key in keys if key in wanted) for keys in distinct}
        numbers = {keys: number for number, keys in enumerate(dict.fromkeys(kept.values()))}
        if not wanted:
            return NodeMetadata([], [], {})
        columns = {}
        for key in dict.fromkeys(itertools.chain(*numbers)):
            has_key = [key in keys for keys in distinct]
            holders = metas if all(has_key) else list(itertools.compress(metas, map(has_key.__getitem__, own_sets)))
            columns[key] = self._column(key, holders)
        chosen = [numbers[kept[keys]] for keys in distinct]
        return NodeMetadata(list(numbers), list(map(chosen.__getitem__, own_sets)), columns)

    def _is_wanted(self, key: Any) -> bool:
        accepts = self._encoder.options.node_metadata_key_filter
        return key not in TRANSIENT_NODE_META and (accepts is None or bool(accepts(key)))

    def _column(self, key: Any, metas: list[dict[Any, Any]]) -> list[int]:
        encoder = self._encoder
        encoder.in_provenance = key in _PROVENANCE_KEYS
        encoder.recent = {}
        values = list(map(operator.itemgetter(key), metas))
        column: list[Operand] = []
        while len(column) < len(metas):
            rest = map(values.__getitem__, range(len(column), len(values))) if column else values
            try:
                if type(key) is not str:
                    raise UnsupportedValueError("its key is not a string.")
                column.extend(encoder.part(StackWriter).column(rest) if key in STACK_KEYS else encoder.values(rest))
            except MemoryError:
                raise
            except Exception as error:  # whatever torch or a user's class raises, the graph can still be saved
                reason = error.reason if isinstance(error, UnsupportedValueError) else f"{error!r:.200}."
                self._left_out[id(metas[len(column)]), key] = reason
                column.append(0)
        if set(map(type, column)) <= {int}:
            return cast(list[int], column)
        return list(map(functools.cache(encoder.as_reference), column))

    def source(self, source: NodeSource) -> Row:
        pass_name, actions, node, earlier = provenance.source_parts(source)
        described: list[Operand] = [None, None, None]
        if node is not None:
            graph = self._graph_numbers.setdefault(node.graph_id, len(self._graph_numbers))
            described = self._encoder.items((node.name, provenance.without_address(node.target), graph))
        encoder = self._encoder
        return "node_source", encoder.value(pass_name), actions, *described, *encoder.items(earlier)

    def tensor_description(self, described: Any) -> Operand:
        """Nearly every node has a meta["tensor_meta"] of its own, and few of them differ."""
        encoder = self._encoder
        shape, dtype, requires_grad, stride, memory_format, is_quantized, qparams = described
        if qparams != {} or type(stride) is not tuple or not isinstance(shape, tuple):
            return encoder.intern(("named_tuple", encoder.value(TensorMetadata), *encoder.items(described)))
        sizes = fake_modes.size_identities((*shape, *stride))
        key = (type(shape), len(shape), sizes, dtype, requires_grad, memory_format, is_quantized)
        index = self._descriptions_seen.get(key)
        if index is None:
            # Equal sizes may be different objects, and what is shared must not depend on that.
            fields = (encoder.value(TensorMetadata), *encoder.items(described[:-1]))
            if fields not in self._descriptions:
                self._descriptions[fields] = encoder.intern(("named_tuple", *fields, encoder.value(qparams)))
            index = self._descriptions_seen[key] = self._descriptions[fields]
            encoder.keep_alive.append(described)
        return index


codecs.encodes(NodeSource)(
    lambda encoder, source: encoder.by_content(source, lambda: encoder.part(MetadataWriter).source(source))
)
codecs.encodes(TensorMetadata)(lambda encoder, described: encoder.part(MetadataWriter).tensor_description(described))


@codecs.decodes("node_source")
def _decode_node_source(
    decoder: Decoder, pass_name: str, actions: str, name: Any, target: Any, graph: Any, *earlier: Any
) -> Any:
    ids = origins.graph_ids(decoder.container.checksum)
    node = None if name is None else (name, target, ids[graph] if graph in range(len(ids)) else graph)
    with refusal_of("the source of a node", KeyError):  # an unknown action
        return provenance.make_source(pass_name, actions, node, list(earlier))


def read_metadata(decoder: Decoder, *, only: str | None) -> dict[str, str]:
    """Fill in node.meta and gm.meta, or just one key of the nodes. Returns, by key, why entries were left out."""
    decoder.in_metadata = True
    failures = _decode_tolerantly(decoder)
    left_out: dict[str, str] = {}
    objects = decoder.objects
    has_risky_text = _has_risky_text(decoder.tables)

    def values_of(key: str, column: Any) -> list[Any]:
        values = list(map(objects.__getitem__ if type(column) is list else decoder.value, column))
        if key in STACK_KEYS:
            values = [value.copy() if type(value) in STACK_TAGS else value for value in values]
        if failures or key in ("desc", *_CALLED_KEYS) or os.environ.get("FX_GRAPH_SHOW_META") == "1":
            for position, operand in enumerate(column):
                if reason := failures.get(operand) or _why_unusable(key, values[position]):
                    left_out[key], values[position] = reason, _UNAVAILABLE
        return values

    for metadata, (graph, nodes) in zip(decoder.tables.node_metadata, decoder.part(GraphReader).graphs, strict=False):
        if metadata.columns:
            _fill_nodes(nodes, metadata, values_of, only)
            for node in nodes if "is_wrapped" in metadata.columns else ():
                if not codegen.may_be_wrapped(node.target):
                    node.meta.pop("is_wrapped", None)
            if has_risky_text:
                codegen.guard_printed_metadata(graph)
            for node in nodes if left_out else ():
                for key in [key for key, value in node.meta.items() if value is _UNAVAILABLE]:
                    del node.meta[key]
    for shell, keys, operands, has_shape_env in () if only else decoder.tables.module_metadata:
        entries = ((key, *values_of(key, (operand,))) for key, operand in zip(keys, operands, strict=True))
        objects[shell].meta.update({key: value for key, value in entries if value is not _UNAVAILABLE})
        if has_shape_env:
            objects[shell].shape_env = decoder.part(FakeWorld).shape_env()
    return left_out


def _has_risky_text(tables: Tables) -> bool:
    """Whether any text could end the comment or string into which FX prints metadata."""
    keys = {key for metadata in tables.node_metadata for key in metadata.columns}
    if not all(map(str.isidentifier, keys)) or "ac_graph_id" in keys:  # these are printed raw, line breaks and all
        return True
    fields = set().union(*tables.values)
    if any(b'""' in field for field in fields if type(field) is bytes):  # repr() escapes all else
        return True
    text = " ".join([field for field in fields if type(field) is str])
    return '""' in text or not text.replace("\n", "").replace("\t", "").isprintable()


def _fill_nodes(
    nodes: list[fx.Node], metadata: NodeMetadata, values_of: Callable[..., list[Any]], only: str | None
) -> None:
    """Column by column, in loops that run no Python code. Each node first gets its keys, in its own order."""
    metas = list(map(operator.attrgetter("meta"), nodes))
    blanks = [dict.fromkeys(key for key in keys if only in (None, key)) for keys in metadata.key_sets]
    if any(len(blank) > 1 for blank in blanks):
        _exhaust(map(dict.update, metas, map(blanks.__getitem__, metadata.node_key_sets)))
    for key, column in metadata.columns.items():
        if only in (None, key):
            has_key = [key in blank for blank in blanks]
            holders = itertools.compress(metas, map(has_key.__getitem__, metadata.node_key_sets))
            _exhaust(map(operator.setitem, holders, itertools.repeat(key), values_of(key, column)))


def _exhaust(steps: Iterator[object]) -> None:
    collections.deque(steps, maxlen=0)


def _why_unusable(key: str, value: Any) -> str | None:
    if key in _CALLED_KEYS and isinstance(value, KeptByName):
        return UntrustedError([str(value)]).phrase
    if key == "desc" and not _prints_on_one_line(value):
        return "FX would print its line breaks into code."
    if codegen.would_end_printed_text(key, value):
        return "FX_GRAPH_SHOW_META=1 would print its quotes into code."
    return None


def _prints_on_one_line(value: object) -> bool:
    try:
        return str(value).isprintable()
    except AttributeError:  # a record that lacks a field
        return False


def _decode_tolerantly(decoder: Decoder) -> dict[Any, str]:
    """Decode the metadata's entries. Returns why those that failed did, which includes all that contain one."""
    values = decoder.tables.values
    start = decoder.tables.structure_lengths["values"]
    failures: dict[Any, str] = {}
    while start < len(values):
        # Until something fails, everything is decoded in one run.
        end = start + 1 if failures else len(values)
        entry = values[start]
        inherited = (
            [failures[x] for x in entry[1:] if type(x) is int and x in failures] if entry[0] not in LITERAL_TAGS else []
        )
        try:
            if inherited:
                failures[start] = inherited[0]
            else:
                decoder.decode(start, end)
            start = end
        except (LimitError, DeviceError, MemoryError):
            raise
        except Exception as error:
            failures[decoder.position] = (
                error.phrase
                if isinstance(error, UntrustedError | ProcessGroupError)
                else f"{type(error).__name__}: {str(error)[:200]!r}."
            )
            start = decoder.position + 1
        if start - 1 in failures and values[start - 1][0] in STATEMENTS:  # then its subject is not whole
            failures.setdefault(values[start - 1][1], failures[start - 1])
    return failures
