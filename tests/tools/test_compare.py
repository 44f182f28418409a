"""`differences` finds every planted difference, and nothing else."""

import collections
import copy
import dataclasses
import functools
import math
import operator
import re
import struct
import threading
import typing

import numpy
import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphpickle.errors import UsageError
from graphpickle.tools.compare.alignment import align
from graphpickle.tools.compare.comparison import differences, node_kinds
from tests.inputs import hard_graphs
from tests.inputs.hard_graphs import CASES, Bounds, Holder, Scaled, shift_input, triple_output

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


def assert_found(a, b, path, *words):
    """The first line starts with the path, and the difference is seen from both sides."""
    lines = differences(a, b)
    assert lines and lines[0].startswith(path), lines
    assert all(word in lines[0] for word in words), lines
    assert differences(b, a)


def network():
    torch.manual_seed(0)
    return fx.symbolic_trace(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)))


def calling(*args, **kwargs):
    graph = fx.Graph()
    graph.output(graph.call_function(torch.add, (graph.placeholder("x"), *args), kwargs))
    return graph


def with_meta(**meta):
    graph = calling(1)
    next(iter(graph.nodes)).meta.update(meta)
    return graph


def exported(low=2, rows=4):
    torch.manual_seed(0)
    net = Holder(lambda m, x: m.layer(x) + m.table, layer=nn.Linear(3, 3))
    net.table = torch.ones(3)
    shapes = [{0: torch.export.Dim("rows", min=low, max=64)}]
    return torch.export.export(net, (torch.ones(rows, 3),), dynamic_shapes=shapes)


def without_process_counters(gm, inputs):
    """Two captures do differ in what torch counts: autograd nodes, checkpoints and files of generated code."""
    for module in gm.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            node.meta.pop("seq_nr", None)
            node.meta.pop("ac_graph_id", None)
            if node.meta.get("stack_trace"):
                node.meta["stack_trace"] = re.sub(r"<eval_with_key>\.\d+", "", node.meta["stack_trace"])
    return gm, inputs


def unbacked(env=None):
    return (env or ShapeEnv()).create_unbacked_symint()


def backed(*sizes):
    return FakeTensorMode(shape_env=ShapeEnv()).from_tensor(torch.empty(sizes), static_shapes=False).shape


# ---- no difference ----


@pytest.mark.parametrize("name", CASES)
def test_a_graph_built_twice_is_the_same(name):
    first, second = (without_process_counters(*CASES[name]()) for _ in range(2))
    assert differences(first, second) == []


def test_a_program_exported_twice_is_the_same_and_gains_no_guard():
    first, second = (exported() for _ in range(2))
    env = list(first.graph.nodes)[-2].meta["val"].fake_mode.shape_env
    guards = list(env.guards)
    assert differences(first, second) == []
    assert differences(first.module(), second.module()) == []
    assert differences(first, exported(rows=5))
    assert env.guards == guards


def test_a_program_decomposed_twice_is_the_same():
    first, second = (exported().run_decompositions() for _ in range(2))
    assert (
        differences(
            without_process_counters(first.graph_module, first), without_process_counters(second.graph_module, second)
        )
        == []
    )


def test_what_a_round_trip_changes_on_purpose_is_no_difference():
    gm = network()
    lazy = _LazyGraphModule(copy.deepcopy(gm), copy.deepcopy(gm.graph))
    lazy.meta["backend_id"] = "random"
    assert differences(gm, lazy) == []
    assert differences(gm, copy.deepcopy(gm)) == []
    assert not differences(
        with_meta(nn_module_stack={"1407": ("fc", nn.Linear)}, source=torch.relu, grapharg=object()),
        with_meta(source="torch.relu", nn_module_stack={"0": ("fc", "torch.nn.Linear")}),
    )
    size = unbacked()
    assert differences(size - size + 3, 3) == []
    leaf = torch.ones(3, requires_grad=True)
    view = (leaf * 1)[:]
    view._dynamo_static_input_type = "guarded"
    assert differences(view, leaf) == []


def test_layers_built_twice_are_the_same():
    def layers():
        torch.manual_seed(0)
        normed = nn.utils.spectral_norm(nn.Linear(2, 2))
        return nn.ModuleList([nn.LSTM(2, 2), nn.TransformerEncoderLayer(4, 2, 4), nn.LazyLinear(2), normed])

    assert differences(layers(), layers()) == []


def test_real_tensors_are_read_inside_a_fake_mode():
    a, b = torch.zeros(2), torch.ones(2)
    with FakeTensorMode():
        assert_found(a, b, "root", "0.0 != 1.0")


# ---- values ----

