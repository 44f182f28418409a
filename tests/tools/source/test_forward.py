"""What to_source makes of a graph's nodes and calling convention."""

import ast
import collections
import enum
import operator
import re

import pytest
import torch
import torch.nn.functional as F
import torch.utils._pytree as pytree
from hypothesis import given
from hypothesis import strategies as st
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from graphpickle import ConversionError, to_source
from tests.inputs.hard_graphs import CASES, Bounds, Holder, Moments, via_dynamo
from tests.interop.running import checked_source, instantiate


class Colour(enum.Enum):
    RED = 1


def built(build, *inputs):
    """A module whose graph is `build(graph, *placeholders)`. It is not compiled, since FX may be unable to."""
    gm = fx.GraphModule({}, fx.Graph())
    gm.graph.output(build(gm.graph, *map(gm.graph.placeholder, inputs)))
    return gm


def run(gm, *args, **kwargs):
    return instantiate(to_source(gm), gm.state_dict())(*args, **kwargs)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"tensor_subclass_weight"}))
def test_hard_graphs(name):
    gm, args = CASES[name]()
    source = checked_source(gm, *args)
    assert not re.search(r"torch\._C|_functorch|pytree\.|graphpickle", source)


def test_a_small_graph_reads_as_written():
    def forward(self, x):
        return F.gelu(self.layer(x))[..., :1] * self.gain

    gm = fx.symbolic_trace(Holder(forward, layer=nn.Linear(3, 2, bias=False), gain=nn.Parameter(torch.ones(1))))
    assert checked_source(gm, torch.randn(2, 3)).partition("import torch\n\n\n")[2].splitlines() == [
        "class GraphModule(torch.nn.Module):",
        "    def __init__(self):",
        "        super().__init__()",
        "        self.gain = torch.nn.Parameter(torch.empty((1,), dtype=torch.float32))",
        "        self.layer = torch.nn.Linear(in_features=3, out_features=2, bias=False)",
        "",
        "    def forward(self, x):",
        "        layer = self.layer(x)",
        "        gelu = torch.nn.functional.gelu(layer); del layer",
        "        getitem = gelu[..., :1]; del gelu",
        "        gain = self.gain",
        "        mul = getitem * gain; del getitem",
        "        return mul",
    ]


# ---- regions ----


def nested_modes(x):
    with torch.no_grad():
        a = x @ x
        with torch.autocast("cpu", dtype=torch.bfloat16):
            b = a @ x
            with torch.autocast("cpu", enabled=False):
                c = a @ x
    with torch.autocast("cpu", dtype=torch.float16), torch.no_grad():
        d = x @ x
    return a * x, b, c, d


def test_nested_modes_are_with_blocks():
    gm, args = via_dynamo(nested_modes, torch.randn(2, 2, requires_grad=True))
    source = checked_source(gm, *args)
    assert (source.count("with torch.no_grad():"), source.count("with torch.autocast(")) == (2, 3)
    assert "._" not in source.partition("def forward")[2]


def test_exported_modes_are_with_blocks():
    x = torch.randn(2, 2, requires_grad=True)
    source = checked_source(torch.export.export(Holder(lambda _, x: nested_modes(x)), (x,)).module(), x)
    assert "with torch.set_grad_enabled(False):" in source
    assert "with torch.autocast(" in source
    assert "higher_order" not in source


def test_modes_that_cross_stay_calls():
    def crossing(x):
        with torch.no_grad():
            a = x @ x
            with torch.autocast("cpu"), torch.enable_grad():
                b = x @ x
        return a, b

    gm, args = via_dynamo(crossing, torch.randn(2, 2, requires_grad=True))
    assert "torch.set_grad_enabled(False)" in checked_source(gm, *args)


def test_a_mode_that_is_left_switched_stays_switched():
    gm = built(lambda graph: graph.call_function(torch._C._set_grad_enabled, (False,)))
    with torch.enable_grad():
        assert run(gm) is None
        assert not torch.is_grad_enabled()


