"""Payloads that once ran code, hung a load or took gigabytes."""

import collections
import functools
import sys

import pytest
import sympy
import torch
from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.graph import _ExportCodeGen, _PyTreeInfo
from torch.fx.passes.shape_prop import TensorMetadata
from torch.utils._pytree import GetAttrKey, tree_structure

import graphpickle as gp
from graphpickle._format.tables import ModuleMetadata
from tests.support.payloads import with_tables_changed, with_text_replaced
from tests.support.round_trips import holding

CODE = "__import__('sys').__dict__.update(graphpickle_marker=1)"
SWITCH = ("name", "torch._C", "_set_deterministic_algorithms")
NAMESPACE = ("name", "types", "SimpleNamespace")
LEAF = ("tree_spec", None, None)
TRUE, ZERO = ("const", True), ("const", 0)


@pytest.fixture(autouse=True)
def nothing_ran():
    yield
    assert not hasattr(sys, "graphpickle_marker") and not torch.are_deterministic_algorithms_enabled()


def adding(*trees, to=None, as_metadata=False):
    """A payload with these entries added. An operand that is a tuple is an entry; the same tuple is the same entry."""

    def change(tables):
        indices = {}

        def add(entry):
            if id(entry) not in indices:
                tables.values.append(tuple(add(part) if type(part) is tuple else part for part in entry))
                indices[id(entry)] = len(tables.values) - 1
            return indices[id(entry)]

        added = [add(tree) for tree in trees]
        if as_metadata:
            tables.module_metadata.append(ModuleMetadata(tables.root, ("added",), (added[-1],), False))
        else:
            tables.values.append(("list", tables.root, *added))
            tables.root = len(tables.values) - 1
            tables.end_structure()

    return with_tables_changed(gp.dumps(to), change)


def call(function, *args):
    return "tree", ("tree_spec", "named_tuple", function, *[LEAF] * len(args)), *args


def doubled(levels):
    return functools.reduce(lambda inner, _: ("tuple", inner, inner), range(levels), "a")


def fresh(*entry):
    return entry


def parametrized():
    return nn.utils.parametrize.register_parametrization(
        holding(marker=nn.Parameter(torch.ones(1))), "marker", nn.Tanh()
    )


