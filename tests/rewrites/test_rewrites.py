"""Each private call against its public form."""

import functools
import warnings

import pytest
import torch
import torch.utils._pytree as pytree
from torch import fx

from graphpickle._rewrites.calls import has_rule, public_form
from graphpickle._rewrites.torch_private.bindings import find_in_torch, hidden_bindings
from graphpickle._rewrites.torch_private.rules import RULES
from graphpickle._targets.names import stable_name
from tests.support.processes import run_python

NN, VF = "torch._C._nn.", "torch._C._VariableFunctions."
GENERATOR = torch.Generator().manual_seed(0)


class Input:
    """An argument that is no tensor, yet reaches the call through a node."""

    def __init__(self, value):
        self.value = value


def t(*shape):
    return 3 * torch.randn(shape, generator=GENERATOR)


def unit(*shape):
    return t(*shape).sigmoid()


def labels(*shape):
    return torch.randint(3, shape, generator=GENERATOR)


def volume(rank):
    return t(2, 3, *[5] * rank)


def calls():
    """(private name, positional arguments, keyword arguments, name of the last public call)."""
    functional, aten = "torch.nn.functional.", "torch.ops.aten."
    yield "torch._C._log_api_usage_once", ("event",), {}, None
    for name in ("_local_scalar_dense", "_local_scalar_dense.default"):
        for value in (t(), labels(1), torch.tensor(True)):
            yield aten + name, (value,), {}, "item"
    for name in ("torch._weight_norm", aten + "_weight_norm", aten + "_weight_norm.default"):
        yield name, (t(4, 3, 2), t(4, 1, 1)), {}, "operator.mul"
        yield name, (t(4, 3, 2), t(1, 3, 1), 1), {}, "operator.mul"
        yield name, (t(4, 3, 2), t(1, 1, 2)), {"dim": 2}, "operator.mul"
        yield name, (t(4, 3, 2), t(), -1), {}, "operator.mul"

    for name in ("hardsigmoid", "hardswish", "mish", "relu6", "silu"):
        yield NN + name, (t(9),), {}, functional + name
        yield NN + name + "_", (t(9),), {}, f"{aten}{name}_.default"
    yield NN + "gelu_", (t(9),), {"approximate": "tanh"}, aten + "gelu_.default"
    yield NN + "silu", (), {"input": t(9)}, functional + "silu"
    yield NN + "silu", (), {"input": t(9), "out": t(9)}, aten + "silu.out"
    yield "torch._softmax", (t(3, 4), 0, False), {}, "torch.softmax"
    yield "torch._log_softmax", (t(3, 4), 0, False), {}, "torch.log_softmax"
    yield NN + "elu", (t(9),), {}, functional + "elu"
    yield NN + "elu", (t(9), 0.3, 1, 1.0), {}, functional + "elu"
    yield NN + "elu", (t(9), 0.3, 2.0), {}, aten + "elu.default"
    yield NN + "elu", (t(9), 0.3, Input(2.0)), {}, aten + "elu.default"
    yield NN + "elu", (t(9),), {"input_scale": 0.5}, aten + "elu.default"
    yield NN + "glu", (t(4, 6),), {}, functional + "glu"
    yield NN + "glu", (t(4, 6), 0), {}, functional + "glu"
    yield NN + "hardtanh", (t(9),), {}, functional + "hardtanh"
    yield NN + "hardtanh", (labels(9),), {}, functional + "hardtanh"
    yield NN + "hardtanh", (t(9), -0.5), {"max_val": 2}, functional + "hardtanh"
    yield NN + "hardtanh", (t(9), 2, 1), {}, aten + "hardtanh.default"
    yield NN + "leaky_relu", (t(9),), {}, functional + "leaky_relu"
    yield NN + "leaky_relu", (t(9), 0.4), {}, functional + "leaky_relu"

    yield NN + "pad", (volume(2), (1, 2)), {}, functional + "pad"
    yield NN + "pad", (volume(2), [1, Input(2)], "constant", 7.0), {}, functional + "pad"
    yield NN + "pad", (volume(2), (1, 2, 0, 1)), {"mode": "reflect"}, functional + "pad"
    yield NN + "_pad_circular", (volume(1), (1, 2)), {}, functional + "pad"
    for mode in range(4):
        yield NN + "_pad_enum", (volume(1), (2, 3), mode, 5.0 if mode == 3 else None), {}, functional + "pad"
    for rank, linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
        size, factors = [7, 4, 9][:rank], [1.7, 0.7, 2.1][:rank]
        for kind in ("reflection", "replication"):
            name = f"{kind}_pad{rank}d"
            yield NN + name, (volume(rank), [1, 2, 0, 3, 2, 1][: 2 * rank]), {}, functional + "pad"
            yield NN + name, (volume(rank), 2), {}, functional + "pad"
            yield NN + name, (volume(rank), Input([1] * 2 * rank)), {}, f"{aten}{name}.default"
        resamplers = {f"upsample_nearest{rank}d": [()], f"_upsample_nearest_exact{rank}d": [()]}
        resamplers[f"upsample_{linear}{rank}d"] = [(False,), (True,)]
        if rank == 2:
            for name in ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
                resamplers[name] = [(False,), (True,)]
            resamplers["_upsample_lanczos2d_aa"] = [(False,)]
        for name, alignments in resamplers.items():
            for corners in alignments:
                for before, after in ((size, ()), (6, ()), (Input(size), (None,)), (None, (factors,))):
                    yield NN + name, (volume(rank), before, *corners, *after), {}, functional + "interpolate"
                keywords = {"scale_factors": factors}
                yield NN + name, (volume(rank), None, *corners), keywords, functional + "interpolate"
                if not name.startswith("_"):
                    yield NN + name, (volume(rank), 7, *corners, *factors), {}, aten + name
    for rank in (2, 3):
        for name in (f"adaptive_avg_pool{rank}d", f"adaptive_max_pool{rank}d"):
            yield NN + name, (volume(rank), [2, 3, 1][:rank]), {}, functional + name
            yield NN + name, (volume(rank),), {"output_size": 2}, functional + name
        pool = f"max_pool{rank}d"
        yield f"{NN}{pool}_with_indices", (volume(rank), 2), {}, functional + pool
        yield f"{NN}{pool}_with_indices", (volume(rank), 2, [], 1), {}, functional + pool
        yield f"{NN}{pool}_with_indices", (volume(rank), [2] * rank, 3, 1, 2, True), {}, functional + pool
        name = f"fractional_max_pool{rank}d"
        yield NN + name, (volume(rank), 2, [3] * rank, unit(2, 3, rank)), {}, f"{aten}{name}.default"
        pooled, places = getattr(torch.nn.functional, pool)(volume(rank), 2, return_indices=True)
        name, rest = f"max_unpool{rank}d", (2, 0) if rank == 3 else ()
        yield NN + name, (pooled, places, [5] * rank, *rest), {}, f"{aten}{name}.default"
    yield NN + "im2col", (volume(2), [2, 3], [2, 1], [1, 0], [1, 2]), {}, functional + "unfold"
    yield NN + "col2im", (t(2, 6, 10), [5, 5], [2, 3], [2, 1], [1, 0], [1, 2]), {}, functional + "fold"
    yield NN + "pad_sequence", ([t(2, 3), t(4, 3)], True, 9.0), {}, aten + "pad_sequence.default"
    yield NN + "thnn_conv2d", (volume(2), t(4, 3, 2, 2), 2), {"stride": 2}, aten + "thnn_conv2d.default"
    yield NN + "slow_conv_dilated2d", (volume(2), t(4, 3, 2, 2), 2), {"dilation": 2}, aten + "slow_conv_dilated2d"

    for reduction in ((), (0,), (1,), (2,)):
        for name in ("l1_loss", "mse_loss", "soft_margin_loss", "smooth_l1_loss", "huber_loss"):
            yield NN + name, (t(4, 3), t(4, 3), *reduction), {}, functional + name
        name = "multilabel_margin_loss"
        yield NN + name, (t(4, 3), labels(4, 3), *reduction), {}, functional + name
        name = "binary_cross_entropy"
        yield NN + name, (unit(4, 3), unit(4, 3), unit(3), *reduction), {}, functional + name
        name = "multi_margin_loss"
        yield NN + name, (t(4, 3), labels(4), 2, 0.5, unit(3), *reduction), {}, functional + name
        for name, shape in (("nll_loss", ()), ("nll_loss2d", (2, 2)), ("nll_loss_nd", (5,))):
            arguments = (t(4, 3, *shape), labels(4, *shape), unit(3), *reduction)
            yield NN + name, arguments, {"ignore_index": 1}, functional + "nll_loss"
    yield NN + "mse_loss", (t(4, 3), t(3), 2), {}, functional + "mse_loss"
    yield NN + "mse_loss", (t(4), t(4), Input(2)), {}, aten + "mse_loss.default"
    yield NN + "smooth_l1_loss", (t(9), t(9), 2, 3.0), {}, functional + "smooth_l1_loss"
    yield NN + "smooth_l1_loss", (t(9), t(9), 2, 0.0), {}, aten + "smooth_l1_loss.default"
    yield NN + "smooth_l1_loss", (t(9), t(9)), {"beta": 0.0}, aten + "smooth_l1_loss.default"
    yield NN + "huber_loss", (t(9), t(9), 0, 3.0), {}, functional + "huber_loss"
    yield NN + "cross_entropy_loss", (t(4, 3), labels(4)), {}, functional + "cross_entropy"
    yield NN + "cross_entropy_loss", (t(6, 3), labels(6), unit(3), 2, 1, 0.2), {}, functional + "cross_entropy"

    for name in ("atleast_1d", "atleast_2d", "atleast_3d"):
        yield VF + name, (t(),), {}, "torch." + name
        yield VF + name, ([t(2)],), {}, "torch." + name
    for name in ("block_diag", "broadcast_tensors", "cartesian_prod"):
        yield VF + name, ([t(1), t(3)],), {}, "torch." + name
        yield VF + name, (Input([t(1), t(3)]),), {}, f"{aten}{name}.default"
    yield VF + "chain_matmul", ([t(2, 3), t(3, 4)],), {}, aten + "chain_matmul.default"
    yield VF + "meshgrid", ([t(2), t(3)],), {}, "torch.meshgrid"
    yield VF + "meshgrid", ([t(2), t(3)],), {"indexing": "xy"}, "torch.meshgrid"
    yield VF + "einsum", ("ij,jk->ki", [t(2, 3), t(3, 4)]), {}, "torch.einsum"
    yield VF + "einsum", ("i,i,i", [t(3), t(3), t(3)]), {"path": [1, 2, 0, 1]}, aten + "einsum.default"
    for rest in ((), (1.0,), (2.0, 0), (2.0, 1), (2.0, 2)):
        yield VF + "cdist", (t(30, 3), t(30, 3), *rest), {}, "torch.cdist"
    yield VF + "norm", (t(3, 4),), {}, "torch.norm"
    yield VF + "norm", (t(3, 4), 1, [0], True), {"dtype": torch.float64}, "torch.norm"
    yield VF + "split", (t(3, 5), 2, 1), {}, "torch.split"
    yield VF + "tensordot", (t(2, 3, 4), t(4, 2), [0, 2], [1, 0]), {}, "torch.tensordot"
    yield VF + "stft", (t(40), 8), {"return_complex": True}, "torch.stft"
    yield VF + "stft", (t(40), 8, 3, 6, unit(6), True, False, True), {}, "torch.stft"
    yield VF + "stft", (t(40), 8, 3, 6, unit(6), True, "constant", True, True, True), {}, "torch.stft"
    yield VF + "stft", (t(40), 8), {"center": True, "return_complex": True}, "torch.stft"
    yield VF + "stft", (t(40), 8, 3, 6, unit(6), False), {"return_complex": True}, "torch.stft"
    yield VF + "stft", (t(40), 8, 3, 6, unit(6), True, Input(False), True), {}, aten + "stft"
    yield VF + "unique_consecutive", (labels(9),), {}, aten + "unique_consecutive.default"
    yield VF + "unique_consecutive", (labels(9), True, True), {}, aten + "unique_consecutive.default"
    yield VF + "unique_dim", (labels(9, 2), 0), {"return_counts": True}, aten + "unique_dim.default"


