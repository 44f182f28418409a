"""Any graph built from these parts comes back the same."""

import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx, nn
from torch._subclasses import FakeTensorMode
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

import graphpickle as gp
from tests.support.round_trips import assert_runs_the_same, round_trip

SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(),
    st.complex_numbers(allow_nan=False, allow_infinity=False),  # FX prints the others as code that does not run
    st.sampled_from([..., torch.half, torch.strided, torch.device("cpu")]),
)  # fmt: skip
NAMES = st.sampled_from(["a", "input", "sum", "x_1", "é", "device", "_", "relu"])
UNARY = [torch.sin, torch.neg, operator.pos, torch.ops.aten.t.default, torch.ops.aten.clone, torch.nn.functional.gelu]
BINARY = [operator.add, operator.sub, torch.mul, torch.ops.aten.maximum.default, operator.matmul]


def nested(leaves):
    return st.recursive(
        leaves,
        lambda inner: st.one_of(
            st.lists(inner, max_size=3),
            st.lists(inner, max_size=3).map(tuple),
            st.dictionaries(st.text(max_size=2), inner, max_size=3),
            st.builds(slice, inner, inner, inner),
        ),
        max_leaves=8,
    )


@st.composite
def graph_modules(draw, depth=1):
    """Every value but the last output is a 2 by 2 tensor, so that any choice runs."""
    root, graph = nn.Module(), fx.Graph()
    pool = torch.linspace(-1, draw(st.floats(1, 2)), 12)
    values = [graph.placeholder("x")]
    earlier = st.integers(0, 99).map(lambda index: values[index % len(values)])
    for step in range(draw(st.integers(0, 10))):
        kind, name = draw(st.integers(0, 5 + bool(depth))), draw(st.sampled_from(["m{}", "{}", "a-{}"])).format(step)
        if kind == 0:
            node = graph.call_function(draw(st.sampled_from(UNARY)), (draw(earlier),))
        elif kind == 1:
            node = graph.call_function(draw(st.sampled_from(BINARY)), (draw(earlier), draw(earlier)))
        elif kind == 2:
            node = graph.call_method(
                "add", (draw(earlier),), {"other": draw(earlier), "alpha": draw(st.floats(width=32))}
            )
        elif kind == 3:
            copy = graph.call_method("clone", (draw(earlier),))
            node = graph.call_function(operator.imul, (copy, draw(st.integers(-3, 3) | st.booleans())))
        elif kind == 4:
            view = pool.as_strided((2, 2), draw(st.tuples(*[st.integers(0, 3)] * 2)), draw(st.integers(0, 5)))
            root.register_buffer(name, view, persistent=draw(st.booleans()))
            node = graph.get_attr(name)
        else:
            layer = draw(st.sampled_from([nn.Linear, nn.LayerNorm]))
            child = (nn.Linear(2, 2) if layer is nn.Linear else layer(2)) if kind == 5 else draw(graph_modules(0))
            root.add_module(name, child.train(draw(st.booleans())))
            node = graph.call_module(name, (draw(earlier),))
        if draw(st.booleans()):
            node.name = f"{draw(NAMES)}{step or ''}_"
        node.meta.update(
            draw(st.dictionaries(st.sampled_from(["custom", "note", "a b"]), nested(SCALARS | earlier), max_size=2))
        )
        values.append(node)
    graph.output((values[-1], draw(nested(SCALARS | earlier))) if depth else values[-1])
    return fx.GraphModule(root, graph)


@pytest.mark.slow
@settings(max_examples=150)
@given(graph_modules(), st.booleans())
def test_generated_graphs(gm, with_values):
    x = torch.tensor([[0.5, -1.0], [2.0, 0.25]], requires_grad=True)
    if with_values:
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            FakeTensorProp(gm, mode).propagate(x)
    loaded = assert_runs_the_same(gm, (x,))
    assert gp.fingerprint(loaded, weights=True) == gp.fingerprint(gm, weights=True)


@settings(max_examples=300)
@given(nested(SCALARS))
def test_generated_values(value):
    assert repr(round_trip(value)) == repr(value)
