"""What a payload holds, read from its tables. It imports no torch and reads no tensor data."""

import collections
import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

from graphpickle._collector import without_collector
from graphpickle._format import schema
from graphpickle._format.container import Container
from graphpickle._format.payload import Payload, read_payload
from graphpickle._format.sources import any_source
from graphpickle._format.tables import DATA, EXTERNAL, ITEM_SIZES, Tables
from graphpickle._targets.table import called_names, example_rows, registered_names, unlisted_in, unlisted_names
from graphpickle.options import Limits, as_limits
from graphpickle.tools.summary.graphs import Contents, SavedGraph
from graphpickle.tools.summary.text import plain_text, sections
from graphpickle.tools.summary.types import Shape, Type

_TORCH_NAMESPACES = frozenset(
    """aten prim prims higher_order quantized _quantized quantized_decomposed quantization sparse mkl mkldnn onednn
    mkldnn_prepacked prepacked c10d c10d_functional _c10d_functional _c10d_functional_autograd _dtensor fsdp symm_mem
    inductor _inductor_debug profiler rngprims debugprims export onnx static_runtime cuda streams triton flex_lib
    semi_structured""".split()
)


@dataclasses.dataclass(frozen=True)
class Value:
    """An input or output of a graph.

    Attributes:
        name: That of its node, if it has one.
        role: "input", "parameter", "buffer", "constant" or "output".
        type: Its type as text, or None where the graph recorded nothing.
        dtype: That of a tensor, and otherwise None.
        shape: Likewise. A symbolic size is a string.
        device: Likewise.
    """

    name: str | None
    role: str
    type: str | None = None
    dtype: str | None = None
    shape: Shape | None = None
    device: str | None = None


@dataclasses.dataclass(frozen=True)
class GraphSummary:
    """One graph or subgraph of a payload.

    Attributes:
        path: Where it lies in the saved object, such as "root.true_graph_0".
        nodes: How many nodes it has.
        inputs: Its placeholders, in order.
        outputs: What it returns, in order.
    """

    path: str
    nodes: int
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


@dataclasses.dataclass(frozen=True)
class Weights:
    """The tensors of one dtype and device, outside metadata.

    Attributes:
        dtype: Their dtype, by name.
        device: Their device, by name.
        data: Where their data is: "stored", "external", "fake" or "meta".
        tensors: How many there are.
        bytes: The size of their storages. Shared memory counts once.
    """

    dtype: str
    device: str
    data: str
    tensors: int
    bytes: int


@dataclasses.dataclass(frozen=True)
class Frame:
    """One section of a payload: the structure, the metadata or the tensor data.

    Attributes:
        name: Which it is.
        stored_bytes: Its size in the payload.
        bytes: Its size once it is decompressed.
    """

    name: str
    stored_bytes: int
    bytes: int


