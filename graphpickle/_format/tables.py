"""The plain tables that stand for a saved object. docs/format.md describes each one."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Set
from typing import Any, NamedTuple, TypeVar, cast

from graphpickle._format.schema import VIEWS, Mapping, ModuleState, Operand, Row, RowView, tags_of

V = TypeVar("V", bound=RowView)

Extent = int
"""A size, stride, offset or byte count: n >= 0 stands for itself; n < 0 is symbolic_numbers[~n]."""

# Bits of Layout.flags.
REQUIRES_GRAD, NOT_LEAF, PARAMETER, CONJUGATE, NEGATIVE = 1, 2, 4, 8, 16

# Values of StorageKind.source.
DATA, FAKE, EXTERNAL, META = "data", "fake", "external", "meta"

_DTYPES_BY_SIZE = {
    1: (
        "bool int8 uint8 qint8 quint8 quint2x4 quint4x2 bits8 bits1x8 bits2x4 bits4x2 float4_e2m1fn_x2 "
        "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e5m3fnu float8_e8m0fnu "
        "int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6 uint7"
    ),
    2: "int16 uint16 bits16 float16 bfloat16",
    4: "int32 uint32 qint32 float32 complex32 bcomplex32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}

ITEM_SIZES = {name: size for size, names in _DTYPES_BY_SIZE.items() for name in names.split()}
QUANTIZED_DTYPES = frozenset(name for name in ITEM_SIZES if name.startswith("q"))

NODE_OPS = ("placeholder", "get_attr", "call_function", "call_method", "call_module", "output")


class Layout(NamedTuple):
    """How a tensor views its storage."""

    dtype: str
    shape: tuple[Extent, ...]
    stride: tuple[Extent, ...]
    offset: Extent
    flags: int


class StorageKind(NamedTuple):
    source: str
    device: str
    nbytes: Extent
    dtype: str  # of the first tensor that views it; it only guides compression


class SymbolicNumber(NamedTuple):
    kind: str  # "int", "float" or "bool"
    expression: int
    hint: int | float | bool | None


class Call(NamedTuple):
    """What the nodes that differ only in name and inputs have in common."""

    op: str
    target: Operand  # None on a placeholder: the node's name
    args: int
    kwargs: int
    annotation: Operand
    arity: int  # distinct input nodes, which ("input", k) entries stand for
    stars: int  # 1 for *args, 2 for **kwargs
    wrapped: bool  # by torch.fx.wrap, which shows in the generated code
    public_form: int | None  # a graph to inline where torch lacks the private target


class ModuleMetadata(NamedTuple):
    module: int
    keys: tuple[str, ...]
    operands: tuple[Operand, ...]
    has_shape_env: bool


@dataclasses.dataclass
class Graph:
    names: list[str]
    calls: list[int]
    inputs: list[int]  # for each node in turn, how many nodes back each of its inputs lies
    codegen: int | None
    prints_public_names: bool = False


@dataclasses.dataclass
class NodeMetadata:
    """The `meta` of one graph's nodes."""

    key_sets: list[tuple[str, ...]]
    node_key_sets: list[int]
    columns: dict[str, list[int]]  # by key: an operand for each node that has the key


