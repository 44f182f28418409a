import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import graphpickle
from graphpickle import ConversionError, UsageError, differences, node_kinds, normalize, to_source, unstable_targets
from tests.inputs.hard_graphs import CASES, Holder, triple_output, via_dynamo
from tests.interop.running import assert_same_behaviour
from tests.support.processes import run_python

PRIVATE = torch._C._nn


def with_private_calls():
    """Each kind of rewrite: an alias, a rule, a dropped call, a switch of mode, and a method that is an operator."""
    graph = fx.Graph()
    x, weight = graph.placeholder("x"), graph.placeholder("weight")
    graph.call_function(torch._C._log_api_usage_once, ("event",))
    graph.call_function(torch._C._set_grad_enabled, (False,))
    scale = graph.call_function(PRIVATE.mse_loss, (x, weight, 2))
    graph.call_function(torch._C._set_grad_enabled, (True,))
    hidden = graph.call_function(PRIVATE.linear, (x, weight))
    hidden = graph.call_function(PRIVATE.pad, (graph.call_method("mul", (hidden, scale)), (1, 0)))
    graph.call_function(PRIVATE.silu_, (hidden,))
    graph.output((hidden, graph.call_method("__eq__", (hidden, 0))))
    return fx.GraphModule({}, graph), (torch.randn(3, 3, requires_grad=True), torch.randn(3, 3))


def test_targets_and_code_are_public():
    gm, args = with_private_calls()
    normal = normalize(gm)
    assert [node.target for node in normal.graph.nodes if node.op == "call_function"][:5] == [
        *(torch.set_grad_enabled, F.mse_loss, torch.set_grad_enabled, F.linear, F.pad)
    ]
    assert "torch.nn.functional.linear(x, weight)" in normal.code
    assert "torch.set_grad_enabled(False)" in normal.code
    assert "._" not in normal.code
    assert "log_api" not in normal.code
    assert unstable_targets(gm) == []
    assert_same_behaviour(normal, gm, args)


def test_dead_code_elimination_keeps_the_results():
    gm, args = with_private_calls()
    normal = normalize(gm)
    normal.graph.eliminate_dead_code()
    normal.recompile()
    assert_same_behaviour(normal, gm, args)


def in_inference_mode(x):
    with torch.inference_mode():
        y = x.sin()
    return y.clone(), x.cos()


@pytest.mark.parametrize(
    "function",
    [
        torch.vmap(lambda row: row.dot(row)),
        torch.func.grad(lambda x: x.sin().sum()),
        lambda x: torch.func.jvp(torch.sin, (x,), (x,)),
        in_inference_mode,
    ],
    ids=["vmap", "grad", "jvp", "inference_mode"],
)
def test_dead_code_elimination_keeps_regions(function):
    gm, args = via_dynamo(lambda x: function(x), torch.randn(3, 2, requires_grad=True))
    normal = normalize(gm)
    normal.graph.eliminate_dead_code()
    normal.recompile()
    assert_same_behaviour(normal, gm, args)


@pytest.mark.slow
def test_dead_code_elimination_keeps_the_results_in_another_process(tmp_path):
    graphpickle.dump(normalize(with_private_calls()[0]), tmp_path / "normal.gpk")
    code = """
        import sys, graphpickle
        gm = graphpickle.load(sys.argv[1])
        gm.graph.eliminate_dead_code()
        print(gm.recompile().src)
    """
    assert run_python(code, tmp_path / "normal.gpk").count("torch.set_grad_enabled(") == 2


def test_public_names_last():
    normal = normalize(with_private_calls()[0])
    loaded = graphpickle.loads(graphpickle.dumps(normal))
    assert node_kinds(loaded) == node_kinds(normal)
    assert loaded.code == copy.deepcopy(normal).code == normalize(loaded).code == normal.code
    assert "torch._C" not in normal.print_readable(print_output=False)


@pytest.mark.parametrize("name", CASES)
def test_hard_graphs(name):
    gm, args = CASES[name]()
    before = gm.code
    normal = normalize(gm)
    assert gm.code == before
    assert "torch._C" not in normal.print_readable(print_output=False)
    normal.graph.lint()
    again = normalize(normal)
    assert again.code == normal.code
    assert differences(again, normal) == []
    assert list(normal.state_dict()) == list(gm.state_dict())
    assert_same_behaviour(normal, gm, args)


