"""Real data on the emulated NPU. test_processes.py runs each function here, in a process that has installed it."""

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import graphpickle
from graphpickle import DeviceError, Options
from tests.devices.graphs import (
    SelfAttention,
    assert_keeps_node_kinds,
    assert_matches,
    example_devices,
    moved,
    with_gradients,
)
from tests.devices.test_arguments import FRONT_ENDS, Normalizing
from tests.inputs.cuda_graphs import recorded
from tests.inputs.emulated_npu import description_of
from tests.inputs.hard_graphs import via_dynamo

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function.__name__)
    return function


def on_npu(tensors):
    return [tensor.to("npu") for tensor in tensors]


def assert_shares_like_the_model(gm):
    assert gm.inner.weight is gm.outer.weight
    assert gm.row.data_ptr() == gm.table[1].data_ptr()


@scenario
def node_kinds():
    assert_keeps_node_kinds("npu")


@scenario
def cpu_to_npu_and_back_by_every_front_end():
    model, x = SelfAttention(), torch.randn(2, 5, 16)
    program = torch.export.export(model, (x,))
    for gm, inputs in (
        (fx.symbolic_trace(model), (x,)),
        (make_fx(model)(x), (x,)),
        via_dynamo(model, x),
        (program, (x,)),
        (program.run_decompositions(), (x,)),
    ):
        for device in ("npu", "cpu"):
            gm, inputs = moved((gm, inputs), device)
            runnable = gm if isinstance(gm, nn.Module) else gm.module()
            (output,) = torch.utils._pytree.tree_leaves(runnable(*inputs))
            assert output.device.type == device
            assert {name.partition(":")[0] for name in example_devices(runnable)} <= {device}
            assert_matches(output, model(x))


@scenario
def sharing_survives_both_ways():
    gm = fx.symbolic_trace(SelfAttention())
    there = moved(gm, " NPU ")
    assert_shares_like_the_model(there)
    assert_shares_like_the_model(moved(there, None))
    back = moved(there, {"npu": "cpu"})
    assert_shares_like_the_model(back)
    assert torch.equal(back.table, gm.table) and torch.equal(back.inner.weight, gm.inner.weight)


@scenario
def traced_on_the_npu():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval(), torch.randn(2, 3, 5, 5)
    expected = model(x)
    gm = make_fx(model.to("npu"))(x.to("npu"))
    assert_matches(moved(gm, "cpu")(x), expected)


@scenario
def cuda_to_npu():
    for gm, inputs, expected in recorded().values():
        for meta in (True, False):
            assert_matches(moved(gm, {"cuda": "npu"}, meta=meta)(*on_npu(inputs)), expected)


@scenario
def backward_graphs_of_the_cpus_kernels():
    layer = nn.LSTM(8, 8, batch_first=True)

    def attend(x):
        heads = layer(x)[0].unsqueeze(1)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    x = torch.randn(2, 3, 8)
    gm = make_fx(with_gradients(attend))(x)
    assert "mkldnn_rnn_layer_backward" in gm.code and "for_cpu_backward" in gm.code
    assert_matches(moved(gm, "npu")(x.to("npu")), gm(x))


@scenario
def weights_of_every_size_and_from_a_state_dict():
    model = nn.Sequential(nn.Linear(1500, 1500), nn.Linear(1500, 1))
    model.register_buffer("nothing", torch.empty(0))
    expected = model.state_dict()
    for options, state in (
        (None, None),
        (Options(compress_weights=False), None),
        (Options(tensors="external"), expected),
    ):
        loaded = moved(model, "npu", options, state_dict=state).state_dict()
        assert all(
            tensor.device.type == "npu" and torch.equal(tensor.cpu(), expected[key]) for key, tensor in loaded.items()
        )
        assert description_of(loaded["0.weight"]) == (torch.float32, (1500, 1500))


@scenario
def a_storage_arrives_in_the_shape_of_the_tensor_that_fills_it():
    table = torch.randn(6, 4)
    cases = {
        "small": ([torch.randn(3, 1, 5).half()], (3, 1, 5)),
        "large": ([torch.randn(700, 500)], (700, 500)),
        "bytes": ([torch.randint(0, 9, (4, 8), dtype=torch.uint8)], (4, 8)),
        "scalar": ([torch.tensor(2.0)], ()),
        "transposed": ([torch.randn(4, 6).t()], (4, 6)),
        "after_a_view": ([table[1], table, table.t()], (6, 4)),
        "with_gaps": ([torch.randn(9)[::2]], None),
        "expanded": ([torch.randn(3).expand(2, 3)], None),
    }
    for name, (saved, shape) in cases.items():
        loaded = graphpickle.loads(graphpickle.dumps(saved), device="npu")
        for got, wanted in zip(loaded, saved, strict=True):
            assert torch.equal(got.cpu(), wanted) and got.stride() == wanted.stride(), name
            assert shape is None or description_of(got) == (wanted.dtype, shape), name


@scenario
def autocast_keeps_its_dtypes_though_the_emulator_casts_nothing():
    for name in ("dynamo", "export"):
        x = torch.randn(3, 4)
        assert_matches(moved(FRONT_ENDS[name](Normalizing(), x)[0], "npu")(x.to("npu")), Normalizing()(x))


@scenario
def fake_cuda_beside_the_npu():
    """Without a GPU, torch aborts here unless its CUDA device guard has been replaced."""
    gm, inputs = moved(via_dynamo(SelfAttention(), torch.randn(2, 5, 16)), "cuda", fake=True)
    assert example_devices(gm) == {str(tensor.device) for tensor in inputs} == {"cuda:0"}


@scenario
def what_the_npu_lacks():
    graphpickle.register_fake_npu()  # which leaves a real one alone
    with pytest.raises(DeviceError, match="npu:1"):
        moved(torch.ones(1), "npu:1")
    with pytest.raises(DeviceError, match="npu has no sparse kernels"):
        moved(torch.eye(2).to_sparse(), "npu")
    assert moved(torch.ones(1), 0).device == torch.device("npu:0")