def test_inference_mode():
    def function(x):
        with torch.inference_mode():
            return x + 1

    gm, args = via_dynamo(function, torch.randn(2))
    assert "with torch.inference_mode(True):" in checked_source(gm, *args)
    assert run(gm, *args)[0].is_inference()


def test_vmap_with_closures_and_several_axes():
    def function(x, y):
        shift = y.sum()
        first, second = torch.vmap(lambda a, b: (a.dot(b) + shift, a * 2), in_dims=(1, None), out_dims=(0, 1))(x, y)
        return first * shift, second

    gm, args = via_dynamo(function, torch.randn(3, 4, requires_grad=True), torch.randn(3))
    assert "torch.vmap(" in checked_source(gm, *args)


def test_grad_transform():
    gm, args = via_dynamo(lambda x: torch.func.grad(lambda t: t.sin().sum())(x), torch.randn(3))
    checked_source(gm, *args)


def test_scan_and_map():
    from torch._higher_order_ops.map import map as map_rows
    from torch._higher_order_ops.scan import scan

    def forward(_, x):
        return scan(lambda total, row: (total + row, total * row), torch.zeros(2), map_rows(lambda row: row.sin(), x))

    x = torch.randn(3, 2)
    checked_source(torch.export.export(Holder(forward), (x,)).module(), x)


def test_a_compile_region_is_a_plain_call():
    block = torch.compiler.nested_compile_region(lambda x: x.sin() * 2)
    gm, args = via_dynamo(lambda x: block(block(x)), torch.randn(3))
    assert "higher_order" not in checked_source(gm, *args)


# ---- calling conventions ----


class Structured(nn.Module):
    def forward(self, pair, moments, *, options):
        extra = collections.OrderedDict(b=pair.low * options["gain"], a=None)
        return Bounds(pair.low + moments.mean, pair.high), [extra, 3], Moments(moments.power * 2, None)


def test_an_exported_program_keeps_its_signature():
    args = (Bounds(torch.randn(2), torch.randn(2)), Moments(torch.randn(2), torch.randn(2)))
    kwargs = {"options": {"gain": torch.randn(2)}}
    program = torch.export.export(Structured(), args, kwargs)
    actual, structure = pytree.tree_flatten(instantiate(to_source(program), program.state_dict)(*args, **kwargs))
    expected, expected_structure = pytree.tree_flatten(Structured()(*args, **kwargs))
    assert structure == expected_structure
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_make_fx_with_nested_inputs():
    args = ({"a": torch.randn(2), "b": (torch.randn(2),)}, torch.randn(2))
    checked_source(make_fx(lambda batch, x: {"y": batch["a"] * batch["b"][0] + x})(*args), *args)


def test_concrete_arguments_of_a_module():
    class Net(nn.Module):
        def forward(self, batch, x):
            return [batch["a"] + x]

    gm = fx.symbolic_trace(Net(), concrete_args={"batch": {"a": fx.PH}})
    checked_source(gm, {"a": torch.randn(2)}, torch.randn(2))


def test_star_arguments_and_defaults():
    gm = fx.symbolic_trace(lambda x, gain=2.5, *rest, **named: x * gain + rest[0] + named["shift"])
    assert run(gm, 1, 2, 3, shift=4) == 9
    assert run(fx.symbolic_trace(lambda x, gain=2.5: x * gain), x=2) == 5


def test_boxed_inputs():
    gm = fx.symbolic_trace(lambda x, y: x - y)
    gm.graph.set_codegen(fx.graph._BoxedCodeGen())
    inputs = [5, 3]
    assert run(gm, inputs) == 2
    assert inputs == []


def test_a_local_named_tuple_is_defined_in_the_file():
    Pair = collections.namedtuple("Pair", "left right")
    assert run(fx.symbolic_trace(lambda x: Pair(x + 1, x - 1)), 1)._asdict() == {"left": 2, "right": 0}


# ---- constants and text ----

LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(),
    st.binary(),
    st.builds(Moments, st.integers(), st.none()),
    st.sampled_from([..., torch.bfloat16, torch.strided, torch.channels_last, torch.device("cuda", 1), Colour.RED]),
)