def test_subgraphs_are_reached():
    def branch(x):
        return F.gelu(F.pad(x, (1, 1)))

    gm, args = via_dynamo(lambda x: torch.cond(x.sum() > 0, branch, lambda x: -branch(x), (x,)), torch.randn(3))
    normal = normalize(gm)
    assert "torch._C._nn.gelu" in gm.cond_true_0.code
    assert "torch.nn.functional.gelu" in normal.cond_true_0.code
    assert "torch._C" not in normal.cond_true_0.code + normal.cond_false_0.code
    assert_same_behaviour(normal, gm, args)


def test_the_copy_is_whole_and_independent():
    gm = fx.symbolic_trace(nn.Sequential(nn.BatchNorm1d(3)))
    gm.unused, gm.note, gm.meta["custom"] = nn.Linear(1, 1), ["kept"], 1
    gm.register_forward_hook(triple_output)
    normal = normalize(gm)
    assert differences(normal, gm) == []
    assert normal.note == ["kept"]
    normal(torch.randn(4, 3))
    normal.meta.clear()
    next(iter(normal.graph.nodes)).meta["mark"] = True
    assert gm.get_submodule("0").num_batches_tracked == 0
    assert gm.meta["custom"] == 1
    assert not any("mark" in node.meta for node in gm.graph.nodes)


def test_metadata_follows_a_rewritten_node():
    gm, _ = via_dynamo(lambda x: PRIVATE.pad(x, (1, 1)).sin(), torch.randn(3))
    _, pad, sin, _ = gm.graph.nodes
    sin.meta["partner"] = [pad]
    _, new_pad, new_sin, _ = normalize(gm).graph.nodes
    assert (new_pad.name, new_pad.target) == (pad.name, F.pad)
    assert new_pad.meta["example_value"].shape == (5,)
    assert new_sin.meta["partner"] == [new_pad]


def test_a_string_that_looks_like_a_private_call_is_left_alone():
    text = "y = torch._C._nn.gelu(x)"
    graph = fx.Graph()
    graph.output(
        (graph.call_function(PRIVATE.gelu, (graph.placeholder("x"),)), graph.call_function(str, (text,)), text)
    )
    assert normalize(fx.GraphModule({}, graph))(torch.ones(1))[1:] == (text, text)


def test_an_earlier_code_transformer_still_applies():
    gm = fx.symbolic_trace(lambda x: F.gelu(x))
    gm.graph.on_generate_code(lambda _: lambda body: ["x = x + 1\n", *body])
    gm.recompile()
    normal = normalize(gm)
    assert "torch._C" not in normal.code
    assert_same_behaviour(normal, gm, (torch.randn(3),))


def test_fake_weights_and_exported_programs():
    program = torch.export.export(Holder(lambda m, x: m.layer(x), layer=nn.Linear(3, 2)), (torch.randn(1, 3),))
    assert_same_behaviour(normalize(program), program.module(), (torch.randn(1, 3),))
    assert unstable_targets(program) == []
    fake = graphpickle.loads(graphpickle.dumps(program.module()), fake=True)
    assert normalize(fake).code == normalize(program).code


def test_unstable_targets_names_what_has_no_public_form():
    def branch(x):
        return torch._softmax(x, 0, False) + torch._shape_as_tensor(x)

    gm = fx.symbolic_trace(lambda x: F.gelu(x.to_sparse()._values()))
    gm.inner = fx.symbolic_trace(branch)
    assert unstable_targets(gm) == ["torch.Tensor._values", "torch._shape_as_tensor"]
    assert unstable_targets(CASES["unbacked_item"]()[0]) == ["torch.ops.aten._assert_scalar.default"]
    assert [name.rpartition(".")[2] for name in unstable_targets(CASES["autocast_region"]()[0])] == [
        *("_enter_autocast", "_exit_autocast")
    ]


@pytest.mark.parametrize("tool", [normalize, unstable_targets, to_source])
def test_other_arguments_are_refused(tool):
    with pytest.raises(UsageError, match=f"{tool.__name__} takes a GraphModule.*not Linear"):
        tool(nn.Linear(1, 1))


def test_an_attribute_that_cannot_be_copied_is_named():
    gm = fx.symbolic_trace(lambda x: x + 1)
    gm.lock = threading.Lock()
    with pytest.raises(ConversionError, match="'lock'"):
        normalize(gm)
