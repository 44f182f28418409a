"""Constants, containers, users' types, annotations and signatures."""

import collections
import dataclasses
import enum
import functools
import math
import operator
import struct
import threading
import types
import typing
from typing import Any, List, Literal, NamedTuple, Optional, Union  # noqa: UP035

import numpy as np
import pytest
import torch
from torch import fx
from torch.fx.tensor_type import Dyn, TensorType
from torch.nn.attention import SDPBackend

import graphpickle as gp
from tests.support.round_trips import TRUSTED, assert_runs_the_same, holding, returning, round_trip


class Colour(enum.Enum):
    RED = 1


class Level(enum.IntEnum):
    HIGH = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int


@dataclasses.dataclass
class Box:
    content: Any


class Config:
    def __init__(self):
        self.depth, self.itself = 3, self


class Slotted:
    __slots__ = ("depth",)


class Text(str):
    pass


(QUIET_NAN,) = struct.unpack("<d", struct.pack("<Q", 0xFFF8000000000123))
CONSTANTS = [
    *(None, True, False, 0, 1, 1.0, 0.0, -0.0, math.inf, QUIET_NAN, 5e-324, -(2**63), 2**63, -(10**40), ...),
    *(1j, complex(-0.0, math.inf), "", 'it\'s "so"\n', "\udc80é", b"\x00\xff", range(1, 9, 2), slice(None, -1, 2)),
    *(torch.bfloat16, torch.device("cpu"), torch.device("cuda", 1), torch.sparse_csr, torch.channels_last),
    *(torch.per_tensor_affine, (), (1, [2.0, {"k": (True,)}]), {1: 2, (3, 4): None}, {3, "a"}, frozenset({1})),
    *(Colour.RED, Level.HIGH, Pair(1, [2]), torch.ops.aten.add.Tensor, bytearray(b"ab")),
]


@pytest.mark.parametrize("constant", CONSTANTS, ids=lambda value: type(value).__name__)
def test_constants_in_arguments(constant):
    try:
        gm = returning(constant)
    except SyntaxError:
        pytest.skip("this torch cannot print the constant into a GraphModule's code")
    round_trip(gm, trusted=TRUSTED)


def test_equal_constants_of_different_types_stay_apart():
    alike = [1, True, 1.0, 1 + 0j, 0.0, -0.0, 0, False, "1", b"1", (1,), (True,), [1], [1.0]]
    graph = fx.Graph()
    graph.output([graph.call_function(operator.is_, (constant, None)) for constant in alike])
    loaded = round_trip(fx.GraphModule({}, graph))
    assert [repr(node.args[0]) for node in loaded.graph.nodes][:-1] == [repr(constant) for constant in alike]
    assert struct.pack("<d", gp.loads(gp.dumps(QUIET_NAN))) == struct.pack("<d", QUIET_NAN)


def other_values():
    slotted = Slotted()
    slotted.depth = 2
    return [
        *(collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), collections.deque([1], maxlen=3)),
        *(
            torch.Size([2, 3]),
            torch.ones(3).max(0),
            Access.READ | Access.WRITE,
            SDPBackend.MATH,
            Frozen(2),
            Box(Box([1])),
        ),
        *(Config(), slotted, types.SimpleNamespace(a=1), np.float32(1.5), np.arange(6).reshape(2, 3), torch.relu, Box),
        functools.partial(torch.add, alpha=2),
    ]


@pytest.mark.parametrize("value", other_values(), ids=lambda value: type(value).__name__)
def test_other_values_as_attributes(value):
    assert type(round_trip(holding(value=value), trusted=TRUSTED).value) is type(value)


def test_a_generator_goes_on_where_it_was():
    generator = torch.Generator().manual_seed(3)
    torch.rand(5, generator=generator)
    assert torch.equal(torch.rand(3, generator=gp.loads(gp.dumps(generator))), torch.rand(3, generator=generator))


def test_what_was_shared_is_shared_and_no_more():
    shared, gm = [1], holding()
    a, b, c, first, second, graph = gp.loads(gp.dumps((shared, shared, [1], gm, gm, gm.graph)))
    assert a is b and a is not c and first is second and graph is first.graph