@dataclasses.dataclass(frozen=True)
class Summary:
    """What `inspect` found. `str()` gives it as text.

    Attributes:
        format_version: That of the payload.
        graphpickle_version: The version that wrote it.
        torch_version: Likewise.
        bytes: The payload's size.
        root: A description of the saved object.
        graphs: Each graph and subgraph.
        symbols: The least and the greatest value of each symbolic size, as text.
        operators: How often each target is called, over all graphs. A child module counts under its class.
        weights: The tensors, by dtype and device.
        frames: The payload's sections.
        untrusted_names: What `trusted=` must allow in a process that has registered nothing.
        custom_operators: Operators from outside torch, which must be registered before a load.
        private_names: The private names of torch that the graphs call.
        unstable_names: Those of them that have no public form.
        compiled_code: For each piece of compiled code, its kind and what it was built for.
    """

    format_version: int
    graphpickle_version: str
    torch_version: str
    bytes: int
    root: str
    graphs: tuple[GraphSummary, ...]
    symbols: dict[str, tuple[str, str]]
    operators: dict[str, int]
    weights: tuple[Weights, ...]
    frames: tuple[Frame, ...]
    untrusted_names: tuple[str, ...]
    custom_operators: tuple[str, ...]
    private_names: tuple[str, ...]
    unstable_names: tuple[str, ...]
    compiled_code: tuple[dict[str, str], ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The same fields as dicts, lists, strings and numbers, ready for JSON."""
        return _plain(self)

    def __str__(self) -> str:
        return plain_text(sections(self))


def inspect(
    data_or_path: bytes | bytearray | memoryview | str | os.PathLike | BinaryIO,
    *,
    limits: Limits | Mapping[str, int] | None = None,
) -> Summary:
    """Summarize a payload. It needs neither trust nor torch, since nothing that the payload names is imported or built.

    Args:
        data_or_path: A payload, or a path, URL or binary file that holds one. Its weights are not read.
        limits: As for `loads`.

    Returns:
        What the payload holds.

    Raises:
        PayloadError: The bytes are damaged, invalid, of another kind or a newer version, or past a limit.
        FileError: The file cannot be read.
    """
    with any_source(data_or_path) as source:
        return without_collector(lambda: _summarize(read_payload(source, as_limits(limits), meta=True)))


def _summarize(payload: Payload) -> Summary:
    container, tables = payload.container, payload.tables
    contents = Contents(tables)
    graphs = contents.graphs()
    operators: collections.Counter[str] = collections.Counter()
    private, unstable = set(), set()
    for graph in graphs:
        for index, count in collections.Counter(graph.row.calls).items():
            call = tables.calls[index]
            if name := graph.operator(call):
                operators[name] += count
                if call.op != "call_module" and _is_private(name):
                    private.add(name)
                    unstable.update([name] if call.public_form is None else [])
    return Summary(
        format_version=container.format_version,
        graphpickle_version=container.writer,
        torch_version=container.torch_version,
        bytes=container.source.size,
        root=contents.types.of(tables.root, 1).text,
        graphs=tuple(map(_graph_summary, graphs)),
        symbols=_symbols(contents),
        operators=dict(sorted(operators.items(), key=lambda item: (-item[1], item[0]))),
        weights=_weights(contents),
        frames=_frames(container, tables),
        untrusted_names=_names_to_trust(tables),
        custom_operators=_custom_operators(tables),
        private_names=tuple(sorted(private)),
        unstable_names=tuple(sorted(unstable)),
        compiled_code=tuple(_compiled_code(tables, code) for _, code in tables.each(schema.Native)),
    )


def _names_to_trust(tables: Tables) -> tuple[str, ...]:
    examples = example_rows(tables)
    rows = [*tables.structure_values(), *examples]
    names = [*unlisted_names(tables), *unlisted_in(tables, examples), *called_names(tables, rows)]
    return tuple(sorted({*map(str, names), *registered_names(rows)}))


def _compiled_code(tables: Tables, code: schema.Native) -> dict[str, str]:
    """Its kind, and what it was built for."""
    built_for = {key: text for key, text in tables.named(code.built_for).items() if isinstance(text, str)}
    return {"kind": str(code.kind), **built_for}


def _is_private(name: str) -> bool:
    package, *path = name.split(".")
    return package == "torch" and any(part.startswith("_") and not part.endswith("__") for part in path)


def _custom_operators(tables: Tables) -> tuple[str, ...]:
    names = {operator.name for _, operator in tables.each(schema.Operator)}
    return tuple(sorted(f"torch.ops.{name}" for name in names if name.partition(".")[0] not in _TORCH_NAMESPACES))


def _graph_summary(graph: SavedGraph) -> GraphSummary:
    def value(position: int, role: str) -> Value:
        return Value(graph.row.names[position], role, *(graph.type(position) or ()))

    inputs = [value(position, graph.role(position)) for position in graph.positions("placeholder")]
    outputs = [
        Value(None, "output", *result) if isinstance(result, Type) else value(result, "output")
        for result in graph.results()
    ]
    return GraphSummary(graph.path, len(graph.row.names), tuple(inputs), tuple(outputs))


def _symbols(contents: Contents) -> dict[str, tuple[str, str]]:
    ranges = [map(contents.types.expression, fact[2:]) for fact in contents.tables.facts if fact[0] == "range"]
    return {symbol: (lower, upper) for symbol, lower, upper in ranges}


def _weights(contents: Contents) -> tuple[Weights, ...]:
    """The tensors outside metadata. Those that share a storage count its bytes once."""
    tables = contents.tables
    storages = tables.storages[: tables.structure_lengths["storages"]]
    views = collections.Counter(tables.tensor_storages[: tables.structure_lengths["tensor_storages"]])
    quantized: dict[int, str] = {}  # their storages are saved as bytes
    totals: dict[tuple[str, str, str], list[int]] = collections.defaultdict(lambda: [0, 0])
    for operand, view in tables.each(schema.BuiltTensor):
        _, dtype, shape, device = contents.types.of(operand)
        if isinstance(view, schema.Quantized):
            quantized[tables.tensor_storages[~view.storage]] = str(dtype)
        elif isinstance(view, schema.External):
            total = totals[str(dtype), str(device), EXTERNAL]
            total[0] += 1
            elements = math.prod(size if isinstance(size, int) else 0 for size in shape or ())
            total[1] += elements * ITEM_SIZES.get(str(dtype), 0)
    for storage, index in enumerate(storages):
        source, device, nbytes, dtype = tables.storage_kinds[index]
        total = totals[quantized.get(storage, dtype), device, "stored" if source == DATA else source]
        total[0] += views[storage]
        total[1] += max(nbytes, 0)  # a symbolic size counts as nothing
    return tuple(Weights(*key, *total) for key, total in sorted(totals.items(), key=lambda item: -item[1][1]))


def _frames(container: Container, tables: Tables) -> tuple[Frame, ...]:
    sizes = [kind.nbytes if kind.source == DATA else 0 for kind in tables.storage_kinds]
    return (
        *(Frame(str(name), frame.stored_length, frame.length) for name, frame in container.frames.items()),
        Frame("tensor data", container.data_length, sum(map(sizes.__getitem__, tables.storages))),
    )


def _plain(value: object) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, dict) or dataclasses.is_dataclass(value):
        return {key: _plain(item) for key, item in (value if isinstance(value, dict) else vars(value)).items()}
    return value
