"""The smaller rules, the rules that users add, and what is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import graphpickle
from graphpickle import DeviceError, UsageError
from tests.devices.graphs import (
    assert_examples_are_true,
    assert_matches,
    by_hand,
    faked_on_cuda,
    moved,
    targets,
    with_gradients,
)

aten = torch.ops.aten
with_and_without_examples = pytest.mark.parametrize("device", ["cuda:0", None], ids=["examples", "no_examples"])


def randoms(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def grid_sample(x, theta):
    grid = aten.cudnn_affine_grid_generator.default(theta, 2, 3, 4, 4)
    result = aten.cudnn_grid_sampler.default(x, grid)
    grads = aten.cudnn_grid_sampler_backward.default(x, grid, result.cos())
    return result, grads[0], aten.cudnn_affine_grid_generator_backward.default(grads[1], 2, 3, 4, 4)


def rms_norm(x, weight):
    out = aten._fused_rms_norm.default(x, [3, 4], weight, 0.01)
    grads = aten._fused_rms_norm_backward.default(out[0].cos(), x, [3, 4], out[1], weight, [True, True])
    return out[0], grads[0], grads[1]


def batch_norm(x, weight, bias):
    out = aten.miopen_batch_norm.default(x, weight, bias, None, None, True, 0.1, 1e-5)
    grads = aten.miopen_batch_norm_backward.default(x, out[0].cos(), weight, None, None, out[1], out[2], 1e-5)
    return out[0], grads[0], grads[1], grads[2]


def widening(name):
    def softmax(x):
        result = getattr(aten, name).default(x, 1, True)
        return result, getattr(aten, f"{name}_backward_data").default(result.cos(), result, 1, torch.float16)

    return softmax


ONES, TWOS = [1, 1], [2, 2]
CASES = {
    "grid_sample": (
        grid_sample,
        with_gradients(lambda x, theta: F.grid_sample(x, F.affine_grid(theta, (2, 3, 4, 4), True), align_corners=True)),
        randoms((2, 3, 4, 4), (2, 2, 3)),
    ),
    "rms_norm": (rms_norm, with_gradients(lambda x, w: F.rms_norm(x, [3, 4], w, 0.01)), randoms((2, 3, 4), (3, 4))),
    "half_rms_norm_of_small_values": (
        lambda x: aten._fused_rms_norm.default(x / 1000, [4], None, None)[0],
        lambda x: F.rms_norm(x.float() / 1000, [4]).bfloat16(),
        randoms((3, 4), dtype=torch.bfloat16),
    ),
    "batch_norm": (
        batch_norm,
        with_gradients(lambda x, w, b: F.batch_norm(x, None, None, w, b, True)),
        randoms((4, 3, 2), 3, 3),
    ),
    "softmax": (
        widening("_softmax"),
        with_gradients(lambda x: x.softmax(1, dtype=torch.float32)),
        randoms((3, 4), dtype=torch.float16),
    ),
    "log_softmax": (
        widening("_log_softmax"),
        with_gradients(lambda x: x.log_softmax(1, dtype=torch.float32)),
        randoms((3, 4), dtype=torch.float16),
    ),
    "binding": (
        lambda x, w: torch.cudnn_convolution(x, w, ONES, TWOS, ONES, 1, False, False, False),
        lambda x, w: F.conv2d(x, w, None, 2, 1),
        randoms((1, 2, 5, 5), (3, 2, 3, 3)),
    ),
    "transposed_convolution": (
        lambda x, w: aten.cudnn_convolution_transpose(x, w, [0, 0], ONES, TWOS, ONES, 1, False, False, False),
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 0, 1),
        randoms((1, 2, 5, 5), (2, 3, 3, 3)),
    ),
    "miopen_transposed": (
        lambda x, w, b: aten.miopen_convolution_transpose(x, w, b, [0, 0], ONES, TWOS, ONES, 1, False, False),
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 0, 1),
        randoms((1, 2, 5, 5), (2, 3, 3, 3), 3),
    ),
    "fused_convolutions": (
        lambda x, w, b: aten.cudnn_convolution_add_relu.default(
            x, w, aten.cudnn_convolution_relu.default(x, w, None, TWOS, ONES, ONES, 1), 2, b, TWOS, ONES, ONES, 1
        ),
        lambda x, w, b: (F.conv2d(x, w, b, 2, 1) + 2 * F.conv2d(x, w, None, 2, 1).relu()).relu(),
        randoms((1, 2, 5, 5), (3, 2, 3, 3), 3),
    ),
    "depthwise": (
        lambda x, w, b: aten._conv_depthwise2d.default(x, w, [3, 3], b, TWOS, ONES, ONES),
        lambda x, w, b: F.conv2d(x, w, b, 2, 1, groups=2),
        randoms((1, 2, 5, 5), (4, 1, 3, 3), 4),
    ),
    "products": (
        lambda c, a, b: (aten.mm.dtype(a, b, torch.float32), aten.addmm.dtype(c, a, b, torch.float32, alpha=2)),
        lambda c, a, b: (a.float() @ b.float(), c.float() + 2 * a.float() @ b.float()),
        randoms((2, 4), (2, 3), (3, 4), dtype=torch.bfloat16),
    ),
    "dropout": (
        lambda x: (out := aten._fused_dropout.default(x, 0.25))[0] - aten._masked_scale.default(x, out[1], 4.0) + x,
        lambda x: x,
        randoms(40),
    ),
}


@with_and_without_examples
@pytest.mark.parametrize("name", CASES)
def test_a_cuda_operator_runs_on_the_cpu(name, device):
    on_cuda, reference, inputs = CASES[name]
    assert_matches(moved(by_hand(on_cuda, *inputs, device=device), "cpu")(*inputs), reference(*inputs))


def test_batch_norm_updates_its_statistics_even_if_its_result_is_unused():
    def update(x, weight, mean, variance):
        aten.cudnn_batch_norm.default(x, weight, weight, mean, variance, True, 0.3, 1e-5)

    x = randoms((4, 3, 2, 2), dtype=torch.float16)[0]
    actual, expected = ([torch.zeros(3), torch.ones(3)] for _ in range(2))
    moved(by_hand(update, x, torch.ones(3), *actual), "cpu")(x, torch.ones(3), *actual)
    F.batch_norm(x.float(), *expected, training=True, momentum=0.3)
    assert_matches(actual, expected)


def test_the_backward_of_batch_norm_in_evaluation():
    def joint(x, weight, mean, variance):
        out = aten.cudnn_batch_norm.default(x, weight, mean, mean, variance, False, 0.1, 1e-5)
        statistics = mean, variance, out[1], out[2]
        grads = aten.native_batch_norm_backward.default(out[0].cos(), x, weight, *statistics, False, 1e-5, [True] * 3)
        return out[0], grads[0], grads[1]

    x, weight, mean = randoms((4, 3, 2, 2), 3, 3)
    inputs = x.half(), weight, mean, mean.exp()
    expected = with_gradients(lambda x, weight: F.batch_norm(x, *inputs[2:], weight, mean))(*inputs[:2])
    assert_matches(moved(by_hand(joint, *inputs), "cpu")(*inputs), expected, 3e-2)


def test_a_forward_graph_returns_what_its_backward_graph_was_traced_for():
    x = randoms((1, 2, 4, 8), dtype=torch.float16)[0]
    gm = faked_on_cuda(lambda x: aten._scaled_dot_product_flash_attention.default(x, x, x)[6:8], x)
    expected = [(node.meta["val"].shape, node.meta["val"].dtype) for node in gm.graph.output_node().args[0]]
    assert [(output.shape, output.dtype) for output in moved(gm, "cpu")(x)] == expected


def test_lengths_stay_on_the_host():
    gm = by_hand(lambda x, lengths: aten._pack_padded_sequence.default(x, lengths, False), *randoms(1, 1), device=None)
    (pack,) = moved(gm, "cuda").graph.find_nodes(op="call_function", target=aten._pack_padded_sequence.default)
    assert pack.args[1].kwargs == {"device": torch.device("cpu")}


def test_channels_last_survives_for_a_later_view():
    def normalize(x, weight):
        result = aten.cudnn_batch_norm.default(x, weight, weight, None, None, True, 0.1, 1e-5)[0]
        return result.permute(0, 2, 3, 1).view(2, -1)

    x, weight = randoms((2, 3, 4, 4), 3)
    x = x.contiguous(memory_format=torch.channels_last)
    expected = F.batch_norm(x, None, None, weight, weight, True).permute(0, 2, 3, 1).flatten(1)
    assert_matches(moved(faked_on_cuda(normalize, x, weight), "cpu")(x, weight), expected)


def test_an_ordinary_softmax_is_left_alone():
    gm = faked_on_cuda(lambda x: x.softmax(0), torch.ones(3))
    assert targets(moved(gm, "cpu")) == targets(gm) == ["aten._softmax.default"]


@pytest.fixture
def cuda_only(request):
    """A custom operator that has a kernel for CUDA alone."""
    name = request.node.name.partition("[")[0]
    with torch.library._scoped_library("graphpickle_devices", "FRAGMENT") as library:
        library.define(f"{name}(Tensor x, float factor=2.0, *, str device='cuda') -> (Tensor, Tensor)")
        library.impl(name, lambda x, *_, **__: (x, x), "CUDA")
        library.impl(name, lambda x, *_, **__: (torch.empty_like(x), x.t().contiguous().t()), "Meta")
        yield getattr(torch.ops.graphpickle_devices, name).default


def test_a_users_rule_translates_a_custom_operator(cuda_only):
    x = torch.randn(2, 3)
    gm = faked_on_cuda(lambda x: (*cuda_only(x, device="cuda:0"), cuda_only(x, 3.0)[0]), x)
    with pytest.raises(DeviceError, match=r"no kernel for cpu[\s\S]*device_rule"):
        moved(gm, "cpu")
    seen = []

    @graphpickle.device_rule(cuda_only, source=" CUDA", target="cpu")
    def scale(x, factor, *, device):
        seen.append(device)
        return x * factor, x

    loaded = moved(gm, "cpu")
    assert seen == ["cuda:0", "cuda"]
    assert_matches(loaded(x), (x * 2, x, x * 3))
    assert loaded(x)[1].stride() == (1, 2)
    assert_examples_are_true(loaded, [x])
    assert targets(moved(gm, "cuda:1")) == targets(gm)


def test_a_rule_that_refuses_or_fails_names_the_nodes(cuda_only):
    gm = by_hand(lambda x: (cuda_only(x, 1.0), cuda_only(x, 5.0)), torch.ones(2, 2))

    @graphpickle.device_rule(cuda_only.name())
    def refuse(x, factor, *, device):
        raise DeviceError(f"{factor} is too much")

    with pytest.raises(DeviceError, match=r"1.0 is too much\n.*5.0 is too much"):
        moved(gm, "cpu")
    graphpickle.device_rule(cuda_only.overloadpacket)(lambda: None)
    graphpickle.device_rule(cuda_only)(lambda: None)
    with pytest.raises(DeviceError, match="its rule failed with TypeError"):
        moved(gm, "cpu")


def test_a_rule_needs_an_operator_and_known_devices():
    with pytest.raises(UsageError, match="not an operator"):
        graphpickle.device_rule("relu")
    with pytest.raises(DeviceError, match="known ones"):
        graphpickle.device_rule(aten.relu.default, source="gpu")


def test_every_node_without_a_translation_is_listed():
    def kernels(x):
        aten.record_stream.default(x, None)
        aten._cudnn_ctc_loss.default(x, x, [1], [1], 0, True, True)
        return aten.batch_norm_stats.default(x, 0.1), aten.batch_norm_stats.default(x.relu(), 0.1)

    gm = by_hand(kernels, torch.ones(2))
    with gm.graph.inserting_before(gm.graph.output_node()):
        gm.graph.call_function(torch.ops.higher_order.run_and_save_rng_state, (aten._fused_dropout.default,))
    with pytest.raises(DeviceError) as caught:
        moved(gm, "cpu")
    listed = [line.split("'")[1] for line in str(caught.value).splitlines()[1:-1]]
    assert listed == [node.name for node in gm.graph.nodes if node.op == "call_function" and "relu" not in node.name]
    assert targets(moved(gm, "cuda:1")) == targets(gm)


def test_a_triton_kernel_is_refused():
    triton_kernels = pytest.importorskip("tests.devices.triton_kernels")
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation

    graph = fx.Graph()
    indices = {
        "kernel_idx": kernel_side_table.add_kernel(triton_kernels.fill),
        "constant_args_idx": kernel_side_table.add_constant_args({}),
    }
    arguments = {"grid": [(1,)], "tma_descriptor_metadata": {}, "kwargs": {"out": graph.placeholder("x")}}
    graph.output(graph.call_function(triton_kernel_wrapper_mutation, kwargs=indices | arguments))
    payload = graphpickle.dumps(fx.GraphModule(nn.Module(), graph))
    with pytest.raises(DeviceError, match="a Triton kernel works only on cuda"):
        graphpickle.loads(payload, device="cpu", trusted=graphpickle.untrusted_names(payload))


@pytest.mark.parametrize("trace", [fx.symbolic_trace, lambda function: make_fx(function)(torch.ones(2))])
def test_a_dtype_that_the_device_lacks_is_refused(trace):
    with pytest.raises(DeviceError, match=r"node '(double|_to_copy)'.*mps has no float64"):
        moved(trace(lambda x: x.double().float()), "mps", fake=True)
    with pytest.raises(DeviceError, match="a stored tensor: mps has no float64"):
        moved(torch.ones(2).double(), "mps", fake=True)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (torch.Generator, "Generator"),
        (lambda: torch.ones(2).to_mkldnn(), "mkldnn"),
        (lambda: by_hand(lambda x: torch.ops.quantized.add(x, x, 1.0, 0), torch.ones(2), device="cpu"), "only on cpu"),
    ],
)
def test_what_belongs_to_the_cpu_is_refused(make, problem):
    with pytest.raises(DeviceError, match=problem):
        moved(make(), "meta")


def test_the_nodes_that_rules_add_count_against_the_limit():
    gm = by_hand(rms_norm, *CASES["rms_norm"][2])
    with pytest.raises(graphpickle.LimitError, match="max_nodes"):
        moved(gm, "cpu", limits={"max_nodes": len(gm.graph.nodes) + 5})


def test_meta_tensors_are_not_given_made_up_data():
    gm = fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2, device="meta")))
    with pytest.raises(DeviceError, match="no data to move"):
        moved(gm, "cpu")
    assert moved(gm, "cpu", fake=True).get_parameter("0.weight").device.type == "cpu"