OTHER_NAN = struct.unpack("d", struct.pack("Q", 0x7FF8000000000001))[0]


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int


def scaler(factor):
    return lambda x: x * factor


UNEQUAL_VALUES = [
    (1, True),
    (1, 1.0),
    (0.0, -0.0),
    (math.nan, OTHER_NAN),
    (complex(1, 0.0), complex(1, -0.0)),
    ("a" * 500 + "b", "a" * 500 + "c"),
    ("a", b"a"),
    (None, ...),
    ([1], (1,)),
    ([1], [1, 2]),
    ((1, 2), torch.Size([1, 2])),
    ((1, 2), Bounds(1, 2)),
    ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
    ({1: 0}, {True: 0}),
    ({1, 2}, {1, 3}),
    (collections.defaultdict(list), collections.defaultdict(int)),
    (collections.deque([1]), collections.deque([2])),
    (slice(1, None), slice(1.0, None)),
    (range(3), range(4)),
    (torch.float16, torch.bfloat16),
    (torch.device("cuda"), torch.device("cuda:0")),
    (torch.ops.aten.add.Tensor, torch.ops.aten.add),
    (operator.add, operator.iadd),
    (nn.Linear, "torch.nn.Linear"),
    (list[int], list[float]),
    (typing.Literal[1], typing.Literal[True]),
    (numpy.float32(1), numpy.float32(2)),
    (numpy.zeros(2), -numpy.zeros(2)),
    (Slotted(1), Slotted(2)),
    (functools.partial(max, 1), functools.partial(max, 2)),
    (scaler(2), scaler(3)),
    (lambda x: x + 1, lambda x: x - 1),
    (torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)),
]


@pytest.mark.parametrize(("a", "b"), UNEQUAL_VALUES)
def test_values_differ_by_type_and_bits(a, b):
    assert_found({"key": a}, {"key": b}, "root['key']")
    assert differences(a, copy.deepcopy(a)) == []


def test_objects_that_hide_their_state_equal_only_themselves():
    lock = threading.Lock()
    assert differences(lock, lock) == []
    assert_found(lock, threading.Lock(), "root: ")


def test_cycles_and_deep_nesting():
    def nest(end):
        value = innermost = [end]
        for _ in range(5000):
            value = [value]
        innermost.append(value)
        return value

    assert differences(nest(1), nest(1)) == []
    assert differences(nest(1), nest(2)) == ["root" + "[0]" * 5001 + ": 1 != 2"]


def test_sharing_of_plain_objects():
    shared = [1]
    assert_found((shared, shared), ([1], [1]), "root[1]: is the same object as root[0] only in the first")


def test_lines_hold_no_control_characters():
    a, b = nn.Module(), nn.Module()
    a.add_module("red\x1b[31m\n", nn.ReLU())
    b.note = "\x1b[2J"
    lines = differences(a, b)
    assert len(lines) == 2 and all(line.isprintable() for line in lines)


# ---- graphs ----


def test_node_kinds():
    gm = fx.symbolic_trace(lambda x: torch.relu(x).sum() + 1)
    expected = [
        ("placeholder", "x"),
        ("call_function", "torch.relu"),
        ("call_method", "sum"),
        ("call_function", "operator.add"),
        ("output", "output"),
    ]
    assert node_kinds(gm) == node_kinds(gm.graph) == expected
    assert ("call_function", "torch.ops.aten.linear.default") in node_kinds(exported())
    with pytest.raises(UsageError, match="symbolic_trace"):
        node_kinds(nn.ReLU())


def test_the_path_leads_to_the_argument():
    a, b = (nn.ModuleDict({"encoder": fx.GraphModule({}, calling([0, value]))}) for value in (1, True))
    assert differences(a, b) == ["root.encoder.graph['add'].args[1][1]: 1 != True"]
    assert_found(calling(alpha=1), calling(alpha=2), "root['add'].kwargs['alpha']")
    assert_found(calling(1), calling(other=1), "root['add'].args")
    assert differences(list(calling([1], at={"a": 1}).nodes)[1].args[1], [1]) == []


@pytest.mark.parametrize(
    ("field", "value"), [("op", "call_method"), ("target", torch.sub), ("name", "other"), ("type", torch.Tensor)]
)
def test_node_fields(field, value):
    changed = calling(1)
    setattr(list(changed.nodes)[1], field, value)
    assert_found(calling(1), changed, f"root['add'].{field}: ")
    assert len(differences(calling(1), changed)) == 1