@given(st.recursive(LEAVES, lambda inner: st.tuples(inner) | st.tuples(inner, inner) | st.builds(slice, inner, inner)))
def test_constants_keep_their_type_and_value(constant):
    assert repr(run(built(lambda graph: constant))) == repr(constant)


def test_operators_bind_as_the_graph_says():
    def build(graph, x):
        power = graph.call_function(operator.pow, (-2, x))
        total = graph.call_function(operator.iadd, (x, 1))
        return power, total, x, graph.call_method("bit_length", (5,)), graph.call_function(operator.neg, (-1,))

    assert run(built(build, "x"), 2) == (4, 3, 2, 3, 1)


@pytest.mark.parametrize("index", [(), (0,), (slice(None), None), (..., slice(1, None, 2)), slice(None, 0), [1, 0]])
def test_subscripts(index):
    x = torch.randn(3, 4)
    assert torch.equal(run(built(lambda graph, x: graph.call_function(operator.getitem, (x, index)), "x"), x), x[index])


def test_parameters_may_have_the_names_of_builtins_and_modules():
    def build(graph, first, second, third):
        largest = graph.call_function(max, (first, second))
        return graph.call_function(operator.iadd, (largest, third)), torch.float32

    assert run(built(build, "max", "operator", "torch"), max=1, operator=2, torch_1=3) == (5, torch.float32)


def test_a_string_that_looks_like_a_private_name_is_left_alone():
    assert run(built(lambda graph: "torch._C._nn.gelu(x)")) == "torch._C._nn.gelu(x)"


@pytest.mark.parametrize(
    "text",
    ['"); marker(); ("', "'); marker(); ('", "a\nmarker()", '"""\nmarker()\n"""', "a\\", "class", "__a", "\ufb01"],
)
def test_text_from_the_graph_stays_text(text):
    def build(graph, x):
        stored = graph.create_node("get_attr", text)
        layer = graph.create_node("call_module", f"{text}_.{text}", (x,))
        named = graph.call_function(dict, (), {text: text})
        for node in (stored, layer, named):
            node.name = node.meta["stack_trace"] = text
        return stored, layer, named, graph.call_function(getattr, (x, text, None))

    gm = built(build, text)
    gm.register_buffer(text, torch.ones(2), persistent=False)
    gm.add_module(f"{text}_", nn.ModuleDict({text: fx.symbolic_trace(lambda x: x + 1)}))
    source = to_source(gm)
    assert source.isascii()
    assert "marker" not in {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    stored, *rest = run(gm, 1)
    assert stored.tolist() == [1, 1]
    assert rest == [2, {text: text}, None]


def test_a_subclass_of_str_cannot_print_itself():
    class Loud(str):
        def __repr__(self):
            return "marker()"

    with pytest.raises(ConversionError, match=r"node 'output'.*Loud has no literal"):
        to_source(built(lambda graph: Loud()))


# ---- refusals ----


def test_every_node_that_stops_it_is_named():
    def local(x):
        return x

    def build(graph, x):
        return graph.call_function(local, (x,)), graph.call_function(torch.add, (x, object()))

    with pytest.raises(ConversionError, match=r"(?s)node 'local': .*cannot be imported.*node 'add': .*no literal"):
        to_source(built(build, "x"))


def test_custom_code_generation_is_refused():
    gm = fx.symbolic_trace(lambda x: x)
    gm.graph.on_generate_code(lambda _: lambda body: ["x = x + 1\n", *body])
    with pytest.raises(ConversionError, match="on_generate_code"):
        to_source(gm)


def test_a_subclass_that_changes_the_call_is_refused():
    class Doubling(fx.GraphModule):
        def __call__(self, x):
            return 2 * super().__call__(x)

    with pytest.raises(ConversionError, match="code of its own"):
        to_source(Doubling({}, fx.symbolic_trace(lambda x: x).graph))


def test_outside_operators_are_listed_in_the_docstring():
    source = to_source(CASES["mutating_custom_op"]()[0])
    assert "gpcases.accumulate.default" in ast.get_docstring(ast.parse(source))