CALLS = [call for call in calls() if find_in_torch(call[0]) is not None]


def node_of(target, args, kwargs):
    """A node that makes the call, and the value of each of its input nodes."""
    graph, values = fx.Graph(), {}

    def lift(value):
        node = graph.placeholder(f"x{len(values)}")
        values[node] = value.value if isinstance(value, Input) else value
        return node

    node = graph.call_function(target, *pytree.tree_map_only((torch.Tensor, Input), lift, (args, kwargs)))
    return node, [values[source] for source in node.all_input_nodes]


def observe(function, inputs, differentiate):
    """The result of a call, its inputs afterwards, and the gradient of the first."""
    inputs = pytree.tree_map_only(torch.Tensor, torch.clone, inputs)
    for first in pytree.tree_leaves(inputs)[:1]:
        first.requires_grad_(differentiate and first.is_floating_point())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = function(*inputs)
    outputs = [x for x in pytree.tree_leaves(result) if getattr(x, "requires_grad", False)]
    if outputs:
        sum(x.abs().square().sum() for x in outputs).backward()
    return result, inputs, [x.grad for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize(("name", "args", "kwargs", "public"), CALLS, ids=[call[0] for call in CALLS])
def test_public_form_computes_the_same(name, args, kwargs, public):
    node, inputs = node_of(find_in_torch(name), args, kwargs)
    form = public_form(node)
    assert has_rule(node.target)
    called = [stable_name(step.target) for step in form.nodes if step.op.startswith("call")]
    assert not any("._" in step for step in called)
    assert called == [] if public is None else called[-1].startswith(public)

    def private(*values):
        given = dict(zip(node.all_input_nodes, values, strict=True))
        return node.target(*fx.map_arg(node.args, given.get), **fx.map_arg(node.kwargs, given.get))

    differentiate = not (name.endswith("_") or "out" in kwargs or "lanczos" in name)
    expected = observe(private, inputs, differentiate)
    actual = observe(fx.GraphModule({}, form), inputs, differentiate)
    # torch fuses weight normalization into one kernel, which rounds differently.
    tolerance = 1e-4 if "weight_norm" in name else 0
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert type(actual[0]) is type(expected[0]) or isinstance(expected[0], tuple)


@pytest.mark.parametrize("mode", [False, True])
def test_grad_mode_is_switched(mode):
    node, _ = node_of(torch._C._set_grad_enabled, (mode,), {})
    with torch.set_grad_enabled(not mode):
        assert fx.GraphModule({}, public_form(node))() is None
        assert torch.is_grad_enabled() is mode


def test_every_rule_is_compared_above():
    compared = {call[0] for call in CALLS} | {"torch._C._set_grad_enabled"}
    assert {name for name in RULES if find_in_torch(name) is not None} <= compared


def test_every_hidden_binding_has_an_operator():
    assert [binding.__name__ for binding in hidden_bindings() if not hasattr(torch.ops.aten, binding.__name__)] == []


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("torch._softmax", (t(3), 0, True), {}),
        (NN + "_upsample_bilinear2d_aa", (volume(2), [3, 3], False, 0.5, 0.5), {}),
        (NN + "_pad_enum", (volume(1), (1, 1), Input(0)), {}),
        (NN + "adaptive_max_pool2d", (volume(2), 2), {"out": (t(1), labels(1))}),
        (NN + "elu", (t(3),), {"unknown": 1}),
        ("torch._native_multi_head_attention", (t(3),), {}),
        ("torch.relu", (t(3),), {}),
    ],
)
def test_no_form_is_offered_where_none_is_faithful(name, args, kwargs):
    assert public_form(node_of(find_in_torch(name), args, kwargs)[0]) is None


@pytest.mark.parametrize("target", [torch.nn.functional.linear, "item", [], functools.partial(max, 1)])
def test_other_targets_have_no_rule(target):
    assert not has_rule(target)


def test_an_input_used_twice_is_one_placeholder():
    graph = fx.Graph()
    x = graph.placeholder("x")
    form = public_form(graph.call_function(torch._C._nn.mse_loss, (x, x, 2)))
    assert fx.GraphModule({}, form)(t(3)) == 0


@pytest.mark.slow
def test_rules_are_cheap_to_import():
    run_python("""
        import sys, torch
        from graphpickle._rewrites.calls import has_rule
        assert has_rule(torch._C._nn.pad)
        assert not {"sympy", "torch._dynamo"} & set(sys.modules)
    """)