def test_operands_and_node_references():
    a, b = fx.symbolic_trace(lambda x, y: x - y), fx.symbolic_trace(lambda x, y: y - x)
    assert_found(a, b, "root.graph['sub'].args[0]: node 'x' != node 'y'")
    a, b = (CASES["node_references_in_meta"]()[0] for _ in range(2))
    _, first, _, last = b.graph.nodes
    first.meta["partner"] = last
    assert_found(a, b, "root.graph['sin'].meta['partner']")


def test_code_generators_and_subgraphs():
    a, b = (CASES["pytree_codegen"]()[0] for _ in range(2))
    b.graph._codegen.pytree_info.out_spec.context[0] = "total"
    assert_found(a, b, "root.graph.codegen.pytree_info.out_spec.context[0]")
    b.graph.set_codegen(fx.graph.CodeGen())
    assert_found(a, b, "root.graph.codegen")
    a, b = (CASES["cond_branches"]()[0] for _ in range(2))
    b.cond_false_0.graph.find_nodes(op="call_function", target=operator.mul)[0].update_arg(1, -3)
    assert_found(a, b, "root.cond_false_0.graph[", "-2 != -3")


def test_an_inserted_node_takes_two_lines():
    a, b = (CASES["deep_chain"]()[0] for _ in range(2))
    before, after = list(b.graph.nodes)[700:702]
    with b.graph.inserting_after(before):
        after.update_arg(0, b.graph.call_function(before.target, (before, 1)))
    inserted, user = differences(a, b)
    assert inserted.endswith("only in the second: call_function torch.ops.aten.add.Tensor")
    assert user.startswith(f"root.graph['{after.name}'].args[0]")


def test_renumbered_nodes_are_counted():
    def traced(*extra):
        def chain(x):
            for step in range(600):
                x = (x.sin() + step).cos()
                x = x + 1 if step in extra else x
            return x

        return fx.symbolic_trace(chain)

    lines = differences(traced(), traced(5, 400))
    assert sum("only in the second" in line for line in lines) == 2
    assert len(lines) == 14 and any("more like it" in line for line in lines)


@given(st.lists(st.integers(0, 3)), st.lists(st.integers(0, 3)))
def test_an_alignment_holds_every_index_once_and_in_order(a, b):
    pairs = align(a, b)
    assert [i for i, _ in pairs if i is not None] == list(range(len(a)))
    assert [j for _, j in pairs if j is not None] == list(range(len(b)))


# ---- modules ----


def reorder(table):
    first = next(iter(table))
    table[first] = table.pop(first)


MODULE_CHANGES = {
    "root.0.__class__": lambda m: setattr(m.get_submodule("0"), "__class__", nn.Bilinear),
    "root.1.eps": lambda m: setattr(m.get_submodule("1"), "eps", 1e-3),
    "root.1.training": lambda m: m.get_submodule("1").eval(),
    "root.extra": lambda m: setattr(m, "extra", 1),
    "root.unused": lambda m: m.add_module("unused", nn.ReLU()),
    "root: children are in another order": lambda m: reorder(m._modules),
    "root.0: parameters are in another order": lambda m: reorder(m.get_submodule("0")._parameters),
    "root.1: buffers are in another order": lambda m: reorder(m.get_submodule("1")._buffers),
    "root.1._non_persistent": lambda m: m.get_submodule("1")._non_persistent_buffers_set.add("running_var"),
    "root.2.bias.requires_grad": lambda m: m.get_submodule("2").bias.requires_grad_(False),
    "root.2.weight: is the same object as root.0.weight": lambda m: setattr(
        m.get_submodule("2"), "weight", m.get_submodule("0").weight
    ),
    "root._forward_hooks": lambda m: m.register_forward_hook(triple_output),
    "root.meta['custom']": lambda m: m.meta.update(custom=1),
}


@pytest.mark.parametrize("path", MODULE_CHANGES)
def test_module_changes(path):
    changed = network()
    MODULE_CHANGES[path](changed)
    assert_found(network(), changed, path)


def test_hooks_differ_by_function_and_flags():
    def hooked(hook, **flags):
        layer = nn.ReLU()
        layer.register_forward_pre_hook(hook, **flags)
        return layer

    assert differences(hooked(shift_input), hooked(shift_input)) == []
    assert_found(hooked(shift_input), hooked(triple_output), "root._forward_pre_hooks[0]", "shift_input")
    assert_found(hooked(shift_input), hooked(shift_input, with_kwargs=True), "root._forward_pre_hooks_with_kwargs")


def test_graph_module_subclasses_and_their_state():
    class Cached(fx.GraphModule):
        def __getstate__(self):
            return {name: value for name, value in vars(self).items() if name != "lock"}

    a, b = Cached({}, calling(1)), Cached({}, calling(1))
    a.lock = threading.Lock()
    assert differences(a, b) == []
    assert_found(a, fx.GraphModule({}, calling(1)), "root.__class__", "Cached")


