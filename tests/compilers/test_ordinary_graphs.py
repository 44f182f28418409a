"""Graphs that compilers have every day are not refused, and need no trust where they are made of torch alone."""

import statistics
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import aot_eager
from torch._library import opaque_object
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.hop_db import hop_db

import graphpickle as gp
from tests.compilers.pipeline import Compiler, outcome, reloaded
from tests.support.payloads import with_text_replaced
from tests.support.processes import run_python
from tests.support.round_trips import round_trip

pytestmark = pytest.mark.filterwarnings("error::graphpickle.MetadataWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def reloading(trusted=()):
    def reload(gm, inputs):
        assert set(gp.untrusted_names(gp.dumps(gm))) <= set(trusted)
        return reloaded(gm, inputs, trusted)

    return lambda gm, inputs: aot_eager(reload(gm, inputs), inputs, fw_compiler=reload, bw_compiler=reload)


def dynamos_graph(function, *args):
    graphs = []
    torch.compile(function, backend=lambda gm, inputs: graphs.append(gm) or gm, fullgraph=True)(*args)
    return graphs[0]


def with_numpy(x, a):
    y = np.ones(3, dtype=np.float32) + a.astype(np.float64).T[0] + np.linalg.norm(a)
    y[0] = np.float32(2)
    y += 1
    return torch.from_numpy(y) + x.numpy().sum(), x / np.sqrt(x.shape[-1]), a > 1, np.fft.fft(a).real


def test_dynamos_numpy_wrappers():
    args = torch.ones(3), np.arange(9.0).reshape(3, 3)
    result = torch.compile(with_numpy, backend=reloading(), fullgraph=True)(*args)
    torch.testing.assert_close(result, with_numpy(*args))


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("linalg.norm", "random.seed", gp.MissingNameError),
        ("linalg.norm", "torch.load", gp.MissingNameError),
        ("astype", "__init__", gp.MissingNameError),
        ("iadd", "methodcaller", gp.MissingNameError),
        ("T", "__class__", gp.UntrustedError),
    ],
)
def test_a_numpy_wrapper_reaches_nothing_else(old, new, error):
    payload = gp.dumps(dynamos_graph(with_numpy, torch.ones(3), np.ones((3, 3))))
    with pytest.raises(error, match=new):
        gp.loads(with_text_replaced(payload, old, new))


@pytest.mark.slow
def test_a_frozen_graph_with_fused_lowerings():
    def build():
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.Tanh(), nn.Flatten(2))
        return model.extend([nn.Linear(36, 4), nn.GELU()]).eval(), [((torch.randn(2, 3, 8, 8),), {})]

    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        plain, loaded = (outcome(Compiler(levels, builds_kernels=True), build) for levels in ((), ("post_grad",)))
    assert "mkldnn_fusion" in plain["code"][0] or not torch.backends.mkldnn.is_available()
    assert gp.differences(plain, loaded) == []


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="this torch has no MKL")
def test_a_weight_that_is_packed_for_mkl_is_right_wherever_it_loads():
    weight, x = torch.randn(24, 36), torch.randn(16, 36)
    root, graph = nn.Module(), torch.fx.Graph()
    root.register_buffer("packed", torch.ops.mkl._mkl_reorder_linear_weight(weight, 16))
    root.register_buffer("plain", weight)
    args = graph.placeholder("x"), graph.get_attr("packed"), graph.get_attr("plain"), None, 16
    graph.output(graph.call_function(torch.ops.mkl._mkl_linear.default, args))
    gm = torch.fx.GraphModule(root, graph)
    payload = gp.dumps(gm)
    for loaded in [gp.loads(payload) for _ in range(4)]:
        assert torch.equal(loaded(x), gm(x))


