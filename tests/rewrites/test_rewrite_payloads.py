"""Private names in payloads: they load without trust, and fall back on their public form."""

import pytest
import torch
from torch import fx

import graphpickle
from graphpickle import MissingNameError, node_kinds, unstable_targets
from graphpickle._rewrites.torch_private.bindings import find_in_torch
from tests.interop.running import assert_same_behaviour
from tests.rewrites.test_rewrites import CALLS, node_of
from tests.support.processes import run_python

VMAP_STEPS = ("_add_batch_dim", "_remove_batch_dim", "_vmap_increment_nesting", "_vmap_decrement_nesting")
# Every private name that the 2,495 torch graphs of PaddlePaddle's GraphNet data set call.
WITH_PUBLIC_FORM = [
    *(f"torch._C._nn.{name}" for name in ("linear", "scaled_dot_product_attention", "gelu", "avg_pool2d")),
    *(f"torch._C._nn.{name}" for name in ("pad", "one_hot", "softplus")),
    *(f"torch._C._fft.fft_{name}" for name in ("fftn", "irfft", "rfft")),
    *(f"torch._C._linalg.linalg_{name}" for name in ("norm", "vector_norm")),
    "torch._C._special.special_logit",
    "torch.ops.aten._local_scalar_dense",
    "torch._C._log_api_usage_once",
    "torch._weight_norm",
    "torch._C._set_grad_enabled",
]
WITHOUT_PUBLIC_FORM = [
    *(f"torch._functorch.predispatch.{name}" for name in (*VMAP_STEPS, "lazy_load_decompositions")),
    *(f"torch._C._functorch.{name}" for name in VMAP_STEPS),
    "torch._functorch.vmap.lazy_load_decompositions",
    "torch.amp.autocast_mode._enter_autocast",
    "torch.amp.autocast_mode._exit_autocast",
    "torch.ops.aten._assert_scalar.default",
    "torch._native_multi_head_attention",
    "torch._check_is_size",
]


def calling(name):
    arity = {"torch._C._nn.pad": 2, "torch._weight_norm": 2}.get(name, 1)
    graph = fx.Graph()
    graph.output(graph.call_function(find_in_torch(name), (graph.placeholder("x"),) * arity))
    return fx.GraphModule({}, graph)


def test_all_of_graphnet_is_listed():
    assert len({*WITH_PUBLIC_FORM, *WITHOUT_PUBLIC_FORM}) == 32


@pytest.mark.parametrize("name", WITH_PUBLIC_FORM + WITHOUT_PUBLIC_FORM)
def test_graphnet_names_load_without_trust(name):
    if find_in_torch(name) is None:
        pytest.skip(f"torch {torch.__version__} has no {name}")
    gm = calling(name)
    loaded = graphpickle.loads(graphpickle.dumps(gm))
    assert list(loaded.graph.nodes)[1].target is find_in_torch(name)
    assert node_kinds(loaded) == node_kinds(gm)
    assert len(unstable_targets(loaded)) == (name in WITHOUT_PUBLIC_FORM)


def test_every_call_with_a_rule_loads_as_it_was():
    nodes = [node_of(find_in_torch(name), args, kwargs)[0] for name, args, kwargs, _ in CALLS]
    for node in nodes:
        node.graph.output(node)
    data = graphpickle.dumps([node.graph for node in nodes])
    assert graphpickle.untrusted_names(data) == []
    assert [list(graph.nodes)[-2].target for graph in graphpickle.loads(data)] == [node.target for node in nodes]


def private_calls():
    graph = fx.Graph()
    x, gain = graph.placeholder("x"), graph.placeholder("gain")
    graph.call_function(torch._C._log_api_usage_once, ("event",))
    graph.call_function(torch._C._set_grad_enabled, (False,))
    error = graph.call_function(torch._C._nn.mse_loss, (x, gain, 2))
    graph.call_function(torch._C._set_grad_enabled, (True,))
    nothing = graph.call_function(torch._C._nn.mse_loss, (x, x, 2))
    hidden = graph.call_function(torch._weight_norm, (x, gain, 0))
    hidden = graph.call_function(torch._C._nn.elu, (graph.call_function(torch._C._nn.pad, (hidden, (1, 0))), 0.5, 2.0))
    graph.output((graph.call_method("mul", (hidden, error)), nothing))
    return fx.GraphModule({}, graph), (torch.randn(3, 1, requires_grad=True), torch.randn(3, 1))


HIDING = """
    import sys, types, torch, graphpickle
    from torch._C import _nn

    hidden = {(_nn, "pad"), (_nn, "mse_loss"), (_nn, "elu"), (torch, "_weight_norm")}
    hidden |= {(torch._C, "_log_api_usage_once"), (torch._C, "_set_grad_enabled")}
    data = open(sys.argv[1], "rb").read()
    graphpickle.loads(graphpickle.dumps(torch.fx.symbolic_trace(lambda x: x)))
    originals = {key: getattr(*key) for key in hidden}
    # A torch without the name would still switch grad mode, by other means.
    bindings = types.SimpleNamespace(**vars(torch._C))
    torch.autograd.grad_mode.torch = types.SimpleNamespace(**{**vars(torch), "_C": bindings})
    for owner, name in hidden:
        delattr(owner, name)
    try:
        gm = graphpickle.loads(data)
    finally:  # In this torch the public functions still call the private ones.
        for (owner, name), function in originals.items():
            setattr(owner, name, function)
    assert not {node.target for node in gm.graph.nodes} & set(originals.values()), gm.graph
    gm.graph.lint()
    gm.graph.eliminate_dead_code()
    gm.recompile()
    graphpickle.dump(gm, sys.argv[2])
"""


@pytest.mark.slow
def test_loading_falls_back_when_the_names_are_gone(tmp_path):
    gm, args = private_calls()
    graphpickle.dump(gm, tmp_path / "private.gpk")
    run_python(HIDING, tmp_path / "private.gpk", tmp_path / "public.gpk")
    assert_same_behaviour(graphpickle.load(tmp_path / "public.gpk"), gm, args, tolerance=1e-4)


def test_a_name_that_is_gone_and_has_no_public_form_is_named(monkeypatch):
    data = graphpickle.dumps(calling("torch._native_multi_head_attention"))
    monkeypatch.delattr(torch, "_native_multi_head_attention")
    with pytest.raises(MissingNameError, match="_native_multi_head_attention"):
        graphpickle.loads(data)