def test_input_checks_of_an_exported_module():
    a, b = (CASES["dataclass_output"]()[0] for _ in range(2))
    b._guards_fn = hard_graphs.via_export_module(Holder(lambda m, x: x + 1), torch.ones(5))[0]._guards_fn
    assert_found(a, b, "root._guards_fn.forward")


def test_packed_weights():
    a, b = (CASES["quantized_modules"]()[0] for _ in range(2))
    b.conv.set_weight_bias(b.conv.weight(), b.conv.bias() + 1)
    assert_found(a, b, "root.conv._packed_params")


# ---- tensors ----


def quantized(value=1.0, scale=0.5, dtype=torch.qint8):
    return torch.quantize_per_tensor(torch.tensor([0.0, 0.0, 0.0, value]), scale, 0, dtype)


def per_channel(scale):
    return torch.quantize_per_channel(
        torch.zeros(2, 2), torch.tensor([1.0, scale]), torch.zeros(2).long(), 0, torch.qint8
    )


def nested(last, layout):
    return torch.nested.nested_tensor([torch.ones(1, 2), torch.full((2, 2), last)], layout=layout)


def tagged(tag):
    tensor = torch.ones(1)
    tensor.tag = tag
    return tensor


def freed():
    tensor = torch.ones(2)
    tensor.untyped_storage().resize_(0)
    return tensor


TENSOR_CHANGES = [
    (".__class__", lambda: torch.ones(1), lambda: nn.Parameter(torch.ones(1), requires_grad=False)),
    (".dtype", lambda: torch.ones(1), lambda: torch.ones(1).double()),
    (".shape", lambda: torch.ones(0, 2), lambda: torch.ones(0, 3)),
    (".stride()", lambda: torch.ones(2, 2), lambda: torch.ones(2, 2).T),
    (".storage_offset()", lambda: torch.ones(3)[:2], lambda: torch.ones(3)[1:]),
    (".device", lambda: torch.ones(1, device="meta"), lambda: torch.ones(1)),
    (".is_conj()", lambda: torch.ones(1).cfloat().conj(), lambda: torch.ones(1).cfloat()),
    (".is_neg()", lambda: torch.ones(1)._neg_view(), lambda: torch.ones(1)),
    (".layout", lambda: torch.eye(2).to_sparse(), lambda: torch.eye(2)),
    (".tag", lambda: tagged(1), lambda: tagged(2)),
    (": 1 of 1 elements differ, the first at []: 0.0 != -0.0", lambda: torch.tensor(0.0), lambda: torch.tensor(-0.0)),
    (": 1 of 1", lambda: torch.tensor([math.nan]).double(), lambda: torch.tensor([OTHER_NAN], dtype=torch.double)),
    (": 1 of 1", lambda: torch.zeros(1).expand(2**40), lambda: torch.ones(1).expand(2**40)),
    (": only the second has data", freed, lambda: torch.ones(2)),
    ("._values()", lambda: torch.eye(2).to_sparse(), lambda: (torch.eye(2) * 2).to_sparse()),
    (".is_coalesced()", lambda: torch.eye(2).to_sparse(), lambda: torch.eye(2).to_sparse()._coalesced_(False)),
    (".col_indices()", lambda: torch.eye(2).to_sparse_csr(), lambda: torch.eye(2).flip(0).to_sparse_csr()),
    (".values()", lambda: torch.eye(2).to_sparse_bsc((1, 1)), lambda: (torch.eye(2) * 2).to_sparse_bsc((1, 1))),
    (".q_scale()", quantized, lambda: quantized(2.0, 1.0)),
    (".q_per_channel_scales()", lambda: per_channel(1.0), lambda: per_channel(2.0)),
    (".unbind()[1]", lambda: nested(1.0, torch.strided), lambda: nested(2.0, torch.strided)),
    ("._values", lambda: nested(1.0, torch.jagged), lambda: nested(2.0, torch.jagged)),
    (": 2 of 4", lambda: torch.ones(1).untyped_storage(), lambda: torch.zeros(1).untyped_storage()),
    (".codes", lambda: Scaled(torch.ones(2), 0.5), lambda: Scaled(torch.zeros(2), 0.5)),
    (".__tensor_flatten__()[1]", lambda: Scaled(torch.ones(2), 0.5), lambda: Scaled(torch.ones(2), 0.25)),
]


