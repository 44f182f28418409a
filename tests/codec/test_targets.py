"""What graphs call: stable names, higher-order operators, regions and collectives."""

import functools
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as map_rows
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import graphpickle as gp
from tests.inputs.hard_graphs import HalfGradient, Holder, accumulate, via_dynamo, via_export
from tests.support.payloads import tables_of
from tests.support.processes import run_python
from tests.support.round_trips import assert_runs_the_same, round_trip


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (torch._C._nn.avg_pool2d, "torch.nn.functional.avg_pool2d"),
        (torch._C._nn.log_sigmoid, "torch.nn.functional.logsigmoid"),
        (torch._C._linalg.linalg_norm, "torch.linalg.norm"),
        (torch._C._fft.fft_rfft, "torch.fft.rfft"),
        (torch._C._special.special_logit, "torch.special.logit"),
        (F.max_pool2d, "torch.nn.functional.max_pool2d"),
        (torch.Tensor.add_, "torch.Tensor.add_"),
        (operator.iadd, "operator.iadd"),
    ],
)
def test_targets_are_stored_under_public_names(target, name):
    graph = fx.Graph()
    graph.call_function(target)
    assert [".".join(entry[1:]) for entry in tables_of(gp.dumps(graph)).values if entry[0] == "name"] == [name]
    assert next(iter(round_trip(graph).nodes)).target is target


@pytest.mark.slow
def test_a_function_patched_into_torch_is_not_saved_under_torchs_name():
    output = run_python(
        """
        import functools, torch, graphpickle
        original = torch.nn.functional.relu
        torch.nn.functional.relu = functools.wraps(original)(lambda x: -x)
        graph = torch.fx.Graph()
        graph.call_function(torch.nn.functional.relu)
        print(graphpickle.debug_dumps(graph))
        """
    )
    assert output.strip() == "root['relu'].target"


def under(context):
    def fn(x):
        with context():
            return F.scaled_dot_product_attention(x[None], x[None], x[None]) @ x

    return fn


def dual(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x * 2).sin()).tangent


@torch.compiler.nested_compile_region
def region(x):
    return x.sin() * 2


def assigning(x):
    y = x.clone()
    y[0, 1:] = 3
    y **= 2
    y //= 2
    y.T[0] -= 1
    return y, y.max(0).indices, y.size()[1:], y.type(torch.DoubleTensor), y.new_tensor([1, 2]), divmod(y.dim(), 2)


FUNCTIONS = {
    "nested cond": lambda x: torch.cond(
        x.sum() > 0, lambda t: torch.cond(t.max() > 9, torch.sin, torch.cos, (t,)), torch.exp, (x,)
    ),
    "while_loop": lambda x: torch.while_loop(lambda n, t: n < 3, lambda n, t: (n + 1, t * 2), (torch.tensor(0), x)),
    "map": lambda x: map_rows(lambda row, other: row + other.sum(), x, x * 2),
    "scan": lambda x: scan(lambda carry, row: (carry + row, carry * row), torch.zeros(3), x),
    "associative_scan": lambda x: associative_scan(lambda a, b: a + b, x, 0, combine_mode="generic"),
    "checkpoint": lambda x: checkpoint(torch.sigmoid, x, use_reentrant=False),
    "autograd.Function": lambda x: HalfGradient.apply(x),
    "nested region": lambda x: region(region(x)),
    "custom operator": lambda x: accumulate(x.clone(), x, 2.0),
    "vmap": lambda x: torch.vmap(lambda row: row.dot(row))(x),
    "autocast": under(lambda: torch.autocast("cpu")),
    "no_grad": under(torch.no_grad),
    "in-place": assigning,
}
DYNAMO_ONLY = {
    "nested vmap": lambda x: torch.vmap(torch.vmap(torch.sin), in_dims=1)(x),
    "grad": lambda x: torch.func.grad(lambda t: t.sin().sum())(x),
    "jvp": lambda x: torch.func.jvp(torch.sin, (x,), (x,)),
    "jacrev": lambda x: torch.func.jacrev(torch.sin)(x),
    "forward AD": dual,
    "inference_mode": under(torch.inference_mode),
    "sdpa_kernel": under(functools.partial(sdpa_kernel, SDPBackend.MATH)),
    "functions of Python": lambda x: (
        F.interpolate(x[None], scale_factor=2),
        torch.einsum("ij,jk", x, x),
        x.norm(),
        x.split(2),
    ),
    "checks": lambda x: (torch._check(x.shape[0] > 1), torch._assert(x.dim() == 2, "rank"), x + 1)[2],
    "distributions": lambda x: torch.distributions.Normal(x, 1.0, validate_args=False).log_prob(x * 2),
}
FRONT_ENDS = {
    "dynamo": lambda fn, x: via_dynamo(fn, x, dynamic=True),
    "export": lambda fn, x: via_export(Holder(lambda m, x: fn(x)), x),
    "make_fx": lambda fn, x: (
        make_fx(torch.func.functionalize(fn) if fn is assigning else fn, tracing_mode="symbolic")(x),
        (x,),
    ),
}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_front_end_needs_no_trust(name, front_end):
    assert_runs_the_same(*FRONT_ENDS[front_end](FUNCTIONS[name], torch.randn(3, 3)))