def test_a_pipelines_split_module():
    from torch.distributed.pipelining import SplitPoint, pipeline

    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(2, 2)
    pipe = pipeline(model, (x,), split_spec={"1": SplitPoint.BEGINNING})
    split, whole = round_trip(pipe.split_gm), gp.loads(gp.dumps(pipe), trusted=["torch.distributed.pipelining"])
    assert torch.equal(torch.fx.Interpreter(split).run(x)[0], pipe(x)[0])
    with pytest.raises(RuntimeError, match="Pipe"):
        split(x)
    assert torch.equal(whole(x)[0], pipe(x)[0])


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def test_an_autograd_function_and_its_context():
    x = torch.full((2,), 3.0, requires_grad=True)
    torch.compile(Doubling.apply, backend=reloading(), fullgraph=True)(x).sum().backward()
    assert x.grad.tolist() == [3.0, 3.0]
    graph = torch.fx.Graph()
    graph.output(graph.call_function(torch.autograd.function.FunctionCtx))
    assert type(round_trip(torch.fx.GraphModule({}, graph))()) is torch.autograd.function.FunctionCtx


def test_effect_tokens():
    def function(a):
        return torch.linalg.cholesky(a) + torch.linalg.inv(a)

    def reload(gm, inputs):
        codes.append(gm.code)
        return reloaded(gm, inputs)

    codes = []
    compiled = torch.compile(function, backend=aot_autograd(fw_compiler=reload))
    torch.testing.assert_close(compiled(torch.eye(3) * 2), function(torch.eye(3) * 2))
    if "with_effects" not in codes[0]:
        pytest.skip("this torch drops linalg's checks")
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(-torch.eye(3))


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bias", torch.linspace(-1, 4, 16))

    def forward(self, q):
        mask = create_block_mask(lambda b, h, i, j: self.bias[j] > 0, 1, 1, 16, 16, device="cpu")
        return flex_attention(q, q, q, score_mod=lambda s, b, h, i, j: s + self.bias[j], block_mask=mask)


def test_exported_flex_attention_and_no_other_function_through_its_route():
    q = torch.randn(1, 1, 16, 8)
    program = torch.export.export(Biased(), (q,))
    assert torch.equal(round_trip(program).module()(q), program.module()(q))
    payload, indexing = gp.dumps(program), "torch._dynamo._trace_wrapped_higher_order_op.ModIndex"
    if any(indexing in node.args for gm in program.graph_module.modules() for node in gm.graph.nodes):
        other = with_text_replaced(payload, indexing, "this.Function")
        assert gp.untrusted_names(other) == ["torch.export.custom_ops._call_custom_autograd_function_in_pre_dispatch"]
        with pytest.raises(gp.UntrustedError):
            gp.loads(payload).graph_module.function_const_func_spec0.context.value("this.Function")


@pytest.mark.slow
@pytest.mark.parametrize("operator", hop_db, ids=lambda operator: operator.full_name)
def test_higher_order_operators_need_no_trust_unless_they_run_text(operator):
    needed = set()

    def record(gm, inputs):
        needed.update(names := gp.untrusted_names(gp.dumps(gm)))
        round_trip(gm, trusted=names)
        return gm

    class Traced(Exception):
        """Some of them run only on a GPU."""

    def stop(*args):
        raise Traced

    def backend(gm, inputs):
        aot_eager(record(gm, inputs), inputs, fw_compiler=record)
        return stop

    needs_gradients = operator.name == "register_hook"
    sample = next(iter(operator.sample_inputs("cpu", torch.float32, requires_grad=needs_gradients)))
    first = sample.input if isinstance(sample.input, tuple) else (sample.input,)
    try:
        torch.compile(operator.op, backend=backend)(*first, *sample.args, **sample.kwargs)
        pytest.skip("Dynamo captures no graph of it")
    except Traced:
        assert needed == ({"torch.ops.higher_order.inline_asm_elementwise"} if "asm" in operator.name else set())


@pytest.mark.parametrize(
    "name", ["bucketing._pre_bucket_all_gather", "_dtensor.shard_dim_alltoall", "pippy._pipe_split", "fsdp.chunk_cat"]
)
@pytest.mark.sweep
def test_operators_that_torch_registers_lazily(name):
    payload = with_text_replaced(gp.dumps(torch.ops.aten.relu), "aten.relu", name)
    code = "import sys, graphpickle; print(graphpickle.loads(bytes.fromhex(sys.argv[1])))"
    assert run_python(code, payload.hex()).strip() == name