def cyclic():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "path", "cause"),
    [
        ({"f": [1, lambda: 0]}, "root['f'][1]", "a lambda has no importable name"),
        (holding(lock=threading.Lock()), "root.lock", "cannot be rebuilt"),
        (Box(Text("a")), "root.content", "cannot be rebuilt"),
        (cyclic(), "root[0]", "contains itself"),
        (np.array(["a"]), "root", "NumPy values of dtype"),
        (functools.reduce(lambda inner, _: [inner], range(200), 0), "root" + "[0]" * 91, "nested over"),
        (next(iter(holding().graph.nodes)), "root", "ignore_raw_node"),
    ],
    ids=["lambda", "lock", "subclass", "cycle", "strings", "deep", "node"],
)
def test_refusals_give_the_path_and_a_remedy(value, path, cause):
    with pytest.raises(gp.UnsupportedValueError, match=cause) as raised:
        gp.dumps(value)
    assert raised.value.path == gp.GraphPickler.debug_dumps(value) == path


def test_a_refusal_inside_a_graph_names_the_node():
    inner = fx.symbolic_trace(lambda x: torch.add(x, 1))
    node = next(node for node in inner.graph.nodes if node.name == "add")
    node.args = (node.args[0], 1, lambda: 0)
    assert gp.debug_dumps(holding(encoder=inner)) == "root.encoder.graph['add'].args[2]"
    assert gp.debug_dumps(holding()) is None


def test_nodes_inside_slices_and_containers():
    def fn(x, pair):
        n = x.shape[0] - 1
        return {"cut": x[1:n, :: n - 1], "both": Pair(torch.cat([x, x, pair.left]), x * x), "box": Box(pair.right)}

    assert_runs_the_same(fx.symbolic_trace(fn), (torch.randn(4, 4), Pair(torch.ones(1, 4), 2)), trusted=TRUSTED)


def test_a_node_is_found_before_or_after_its_graph():
    gm = holding()
    node = next(iter(gm.graph.nodes))
    before, loaded, after = round_trip((node, gm, node))
    assert before is after is next(iter(loaded.graph.nodes))
    assert gp.loads(gp.dumps([node], gp.Options(ignore_raw_node=True))) == [None]


ANNOTATIONS = [
    *(int, torch.Tensor, type(None), Any, "torch.Tensor", Pair, list[int], List[int], List, tuple[()], int | None),  # noqa: UP006
    *(Optional[torch.Tensor], Union[int, str], tuple[int, ...], dict[str, list[Pair]], Optional["Pair"]),  # noqa: UP007, UP045
    *(typing.Callable[[int], float], typing.Sequence[int], collections.abc.Sequence[int], Literal["a b", 1]),
    *(
        tuple[torch.Tensor, int],
        list[int] | None,
        TensorType((1, Dyn)),
    ),
]


@pytest.mark.parametrize("annotation", ANNOTATIONS, ids=str)
def test_annotations(annotation):
    graph = fx.Graph()
    graph.output(graph.placeholder("x", annotation), annotation)
    loaded = round_trip(graph, trusted=TRUSTED)
    assert [node.type for node in loaded.nodes] == [annotation] * 2


def test_star_arguments_defaults_and_awkward_parameter_names():
    def fn(input, device, scale=2.5, mode="a:b", *rest, **options):
        return input.to(device) * scale + rest[0] + options["extra"]

    loaded = round_trip(fx.symbolic_trace(fn))
    assert loaded(torch.ones(1), "cpu", 2, "m", 3, extra=4) == 9


def test_a_bare_graph_with_paths_and_no_output():
    graph = fx.Graph()
    graph.call_module("layer-1.0", (graph.get_attr("w"),))
    assert str(round_trip(graph)) == str(graph)


def test_graphs_that_hold_code_or_are_broken_are_refused():
    transformed, dangling, disordered = holding(), holding(), fx.symbolic_trace(lambda x: x.sin().cos())
    transformed.graph.on_generate_code(lambda _: lambda body: body)
    with dangling.graph.inserting_before():
        dangling.graph.create_node("get_attr", "absent")
    _, sin, cos, _ = disordered.graph.nodes
    sin.prepend(cos)
    for gm, cause in (
        (transformed, "on_generate_code"),
        (dangling, "declares no 'absent'"),
        (disordered, "earlier node"),
    ):
        with pytest.raises(gp.UnsupportedValueError, match=cause):
            gp.dumps(gm)


def test_the_boxed_calling_convention():
    gm = fx.symbolic_trace(lambda x, y: x + y)
    gm.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    gm.recompile()
    inputs = [1, 2]
    assert (round_trip(gm)(inputs), inputs) == (3, [])