@dataclasses.dataclass
class Tables:
    """Everything in a payload but tensor data. Metadata appends to the tables that the structure began."""

    root: Operand = None
    values: list[Row] = dataclasses.field(default_factory=list)
    calls: list[Call] = dataclasses.field(default_factory=list)
    graphs: list[Graph] = dataclasses.field(default_factory=list)

    layouts: list[Layout] = dataclasses.field(default_factory=list)
    storage_kinds: list[StorageKind] = dataclasses.field(default_factory=list)
    storages: list[int] = dataclasses.field(default_factory=list)
    tensor_layouts: list[int] = dataclasses.field(default_factory=list)
    tensor_storages: list[int] = dataclasses.field(default_factory=list)
    tensor_bases: list[int] = dataclasses.field(default_factory=list)  # how many tensors back; 0 for none

    expressions: list[Row] = dataclasses.field(default_factory=list)
    symbolic_numbers: list[SymbolicNumber] = dataclasses.field(default_factory=list)
    facts: list[Row] = dataclasses.field(default_factory=list)
    settings: list[tuple[str, bool]] = dataclasses.field(default_factory=list)  # of the fake mode and ShapeEnv

    externals: list[tuple[str, Operand]] | None = None  # state_dict keys; None unless saved as "external"
    needs_fake_values: bool = False  # an exported program cannot run without meta["val"]

    node_metadata: list[NodeMetadata] = dataclasses.field(default_factory=list)
    module_metadata: list[ModuleMetadata] = dataclasses.field(default_factory=list)
    structure_lengths: dict[str, int] = dataclasses.field(default_factory=dict)

    # A copy starts without it. Whoever changes a row's tag calls forget_index().
    _index: dict[str, list[int]] | None = dataclasses.field(default=None, init=False, repr=False, compare=False)

    def keep_index(self) -> None:
        """Once the rows are complete, so that each search for a tag need not pass over all of them."""
        self._index = self.by_tag()

    def forget_index(self) -> None:
        self._index = None

    def by_tag(self) -> dict[str, list[int]]:
        """The operands of the rows of each tag that occurs."""
        if self._index is not None:
            return self._index
        index = collections.defaultdict(list)
        for operand, row in enumerate(self.values):
            index[row[0]].append(operand)
        return dict(index)

    def end_structure(self) -> None:
        """Whatever is appended from now on belongs to the metadata frame."""
        self.structure_lengths = {name: len(getattr(self, name)) for name in (*ROW_TABLES, *COLUMN_TABLES)}

    def structure_values(self) -> list[Row]:
        return self.values[: self.structure_lengths["values"]]

    def constant(self, operand: Operand) -> Any:
        """The plain value behind an operand, if it is one; otherwise NotImplemented."""
        if type(operand) is not int:
            return operand
        return self.values[operand][1] if self.tag(operand) == "const" else NotImplemented

    def tag(self, operand: Operand) -> str | None:
        """The tag of the row behind an operand; "tensor" for a tensor; None for a string or None."""
        if type(operand) is not int:
            return None
        return "tensor" if operand < 0 else self.values[operand][0]

    def items(self, operand: Operand) -> Row:
        """The operands of the row behind an operand."""
        return self.values[operand][1:] if type(operand) is int and operand >= 0 else ()

    def view(self, operand: Operand) -> RowView | None:
        """The row behind an operand, with named fields. None for a tensor, a string or None."""
        if type(operand) is not int or operand < 0:
            return None
        row = self.values[operand]
        return VIEWS[row[0]](row)

    def view_as(self, operand: Operand, kind: type[V]) -> V | None:
        """Like view(), and None for a row of another tag or family."""
        view = self.view(operand)
        return view if isinstance(view, kind) else None

    def each(self, kind: type[V]) -> Iterator[tuple[int, V]]:
        """The structure's rows of one tag or family, each after its operand."""
        for operand in self.operands_of(kind):
            row = self.values[operand]
            if operand < self.structure_lengths["values"]:
                yield operand, cast(V, VIEWS[row[0]](row))

    def operands_of(self, *kinds: type[RowView]) -> list[int]:
        """Those of the rows of these tags or families, in both frames."""
        return self.operands_with(tags_of(*kinds))

    def operands_with(self, tags: Set[str]) -> list[int]:
        index = self.by_tag()
        return sorted(itertools.chain.from_iterable(map(index.__getitem__, index.keys() & tags)))

    def structure_rows(self, tags: Set[str]) -> list[Row]:
        end = self.structure_lengths["values"]
        return [self.values[operand] for operand in self.operands_with(tags) if operand < end]

    def named(self, operand: Operand) -> dict[str, Operand]:
        """What a mapping holds under strings; nothing for any other value."""
        mapping = self.view_as(operand, Mapping)
        return {key: item for key, item in mapping.pairs.items() if isinstance(key, str)} if mapping else {}

    def members(self, state: ModuleState, table: str) -> dict[str, Operand]:
        """A module's PARAMETERS, BUFFERS or CHILDREN."""
        return self.named(state.tables.get(table))

    def storages_from(self, *sources: str) -> list[int]:
        is_wanted = [kind.source in sources for kind in self.storage_kinds]
        return list(
            itertools.compress(itertools.count(), map(is_wanted.__getitem__, self.storages) if any(is_wanted) else ())
        )

    def tensor_layout(self, tensor: int) -> Layout:
        """`tensor` is an operand."""
        return self.layouts[self.tensor_layouts[~tensor]]

    def tensor_storage_kind(self, tensor: int) -> StorageKind:
        return self.storage_kinds[self.storages[self.tensor_storages[~tensor]]]

    def nodes(self, graph: Graph) -> Iterator[tuple[str, Call, list[int]]]:
        """Each node's name, its call, and the positions of its inputs."""
        start = 0
        for position, (name, index) in enumerate(zip(graph.names, graph.calls, strict=True)):
            call = self.calls[index]
            yield name, call, [position - back for back in graph.inputs[start : start + call.arity]]
            start += call.arity


# The tables that both frames append to, each with the type of its rows.
ROW_TABLES: dict[str, Any] = {
    "values": None,
    "layouts": Layout,
    "storage_kinds": StorageKind,
    "expressions": None,
    "symbolic_numbers": SymbolicNumber,
    "facts": None,
    "settings": None,
}
COLUMN_TABLES = ("storages", "tensor_layouts", "tensor_storages", "tensor_bases")