@pytest.mark.parametrize("name", DYNAMO_ONLY)
def test_what_dynamo_inlines_needs_no_trust(name):
    assert_runs_the_same(*FRONT_ENDS["dynamo"](DYNAMO_ONLY[name], torch.randn(3, 3)))


@pytest.mark.parametrize("name", ["custom operator", "nested cond", "autocast", "scan"])
def test_functionalized_programs(name):
    x = torch.randn(3, 3)
    program = torch.export.export(Holder(lambda m, x: FUNCTIONS[name](x)), (x,)).run_decompositions()
    assert gp.differences(round_trip(program).module()(x), program.module()(x)) == []


def test_a_joint_graph():
    from torch._functorch.aot_autograd import aot_export_module

    net, x = Holder(lambda m, x: (m.layer(x).square().sum(),), layer=nn.Linear(3, 2)), torch.randn(2, 3)
    gm, _ = aot_export_module(net, (x,), trace_joint=True, output_loss_index=0)
    assert_runs_the_same(gm, (*(p.detach() for p in net.parameters()), x))


@pytest.mark.slow
def test_functional_collectives(tmp_path):
    start = """
        import sys, torch, torch.distributed as dist, graphpickle as gp
        from tests.support.gloo import exit_rank
        dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/{sys.argv[2]}", rank=0, world_size=1)
        path = f"{sys.argv[1]}/graphs.gpk"
        """
    save = """
        from torch.distributed import _functional_collectives as collectives
        from torch.fx.experimental.proxy_tensor import make_fx
        from tests.inputs.hard_graphs import via_dynamo

        def fn(x):
            total = collectives.all_reduce(x, "sum", dist.group.WORLD)
            return (collectives.all_gather_tensor(total, 0, dist.group.WORLD) + 1,)

        gp.dump([via_dynamo(fn, torch.ones(2))[0], make_fx(fn)(torch.ones(2))], path)
        """
    load = """
        for gm in gp.load(path):
            assert "all_reduce" in gm.code
            assert gm(torch.ones(2))[0].tolist() == [2, 2]
        """
    for step, code in (("save", save), ("load", load)):
        run_python(start + code + "exit_rank()", tmp_path, step, env={"GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.slow
def test_a_triton_kernel_is_saved_by_name_and_not_by_position(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "kernels.py").write_text(
        "import triton\n\n@triton.jit\ndef fill(x): pass\n\n@triton.jit\ndef other(x): pass\n"
    )
    start = """
        import torch, kernels, graphpickle as gp
        from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table as table
        """
    save = """
        graph = torch.fx.Graph()
        kernel, constants = table.add_kernel(kernels.fill), table.add_constant_args({"n": 2})
        positions = {"kernel_idx": kernel, "constant_args_idx": constants}
        graph.call_function(torch.ops.higher_order.triton_kernel_wrapper_mutation, (), positions)
        gp.dump(graph, "graph.gpk")
        """
    load = """
        table.add_kernel(kernels.other), table.add_constant_args({})
        assert gp.untrusted_names("graph.gpk") == ["kernels.fill"]
        (node,) = gp.load("graph.gpk", trusted=["kernels"]).nodes
        assert table.get_kernel(node.kwargs["kernel_idx"]) is kernels.fill
        assert table.get_constant_args(node.kwargs["constant_args_idx"]) == {"n": 2}
        """
    for code in (save, load):
        run_python(start + code, cwd=tmp_path)