@pytest.mark.parametrize(("step", "make", "make_changed"), TENSOR_CHANGES)
def test_tensor_changes(step, make, make_changed):
    assert differences(make(), make()) == []
    assert_found(make(), make_changed(), "root" + step)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_bit_of_every_dtype(dtype):
    def make(last):
        if dtype in QUANTIZED:
            return quantized(last, 1.0, dtype)
        raw = torch.zeros(4, dtype.itemsize, dtype=torch.uint8)
        raw[3, -1] = last
        return raw.view(dtype)

    assert differences(make(1), make(1)) == []
    assert_found(make(0), make(1), "root", "1 of ")


def test_shared_storages():
    def views(tied):
        pool = torch.zeros(4)
        return pool[:2], (pool if tied else pool.clone()).view(torch.int32)[2:]

    assert differences(views(True), views(True)) == []
    assert differences(views(True), views(False)) == ["root[1]: shares its storage with root[0] only in the first"]
    assert_found(views(False), views(True), "root[1]", "only in the second")


# ---- metadata and symbols ----


def test_metadata_can_be_passed_over():
    a, b = with_meta(custom={"stage": 1}), with_meta(custom={"stage": 2}, extra=None)
    assert differences(a, b) == [
        "root['x'].meta['custom']['stage']: 1 != 2",
        "root['x'].meta['extra']: only in the second: None",
    ]
    assert differences(a, b, meta=False) == []
    assert_found(with_meta(source=nn.Linear), with_meta(source="torch.nn.ReLU"), "root['x'].meta['source']")
    a, b = (with_meta(nn_module_stack={key: ("fc", nn.Linear)}) for key in ("fc", "other"))
    assert_found(a, b, "root['x'].meta['nn_module_stack']")
    a, b = (with_meta(from_node=[fx.traceback.NodeSource(None, name)]) for name in ("fuse", "split"))
    assert_found(a, b, "root['x'].meta['from_node'][0].pass_name")


def test_fake_tensors_keep_aliasing_and_base():
    def fakes(second):
        with FakeTensorMode():
            base = torch.empty(4)
            return base, second(base)

    assert differences(fakes(lambda t: t[:]), fakes(lambda t: t[:])) == []
    assert_found(fakes(lambda t: t[:]), fakes(torch.Tensor.detach), "root[1]._base")
    assert_found(fakes(torch.Tensor.detach), fakes(torch.clone), "root[1]: shares its storage")
    assert_found(fakes(torch.clone)[0], torch.empty(4), "root.__class__")


def test_symbols_differ_by_expression_hint_and_range():
    assert_found(backed(5)[0] // 2, backed(5)[0] % 3, "root: ", "//2")
    assert_found(backed(5)[0], backed(6)[0], "root.s", ".hint: 5 != 6")
    assert_found(backed(5)[0], 5, "root: ")
    assert_found(backed(5)[0] > 3, backed(5)[0] > 4, "root: ")
    assert_found(backed(5)[0] / 2, backed(5)[0] / 4, "root: ")
    bounded = unbacked()
    torch._check(bounded <= 9)
    assert_found(unbacked(), bounded, "root.u0.range")


def test_symbols_may_be_renamed_but_not_merged():
    def sizes(used, merge=False):
        env = ShapeEnv()
        first, second = [unbacked(env) for _ in range(used + 2)][-2:]
        second = first if merge else second
        return first, second, first - 2 * second, {second.node.expr: "bound here"}

    assert differences(sizes(0), sizes(9)) == []
    assert_found(sizes(0), sizes(0, merge=True), "root[1]")
    assert_found(sizes(0), (*sizes(9)[:3], {sympy.Symbol("u1", integer=True): "bound here"}), "root[3].keys()[0]")


PROGRAM_CHANGES = {
    "root.graph_signature.input_specs[0].target": lambda p: setattr(p.graph_signature.input_specs[0], "target", "w"),
    "root.range_constraints": lambda p: p.range_constraints.update(exported(low=3).range_constraints),
    "root.constants['table']": lambda p: p.constants["table"].zero_(),
    "root.state_dict['layer.bias']": lambda p: p.state_dict["layer.bias"].data.zero_(),
    "root.module_call_graph[0].signature.in_spec": lambda p: setattr(
        p.module_call_graph[0].signature, "in_spec", p.call_spec.out_spec
    ),
    "root.example_inputs[0][0]": lambda p: p.example_inputs[0][0].zero_(),
}


@pytest.mark.parametrize("path", PROGRAM_CHANGES)
def test_program_changes(path):
    original, changed = (exported() for _ in range(2))
    PROGRAM_CHANGES[path](changed)
    assert_found(original, changed, path)