INSTANCE, MODULE = ("new", NAMESPACE), ("module", ("name", "torch.nn", "LSTM"))
HUGE_TREE, MANY_BYTES = doubled(24), ("const", bytes(1 << 21))
REFUSED = {
    "a pytree context that is a function": lambda: adding(call(SWITCH, TRUE)),
    "a state of dunders": lambda: adding(("state", INSTANCE, ("dict", "__setstate__", SWITCH))),
    "a state of false slots": lambda: adding(("state", INSTANCE, ("tuple", None, ("dict", "__dict__", ("dict",))))),
    "a second state": lambda: adding(("state", INSTANCE, ("dict",)), ("state", INSTANCE, ("dict", "a", None))),
    "a second module state": lambda: adding(("module_state", 1, None, ("fixed_dict", "_graph", None)), to=holding()),
    "a property in place of the graph": lambda: with_text_replaced(gp.dumps(parametrized()), "marker", "_graph"),
    "a class name that is code": lambda: with_text_replaced(gp.dumps(holding()), "<lambda>", "A(1/0): pass #"),
    "a child's name that is code": lambda: with_text_replaced(gp.dumps(holding(child=holding())), "child", "A(1/0): #"),
    "an object posing as keywords": lambda: adding(("partial", ("name", "torch", "relu"), ("tuple",), INSTANCE)),
    "a bound mode switch": lambda: adding(("partial", SWITCH, ("tuple", TRUE), ("dict",))),
    "a range as a shape": lambda: adding(
        ("numpy_array", "<f4", ("const", b""), ("range", ZERO, ("const", 1 << 62), ("const", 1)))
    ),
    "a tensor as flags": lambda: adding(("tracked", -1, -1), to=torch.zeros(1, dtype=torch.int64).expand(1 << 40)),
    "endless recurrent layers": lambda: adding(
        (
            "module_state",
            MODULE,
            None,
            ("fixed_dict", "_all_weights", ("list", ("list", None)), "num_layers", ("const", 1 << 60)),
        )
    ),
    "a tensor as the names of recurrent weights": lambda: adding(
        (
            "module_state",
            MODULE,
            None,
            ("fixed_dict", "_all_weights", ("list", ("list", "w")), "_flat_weights_names", -1),
        ),
        to=torch.ones(1),
    ),
    "a class for each entry": lambda: adding(*[fresh("parametrized", MODULE) for _ in range(20_000)]),
    "one tree hashed often": lambda: adding(*[fresh("set", HUGE_TREE) for _ in range(10_000)]),
    "colliding keys": lambda: adding(
        ("set", *[("big_int", (i * (2**61 - 1)).to_bytes(11, "little")) for i in range(60_000)])
    ),
    "one constant copied often": lambda: adding(*[fresh("bytearray", MANY_BYTES) for _ in range(2000)]),
    "one tensor copied often": lambda: adding(*[fresh("mkldnn", ZERO, -1) for _ in range(200)], to=torch.zeros(9)),
    "a root of a number": lambda: with_tables_changed(
        gp.dumps(None),
        lambda t: t.expressions.extend([("rational", "5", "c"), ("rational", "1", "f" * 20), ("Pow", 0, 1)]),
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused(name):
    with pytest.raises((gp.InvalidPayloadError, gp.LimitError, gp.UntrustedError)) as raised:
        gp.loads(REFUSED[name]())
    assert "belongs to nothing" not in str(raised.value)  # its own rule refused it


def test_a_graph_module_may_have_a_parametrization_of_its_own():
    assert gp.loads(gp.dumps(parametrized())).marker == torch.ones(1).tanh()


def test_metadata_cannot_call_its_way_to_eval():
    getitem, getattr_ = ("name", "operator", "getitem"), ("name", "builtins", "getattr")
    builtins = call(getitem, call(getattr_, ("name", "torch.nn.functional", "relu"), "__globals__"), "__builtins__")
    payload = adding(call(call(getitem, builtins, "eval"), CODE), to=holding(), as_metadata=True)
    with pytest.warns(gp.MetadataWarning, match="added"):
        assert gp.loads(payload).meta == {}


def test_the_export_generator_prints_outputs_raw():
    graph = fx.Graph()
    graph.placeholder("x")
    graph.output((7,))
    specs = _PyTreeInfo(["a"], tree_structure(((1,), {})), tree_structure(1))
    graph.set_codegen(_ExportCodeGen(specs, holding(), holding(), ["leaf"], None))

    def change(tables):
        tables.values[tables.values.index(("const", 7))] = ("const", f"0))\r{CODE}\rdef _(self): ((0")

    with pytest.raises(gp.InvalidPayloadError, match="outputs"):
        gp.loads(with_tables_changed(gp.dumps(graph), change))


def test_a_symbol_cannot_be_named_after_a_builtin():
    with pytest.raises(gp.InvalidPayloadError):
        gp.loads(with_text_replaced(gp.dumps(ShapeEnv().create_unbacked_symint()), "u0", "eval"))


@pytest.mark.parametrize("value", [ShapeEnv, lambda: [sympy.Symbol("s0")], nn.ParameterDict, lambda: GetAttrKey("a")])
def test_a_graph_cannot_fetch_what_evaluates_text(value):
    gm = holding(inner=value())
    gm.graph.create_node("get_attr", "inner")
    with pytest.raises(gp.UnsupportedValueError, match="could run any code"):
        gp.dumps(gm)


def test_a_graph_cannot_make_one_or_launder_one():
    graph = fx.Graph()
    graph.call_function(GetAttrKey, ("__globals__",))
    graph.call_function(getattr, (graph.call_module("identity"), "evaluate_symexpr"))
    assert gp.untrusted_names(gp.dumps(graph)) == ["*.evaluate_symexpr", "torch.utils._pytree.GetAttrKey"]


def exported():
    return torch.export.export(nn.Linear(1, 1), (torch.ones(1),))


def test_programs_that_module_would_turn_into_code():
    with_default, with_target, with_factory = exported(), exported(), exported()
    with_default.graph.find_nodes(op="placeholder")[-1].args = ("a:",)
    with_target.graph_signature.input_specs[0].target = "shape_env.evaluate_symexpr"
    for program in (with_default, with_target):
        with pytest.raises(gp.UnsupportedValueError, match="paste into code"):
            gp.dumps(program)
    with_factory._state_dict = collections.defaultdict(list)
    with pytest.raises(gp.UnsupportedValueError, match="default_dict"):
        gp.dumps(with_factory)


def test_printing_calls_nothing_and_holds_no_text_as_a_shape():
    tensor = torch.ones(1)
    tensor.marker = torch.relu
    with pytest.raises(gp.InvalidPayloadError):
        gp.loads(with_text_replaced(gp.dumps(tensor), "marker", "_custom_fx_repr_fn"))
    gm = holding()
    next(iter(gm.graph.nodes)).meta["tensor_meta"] = TensorMetadata(
        ('1]" = 1/0 #',), torch.float, False, (1,), None, False, {}
    )
    with pytest.warns(gp.MetadataWarning):
        assert "1/0" not in gp.loads(gp.dumps(gm)).print_readable(print_output=False)


def test_a_payload_cannot_make_fx_patch_torch():
    def change(tables):
        tables.calls[:] = [call._replace(wrapped=call.op == "call_function") for call in tables.calls]

    assert (
        "wrap" not in gp.loads(with_tables_changed(gp.dumps(fx.symbolic_trace(lambda x: torch.relu(x))), change)).code
    )
