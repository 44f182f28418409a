"""Every kind of value in a payload: its tag, the names of its fields, and what may stand in each.

A row of the value table is a tuple: a tag, then fields. Each class below describes one tag, and is a view of such a
row: `Quantized(row).storage` is `row[6]`. The validator checks every row against its class, so a decoder can rely on
the number and the kinds of its operands. Loops over every row use the tables at the end instead, and make no views.

A kind is a tag, the type of a constant ("int", "str", "none"...), "tensor" for a row of the tensor tables, one of
_GROUPS, or several of those joined by "|".
"""

import enum
import inspect
import math
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

T = TypeVar("T")

Operand = int | str | None
"""A string or None stands for itself; n >= 0 is values[n]; n < 0 is tensor ~n."""

Row = tuple[Any, ...]
"""A tag, then its fields. What they are depends on the tag."""

NOTHING: Row = ("const", None)  # takes the place of a row that is not to be built

# The tables of an nn.Module, under the names that a ModuleState gives them.
PARAMETERS, BUFFERS, CHILDREN, NON_PERSISTENT = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"
MEMBER_TABLES = (PARAMETERS, BUFFERS, CHILDREN)

# Each node has a copy of its own of these, most of them equal, so they are stored by content and copied on load.
STACK_KEYS = frozenset(
    ("nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "fwd_source_fn_stack", "from_node")
)

# The required features. The first release knows none of the tags that have one.
COMPILER_VALUES, NATIVE, COMPILED_PROGRAMS = "compiler_values", "native", "compiled_programs"
RANK_PINS, DUNDER_DATA, TUPLE_SUBCLASSES = "rank_pins", "dunder_data", "tuple_subclasses"

KERNELS = "program_kernels"  # the kind of the native code that a compiled program holds

CONSTANT_KINDS = {int: "int", float: "float", bool: "bool", bytes: "bytes", str: "str", type(None): "none"}
_ANY = "any"
_GROUPS = {
    "class": "name|description",
    "callable": "name|operator|description|partial|method|closure|module|graph_module|new|record"
    "|instance|registered|reduced",
    "shell": "module|graph_module",
    "mapping": "dict|ordered_dict",
    "any_tensor": "tensor|sparse|quantized|wrapper|cast|nested|jagged|mkldnn|batched|tracked|uninitialized|external"
    "|dtensor|functional",
}


class Field(Generic[T]):
    position: int  # in the row, whose tag is at 0

    def __get__(self, view: "RowView", owner: type) -> T:
        return view.row[self.position]


class Plain(Field[T]):
    """A field that holds a number or text itself. A row has only such fields, or none."""

    def __init__(self, *types: type[T]) -> None:
        self.types = types


class Effort(enum.Enum):
    """What building a value does with an operand, beyond keeping it."""

    COPIED = enum.auto()  # its own items are read, and not what they hold
    HASHED = enum.auto()  # in full, with each shared part as often as it occurs
    VISITED = enum.auto()  # likewise, by Python code or into a copy
    COMPARED = enum.auto()  # likewise, and with each of the others
    CALLED = enum.auto()  # likewise, and torch is called for each part
    PARSED = enum.auto()  # likewise, and its text is compiled


class Operands(Field[T]):
    def __init__(self, kinds: str = _ANY, effort: Effort | None = None) -> None:
        self.kinds, self.effort = kinds, effort

    def efforts(self) -> list[tuple[Effort, slice]]:
        """Each with the part of the row to which it applies."""
        return [(self.effort, slice(self.position, self.position + 1))] if self.effort else []


class One(Operands[Operand]):
    """One operand."""


class Index(Operands[int]):
    """One operand, whose kinds rule out a string and None."""


class Maybe(Operands[Operand]):
    """A last operand, which may be absent."""

    def __get__(self, view: "RowView", owner: type) -> Operand:
        return view.row[self.position] if self.position < len(view.row) else None


class Rest(Operands[tuple[Operand, ...]]):
    """All further operands."""

    def __get__(self, view: "RowView", owner: type) -> tuple[Operand, ...]:
        return view.row[self.position :]

    def efforts(self) -> list[tuple[Effort, slice]]:
        return [(self.effort, slice(self.position, None))] if self.effort else []


class Pairs(Operands[dict[Operand, Operand]]):
    """All further operands, as keys and values in turn. The keys are hashed, and `effort` is that of the values."""

    def __get__(self, view: "RowView", owner: type) -> dict[Operand, Operand]:
        return dict(zip(view.row[self.position :: 2], view.row[self.position + 1 :: 2], strict=True))

    def efforts(self) -> list[tuple[Effort, slice]]:
        of_values = [(self.effort, slice(self.position + 1, None, 2))] if self.effort else []
        return [(Effort.HASHED, slice(self.position, None, 2)), *of_values]


class InArguments(enum.Enum):
    """Whether a value may be an argument of a node. FX prints arguments into code with repr()."""

    REFUSED = enum.auto()
    LEAF = enum.auto()
    CONTAINER = enum.auto()
    OPAQUE = enum.auto()  # a container in which FX does not look for nodes


VIEWS: dict[str, type["RowView"]] = {}


class RowView:
    """A class with a tag describes that tag. One without holds what several have in common."""

    tag: ClassVar[str]
    tags: ClassVar[frozenset[str]] = frozenset()  # its own, and those of its subclasses
    fields: ClassVar[tuple[Field[Any], ...]] = ()
    in_arguments: ClassVar[InArguments] = InArguments.REFUSED
    printed_with: ClassVar[str | None] = None  # the global name that its repr() uses
    structure_only: ClassVar[bool] = False  # metadata may not hold it
    feature: ClassVar[str | None] = None  # listed in the header, so that an older reader refuses by that name
    cost: ClassVar[int] = 0  # what building one takes beyond a tuple: microseconds, or 128 bytes each if that is more

    def __init__(self, row: Row) -> None:
        self.row = row

    @classmethod
    def position_of(cls, field: str) -> int:
        """For a loop over many rows, which cannot afford a view of each."""
        return inspect.getattr_static(cls, field).position

    def __init_subclass__(cls, tag: str | None = None) -> None:
        own = [field for field in vars(cls).values() if isinstance(field, Field)]
        for position, field in enumerate(own, 1 + len(cls.fields)):
            field.position = position
        cls.fields = (*cls.fields, *own)
        cls.tags = frozenset()
        if tag is not None:
            cls.tag = tag
            VIEWS[tag] = cls
            for family in cls.__mro__:
                if issubclass(family, RowView):
                    family.tags |= {tag}


class Leaf(RowView):
    in_arguments = InArguments.LEAF


# Constants


class Const(Leaf, tag="const"):
    value: Plain[object] = Plain(*CONSTANT_KINDS)


class BigInt(Leaf, tag="big_int"):
    digits = Plain(bytes)


class EllipsisValue(Leaf, tag="ellipsis"):
    printed_with = "Ellipsis"


class Complex(Leaf, tag="complex"):
    printed_with = "complex"
    real = Index("float")
    imaginary = Index("float")


class ByteArray(Leaf, tag="bytearray"):
    data = Index("bytes", Effort.VISITED)


class TorchConstant(Leaf):
    name = Plain(str)


class Dtype(TorchConstant, tag="dtype"): ...


class TensorLayout(TorchConstant, tag="layout"): ...


class MemoryFormat(TorchConstant, tag="memory_format"): ...


class QScheme(TorchConstant, tag="qscheme"): ...


class Device(TorchConstant, tag="device"):
    printed_with = "device"


class NumpyScalar(Leaf, tag="numpy_scalar"):
    cost = 3
    dtype = One("str")
    data = Index("bytes")


class NumpyArray(RowView, tag="numpy_array"):
    cost = 5
    dtype = One("str")
    data = Index("bytes", Effort.VISITED)
    shape = Index("tuple", Effort.VISITED)


class NumpyView(RowView, tag="numpy_view"):
    feature = COMPILER_VALUES
    cost = 10
    memory = Index("numpy_array")
    dtype = One("str")
    shape = Index("tuple", Effort.VISITED)
    strides = Index("tuple", Effort.VISITED)  # in bytes, like the offset
    offset = Index("int")
    is_writeable = Index("bool")


class Generator(RowView, tag="generator"):
    cost = 10
    device = Index("device")
    state = Index("bytes", Effort.VISITED)


# Names


class Named(RowView):
    module = Plain(str)
    path = Plain(str)

    @property
    def dotted(self) -> str:
        return f"{self.module}.{self.path}"


class Name(Named, Leaf, tag="name"):
    cost = 20


class Description(Named, tag="description"):
    """A function or class that cannot be imported."""

    cost = 5


class Operator(Leaf, tag="operator"):
    cost = 20
    name = Plain(str)  # below torch.ops


# Containers


class Sequence(RowView):
    """The family of the tags that keep their items in order, and nothing else."""

    items: Rest


class Tuple(Sequence, tag="tuple"):
    in_arguments = InArguments.CONTAINER
    items = Rest()


class List(Sequence, tag="list"):
    in_arguments = InArguments.OPAQUE
    items = Rest()


class FixedList(Sequence, tag="fixed_list"):
    in_arguments = InArguments.CONTAINER
    items = Rest()


class Size(Sequence, tag="size"):
    in_arguments = InArguments.CONTAINER
    items = Rest("int|symbolic")


class AnySet(RowView):
    in_arguments = InArguments.OPAQUE
    items = Rest(effort=Effort.HASHED)


class Set(AnySet, tag="set"): ...


class FrozenSet(AnySet, tag="frozenset"): ...


class Mapping(RowView):
    pairs = Pairs()


class Dict(Mapping, tag="dict"):
    in_arguments = InArguments.OPAQUE


class OrderedDict(Mapping, tag="ordered_dict"): ...


class FixedDict(Mapping, tag="fixed_dict"):
    in_arguments = InArguments.CONTAINER


class DefaultDict(RowView, tag="default_dict"):
    factory = One("callable|none")
    pairs = Pairs()


class Deque(RowView, tag="deque"):
    cost = 5
    greatest_length = One("int|none")
    items = Rest()


class Slice(RowView, tag="slice"):
    in_arguments = InArguments.CONTAINER
    printed_with = "slice"
    start = One()
    stop = One()
    step = One()


class Range(Leaf, tag="range"):
    printed_with = "range"
    start = Index("int|big_int", Effort.VISITED)
    stop = Index("int|big_int", Effort.VISITED)
    step = Index("int|big_int", Effort.VISITED)


# Objects


class Instance(RowView):
    """The family of the tags that start with a class."""

    cls = Index("class")


class EnumMember(Instance, Leaf, tag="enum"):
    cost = 3
    key = One("str|int|big_int", Effort.VISITED)  # a member's name, or the value of combined flags


class NamedTupleValue(Instance, tag="named_tuple"):
    in_arguments = InArguments.CONTAINER
    items = Rest()


class TupleSubclass(Instance, tag="tuple_subclass"):
    feature = TUPLE_SUBCLASSES
    cost = 4
    attributes = One("fixed_dict|none", Effort.COPIED)
    items = Rest()


class Record(Instance, tag="record"):
    in_arguments = InArguments.OPAQUE
    cost = 4
    pairs = Pairs()


class New(Instance, tag="new"):
    structure_only = True
    cost = 3


class WholeInstance(Instance, tag="instance"):
    """A `new` and its `state` in one row, for metadata, where a row that fails must leave nothing half made."""

    feature = COMPILER_VALUES
    cost = 7
    state = One(effort=Effort.COPIED)


class Registered(RowView, tag="registered"):
    feature = COMPILER_VALUES
    cost = 10
    class_name = One("str")
    values = One(effort=Effort.VISITED)


class Reduced(RowView, tag="reduced"):
    feature = COMPILER_VALUES
    cost = 20
    function = Index("name")
    args = Index("tuple", Effort.VISITED)
    state = One(effort=Effort.COPIED)
    items = Index("tuple", Effort.COPIED)
    pairs = Index("tuple", Effort.VISITED)


class Printed(Leaf, tag="printed"):
    """An argument of a node that its own class writes into the code."""

    feature = COMPILER_VALUES
    structure_only = True
    cost = 50
    value = Index("new|registered|reduced")


class Bound(RowView):
    function = Index("callable")


class Partial(Bound, tag="partial"):
    cost = 3
    args = Index("tuple", Effort.COPIED)
    keywords = Index("dict", Effort.COPIED)


class Method(Bound, tag="method"):
    owner = One()


class Closure(RowView, tag="closure"):
    kind = One("str")
    subject = One("shell|set|str|none")


class WeakReference(RowView, tag="weak_reference"):
    referent = One()


class TreeSpec(RowView, tag="tree_spec"):
    cost = 4
    type = One("str|class|none")
    context = One()
    children = Rest("tree_spec")


class Tree(RowView, tag="tree"):
    cost = 10
    spec = Index("tree_spec", Effort.VISITED)
    items = Rest()


class ScriptObject(RowView, tag="script_object"):
    cost = 200
    class_name = One("str")
    state = One(effort=Effort.VISITED)


class FakeObject(RowView, tag="fake_object"):
    feature = COMPILER_VALUES
    cost = 500
    class_name = One("str")
    real = One(effort=Effort.VISITED)
    stand_in = One("new|instance|record|registered|reduced|none")


class FunctionSchema(RowView, tag="schema"):
    feature = COMPILER_VALUES
    cost = 50
    text = One("str", Effort.PARSED)
    is_higher_order = Index("bool")
    tree_spec = One("tree_spec|none")


# Targets that have no name


class MadeTarget(RowView, tag="made_target"):
    feature = COMPILER_VALUES
    cost = 200
    kind = One("str")
    parts = Rest("str|int|tuple|dict", Effort.COPIED)


class Native(RowView, tag="native"):
    """Compiled code, which lies in a frame of its own."""

    feature = NATIVE
    structure_only = True
    frame = One("str")
    kind = One("str")
    built_for = Index("fixed_dict", Effort.COPIED)


class CompiledRegion(RowView, tag="compiled_region"):
    feature = NATIVE
    structure_only = True
    code = Index("native")
    is_wrapped = Index("bool")


class CompiledProgram(RowView, tag="compiled_program"):
    feature = COMPILED_PROGRAMS
    structure_only = True
    cost = 50
    program = Index("program")
    kernels = Rest("native")


# Ranks


class AnyGroup(RowView):
    feature = COMPILER_VALUES
    cost = 50
    name = One("str")
    description = One("str")
    ranks = Index("tuple", Effort.VISITED)


class Group(AnyGroup, tag="group"): ...


class GroupName(AnyGroup, Leaf, tag="group_name"): ...


class Mesh(RowView, tag="mesh"):
    feature = COMPILER_VALUES
    cost = 1000
    device_type = One("str")
    ranks = Index("tuple", Effort.PARSED)
    root = One("mesh|none")
    view = Index("tuple", Effort.PARSED)  # sizes and strides, names, and groups: each for every dimension
    flattened = Rest("tuple", Effort.PARSED)  # the same for each mesh that flattens some of its dimensions


class Placement(Leaf, tag="placement"):
    feature = COMPILER_VALUES
    cost = 20
    kind = One("str")
    parts = Rest("str|int|float|none|size|tuple|symbolic|tensor", Effort.COPIED)


# Annotations


class GenericAlias(RowView, tag="generic"):
    cost = 20
    origin = Index("class")
    arguments = Rest(effort=Effort.COMPARED)


class Union(RowView, tag="union"):
    cost = 20
    members = Rest(effort=Effort.COMPARED)


class ForwardReference(RowView, tag="forward_reference"):
    cost = 20
    text = One("str", Effort.PARSED)


class TensorType(RowView, tag="tensor_type"):
    sizes = Rest("int|none")


# Symbols


class FakeMode(RowView, tag="fake_mode"): ...


class ShapeEnv(RowView, tag="shape_env"): ...


class Symbolic(Leaf, tag="symbolic"):
    number = Plain(int)  # in symbolic_numbers


class Expression(RowView, tag="expression"):
    expression = Plain(int)  # in expressions


class ValueRange(RowView, tag="value_range"):
    cost = 50
    lower = Index("expression")
    upper = Index("expression")


# Tensors that are not one strided view


class BuiltTensor(RowView):
    cost = 50


class Sparse(BuiltTensor, tag="sparse"):
    flags = Index("int")
    layout = Index("layout")
    shape = Index("tuple", Effort.VISITED)
    is_coalesced = Index("bool")
    first_part = Index("tensor")
    second_part = Index("tensor")
    third_part = Maybe("tensor")

    @property
    def values(self) -> Operand:
        """The parts before it are indices."""
        return self.second_part if self.third_part is None else self.third_part


class Quantized(BuiltTensor, tag="quantized"):
    flags = Index("int")
    dtype = Index("dtype")
    shape = Index("tuple", Effort.VISITED)
    stride = Index("tuple", Effort.VISITED)
    offset = Index("int")
    storage = Index("tensor")
    scale = Index("float|tensor")
    zero_point = Index("int|tensor")
    axis = Maybe("int")


class Wrapper(BuiltTensor, tag="wrapper"):
    flags = Index("int")
    cls = Index("class")
    inner = Index("dict", Effort.COPIED)
    context = One()
    shape = Index("tuple", Effort.VISITED)
    stride = Index("tuple", Effort.VISITED)


class Cast(BuiltTensor, tag="cast"):
    flags = Index("int")
    cls = Index("class")
    tensor = Index("tensor")


class Nested(BuiltTensor, tag="nested"):
    flags = Index("int")
    buffer = Index("tensor")
    shapes = Index("list", Effort.VISITED)
    strides = Index("list", Effort.VISITED)
    offsets = Index("list", Effort.VISITED)


class Jagged(BuiltTensor, tag="jagged"):
    cost = 500
    flags = Index("int")
    values = Index("tensor")
    offsets = Index("tensor")
    lengths = One("tensor|none")
    ragged_dimension = Index("int")
    cached_lengths = Index("dict", Effort.VISITED)


class Mkldnn(BuiltTensor, tag="mkldnn"):
    flags = Index("int")
    tensor = Index("tensor")


class Batched(BuiltTensor, tag="batched"):
    tensor = Index("any_tensor")
    dimension = Index("int")
    level = Index("int")


class Tracked(BuiltTensor, tag="tracked"):
    flags = Index("int")
    tensor = Index("any_tensor")


class Functional(BuiltTensor, tag="functional"):
    feature = COMPILER_VALUES
    flags = Index("int")
    tensor = Index("any_tensor")


class DTensor(BuiltTensor, tag="dtensor"):
    feature = COMPILER_VALUES
    cost = 200
    flags = Index("int")
    local = Index("any_tensor")
    mesh = Index("mesh|fake_object")
    placements = Index("tuple", Effort.VISITED)
    shape = Index("tuple|size", Effort.VISITED)
    stride = Index("tuple", Effort.VISITED)
    shard_order = One("tuple|none", Effort.VISITED)
    coordinate = One("tuple|none", Effort.VISITED)  # of the rank whose part the local tensor is


class Uninitialized(BuiltTensor, tag="uninitialized"):
    is_parameter = Index("bool")
    requires_grad = Index("bool")
    device = Index("device")
    dtype = Index("dtype")


class External(BuiltTensor, tag="external"):
    key = One("str")
    shape = Index("tuple", Effort.VISITED)
    dtype = Index("dtype")
    device = Index("device")
    flags = Index("int")


# Graphs and modules


class GraphValue(RowView, tag="graph"):
    structure_only = True
    graph = Plain(int)  # in graphs


class Node(RowView, tag="node"):
    graph = Plain(int)
    position = Plain(int)


class Input(Leaf, tag="input"):
    slot = Plain(int)  # which of a node's distinct inputs


class Codegen(RowView, tag="codegen"):
    PART_COUNTS: ClassVar[dict[Operand, int]] = {"boxed": 0, "pytree": 3, "export": 7}
    kind = One("str")
    parts = Rest(effort=Effort.COPIED)  # argument names, in spec, out spec; leaf names, two shuffling graphs, root

    @property
    def in_spec(self) -> Operand:
        return self.parts[1]

    @property
    def name_lists(self) -> tuple[Operand, ...]:
        """Those of the arguments and, for "export", of the leaves."""
        return self.parts[:1] + self.parts[3:4]


class Triton(Leaf, tag="triton"):
    structure_only = True
    kind = One("str")
    content = Index("name|fixed_dict", Effort.COPIED)


class NodeSource(RowView, tag="node_source"):
    cost = 3
    pass_name = One("str")
    actions = One("str", Effort.VISITED)
    name = One("str|none")
    target = One("str|none")
    graph = One("int|none")
    earlier = Rest("node_source")


class Shell(Instance):
    """An empty module, which a ModuleState fills."""

    structure_only = True


class Module(Shell, tag="module"):
    cost = 16


class GraphModule(Shell, tag="graph_module"):
    cost = 100
    class_name = One("str")


class HookId(RowView, tag="hook_id"):
    number = Plain(int)


class HookHandle(RowView, tag="hook_handle"):
    cost = 5
    id = Index("hook_id")
    table = One("ordered_dict|none")
    flag_tables = Rest("ordered_dict|none")


class Guards(RowView, tag="guards"):
    structure_only = True
    cost = 100
    training = Index("bool")
    checks = Rest("str", Effort.PARSED)  # an expression and its message in turn


class Program(RowView, tag="program"):
    structure_only = True
    cost = 50
    graph_module = Index("graph_module")
    signature = Index("record", Effort.VISITED)
    state_dict = Index("mapping")
    range_constraints = Index("dict")
    module_call_graph = Index("list", Effort.VISITED)
    example_inputs = One("tuple|none", Effort.VISITED)
    constants = Index("mapping", Effort.VISITED)
    verifiers = Index("list", Effort.VISITED)
    guards = Index("list", Effort.PARSED)


# Statements


class Statement(RowView):
    """It changes its first operand, which lets an object be part of a cycle. Each comes at most once for an object."""

    subject: Index


class State(Statement, tag="state"):
    structure_only = True
    cost = 4
    subject = Index("new")
    state = One(effort=Effort.COPIED)


class Attributes(Statement, tag="attributes"):
    subject = Index("ordered_dict|any_tensor")
    attributes = Index("fixed_dict", Effort.COPIED)


class SetAttributes(Statement, tag="set_attributes"):
    """Like `attributes`, for values whose making gives them attributes that these may replace."""

    feature = COMPILER_VALUES
    subject = Index("partial|wrapper|program")
    attributes = Index("fixed_dict", Effort.COPIED)


class RaggedSize(Statement, tag="ragged_size"):
    """The symbol that the jagged tensors with these fake offsets or lengths have for a size."""

    feature = COMPILER_VALUES
    subject = Index("tensor")
    size = Index("symbolic")


class MetaState(Statement, tag="meta_state"):
    feature = COMPILER_VALUES
    structure_only = True
    cost = 10
    subject = Index("graph|graph_module")
    entries = Rest("tuple", Effort.COPIED)  # a node's position, or None for the module; a key; a value


class RankPin(Statement, tag="rank_pin"):
    """Of a graph in which tracing fixed one rank's coordinate."""

    feature = RANK_PINS
    structure_only = True
    cost = 50
    subject = Index("graph")
    rank = Index("int")
    node = One("str")
    groups = Rest("tuple", Effort.PARSED)  # a name, a description and ranks


class TensorHooks(Statement, tag="tensor_hooks"):
    subject = Index("any_tensor")
    on_gradient = Index("tuple", Effort.CALLED)
    after_accumulation = Index("tuple", Effort.CALLED)


class GradientDtype(Statement, tag="grad_dtype"):
    """Of a leaf whose gradients have another dtype than it has. None allows any."""

    feature = COMPILER_VALUES
    subject = Index("any_tensor")
    dtype = One("str|none")


class Parametrized(Statement, tag="parametrized"):
    structure_only = True
    cost = 100
    subject = Index("shell")
    names = Rest("str", Effort.PARSED)


class ModuleState(Statement, tag="module_state"):
    structure_only = True
    subject = Index("shell")
    graph = One("graph|none")
    attributes = Index("fixed_dict|tuple", Effort.COPIED)  # a tuple holds the result of its own __getstate__
    tables = Pairs("str|mapping|set", Effort.COPIED)  # by name: the tables of members and hooks that are not empty


class Signature(NamedTuple):
    kinds: tuple[frozenset[str] | None, ...]  # None for any. The last also holds for further operands.
    least: int
    most: float
    step: int  # 2 where the further operands come in pairs


def _kinds(text: str) -> Iterator[str]:
    for word in text.split("|"):
        yield from _GROUPS.get(word, word).split("|")


def _signature(fields: list[Operands[Any]]) -> Signature:
    kinds = tuple(None if field.kinds == _ANY else frozenset(_kinds(field.kinds)) for field in fields)
    last = fields[-1]
    least = len(fields) - 1 if isinstance(last, Maybe | Rest | Pairs) else len(fields)
    most = math.inf if isinstance(last, Rest | Pairs) else len(fields)
    return Signature(kinds, least, most, 2 if isinstance(last, Pairs) else 1)


def tags_of(*families: type[RowView]) -> frozenset[str]:
    return frozenset().union(*(family.tags for family in families))


OPERAND_FIELDS = {tag: [field for field in view.fields if isinstance(field, Operands)] for tag, view in VIEWS.items()}
COMPOSITE_TAGS = {tag: _signature(fields) for tag, fields in OPERAND_FIELDS.items() if fields}
LITERAL_TAGS = {
    tag: tuple(field.types for field in view.fields if isinstance(field, Plain))
    for tag, view in VIEWS.items()
    if tag not in COMPOSITE_TAGS
}
# The others take any number of operands of any kind.
TYPED_TAGS = frozenset(tag for tag, signature in COMPOSITE_TAGS.items() if signature[:2] != ((None,), 0))
STATEMENTS = tags_of(Statement)
STRUCTURE_ONLY = frozenset(tag for tag, view in VIEWS.items() if view.structure_only)
FEATURES = {tag: view.feature for tag, view in VIEWS.items() if view.feature}