try:
    from torch._custom_class_base import CustomClassBase as OpaqueBase
except ImportError:
    from torch._opaque_base import OpaqueBase


class Setting(OpaqueBase):
    def __init__(self, factor):
        self.factor = factor

    def __eq__(self, other):
        return isinstance(other, Setting) and self.factor == other.factor

    def __hash__(self):
        return hash(self.factor)

    def __fx_repr__(self):
        return f"Setting({self.factor})", {"Setting": Setting}


class Counter(OpaqueBase):
    def __init__(self, factor):
        self.factor = factor


def register_scaling(kind, typ, old_typ):
    if hasattr(opaque_object, "register_custom_class"):
        opaque_object.register_custom_class(kind, typ=typ)
    else:
        opaque_object.register_opaque_type(kind, typ=old_typ)
    name = f"graphpickle_tests::scale_by_{kind.__name__.lower()}"
    torch.library.define(name, f"(Tensor x, {opaque_object.get_opaque_type_name(kind)} by) -> Tensor")
    torch.library.impl(name, "cpu", lambda x, by: x * by.factor)
    torch.library.register_fake(name, lambda x, by: torch.empty_like(x))
    return getattr(torch.ops.graphpickle_tests, name.partition("::")[2])


SCALINGS = {
    Setting: register_scaling(Setting, "constant", "value"),
    Counter: register_scaling(Counter, "symbolic", "reference"),
}


@pytest.mark.parametrize("kind", SCALINGS)
def test_opaque_objects(kind):
    scale, backend = SCALINGS[kind], reloading([f"{__name__}.{kind.__name__}"])
    compiled = torch.compile(lambda x, by: scale(x, by), backend=backend, fullgraph=True)
    assert [compiled(torch.ones(1), kind(factor)).item() for factor in (2, 3)] == [2.0, 3.0]


def test_an_opaque_constant_cannot_bring_a_statement_into_the_code():
    graph = torch.fx.Graph()
    graph.output(graph.call_function(abs, (Setting("1"),)))
    payload = gp.dumps(graph)
    with pytest.raises(gp.InvalidPayloadError, match="expression"):
        gp.loads(with_text_replaced(payload, "1", "1)\nimport os\n(1"), trusted=[Setting])


def test_script_objects():
    from torch.testing._internal.torchbind_impls import init_torchbind_implementations

    try:
        init_torchbind_implementations()
    except (OSError, RuntimeError):
        pytest.skip("this build of torch lacks its test classes")

    def function(queue, x):
        queue.push(x.sin())
        return queue.pop() + queue.size()

    def reload(gm, inputs):
        names = gp.untrusted_names(gp.dumps(gm))
        assert "torch.classes._TorchScriptTesting._TensorQueue" in names
        return reloaded(gm, inputs, names)

    def backend(gm, inputs):
        return aot_eager(reload(gm, inputs), inputs, fw_compiler=reload)

    queue = torch.classes._TorchScriptTesting._TensorQueue(torch.zeros(1))
    result = torch.compile(function, backend=backend, fullgraph=True)(queue, torch.ones(2))
    assert torch.equal(result, torch.ones(2).sin())


class Settings:
    pass


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (Settings(), r"\.args\[0\]: .*Settings.*attribute of the module"),
        (np.ones(2), r"\.args\[0\]: .*numpy\.ndarray.*attribute of the module"),
        (nn.ReLU(), r"\.args\[0\]: .*ReLU.*attribute of the module"),
        ([(1, statistics.NormalDist())], r"\.args\[0\]\[0\]\[1\]: .*NormalDist"),
        (threading.Lock(), r"lock.*register_type"),
    ],
)
def test_a_refusal_names_the_users_thing_and_a_remedy(value, words):
    graph = torch.fx.Graph()
    graph.output(value)
    with pytest.raises(gp.UnsupportedValueError, match=words):
        gp.dumps(graph)
