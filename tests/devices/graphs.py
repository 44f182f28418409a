"""Graphs and comparisons that the tests of devices share. Nothing here needs a GPU."""

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import graphpickle
from graphpickle import GraphPickler, Options

NO_METADATA = Options(node_metadata_key_filter=lambda key: False)


def moved(obj, device, options=None, **arguments):
    """`obj` on another device, after checking that the result can be saved and loaded again without trust."""
    result = graphpickle.loads(graphpickle.dumps(obj, options), device=device, **arguments)
    assert not graphpickle.untrusted_names(graphpickle.dumps(result))
    return result


def fake_like(tensor, device, mode):
    meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return FakeTensor(mode, meta, torch.device(device))


def by_hand(function, *inputs, device="cuda:0"):
    """The graph of a function of operators that cannot run here. With a device, its inputs have fake examples."""
    graph, mode = fx.Graph(), FakeTensorMode()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = [fx.Proxy(graph.placeholder(f"input_{index}"), tracer) for index in range(len(inputs))]
    for proxy, tensor in zip(proxies, inputs, strict=True):
        if device:
            proxy.node.meta["val"] = fake_like(tensor, device, mode)
    graph.output(tracer.create_arg(function(*proxies)))
    return fx.GraphModule(nn.Module(), graph)


def faked_on_cuda(function, *inputs):
    """The graph with the shapes and strides that torch's own fake CUDA kernels give."""
    with FakeTensorMode() as mode:
        return make_fx(function)(*(fake_like(tensor, "cuda:0", mode) for tensor in inputs))


def with_gradients(function):
    """A function that also returns the gradients of all its inputs, for a fixed loss."""

    def joint(*inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        outputs = tree_leaves(function(*inputs))
        return *outputs, *torch.autograd.grad(sum(output.sin().sum() for output in outputs), inputs)

    return joint


def targets(gm):
    return [str(node.target) for node in gm.graph.nodes if node.op in ("call_function", "call_method")]


def example_devices(root):
    """The devices of the examples of every graph below `root`."""
    graphs = [module.graph for module in root.modules() if isinstance(module, fx.GraphModule)]
    values = [node.meta.get(key) for graph in graphs for node in graph.nodes for key in ("val", "example_value")]
    return {str(value.device) for value in tree_leaves(values) if isinstance(value, torch.Tensor)}


def assert_matches(actual, expected, tolerance=None):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        allowed = tolerance or (3e-2 if wanted.dtype in (torch.float16, torch.bfloat16) else 1e-4)
        got, wanted = got.detach().cpu().double(), wanted.detach().cpu().double()
        assert (got - wanted).norm() <= allowed * wanted.norm()


def assert_examples_are_true(gm, inputs):
    """Every node has an example, of the shape and dtype that it really computes."""

    class Checker(fx.Interpreter):
        def run_node(self, node):
            value = super().run_node(node)
            if isinstance(value, torch.Tensor) and node.users and node.op != "output":
                example = node.meta["val"]
                assert (example.shape, example.dtype) == (value.shape, value.dtype), node
            return value

    Checker(gm).run(*inputs)


class SelfAttention(nn.Module):
    """Has tied weights, a view among its buffers, a factory call and the CPU's attention kernel."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner, self.outer = nn.Linear(16, 16), nn.Linear(16, 16)
        self.outer.weight = self.inner.weight
        self.register_buffer("table", torch.randn(2, 16))
        self.register_buffer("row", self.table[1])

    def forward(self, x):
        heads = (self.inner(x) + torch.arange(16) / 16).unflatten(2, (2, 8)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        mixed = self.outer(attended.transpose(1, 2).contiguous().view(x.shape))
        return (mixed.unsqueeze(2) * self.table).sum(2) + self.row


def assert_keeps_node_kinds(device):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    traced = fx.symbolic_trace(ThenRelu(model).to(device))
    loaded = GraphPickler.loads(GraphPickler.dumps(traced), fake_mode=FakeTensorMode())
    assert [node.op for node in loaded.graph.nodes] == [node.op for node in traced.graph.nodes]
    assert graphpickle.node_kinds(loaded) == graphpickle.node_kinds(traced)
    assert {tensor.device.type for tensor in loaded.state_dict().values()} == {device}
    x = torch.randn(2, 3, 6, 6).to(device)
    assert_matches(loaded(x), traced(x))


class ThenRelu(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return torch.relu(self.body(x))
