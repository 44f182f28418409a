"""Every place where a device hides, in the graphs of every front end."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import graphpickle
from graphpickle import DeviceError, GraphPickleError, Options
from tests.devices.graphs import (
    NO_METADATA,
    SelfAttention,
    assert_keeps_node_kinds,
    assert_matches,
    by_hand,
    example_devices,
    moved,
    targets,
)
from tests.inputs.cuda_graphs import recorded
from tests.inputs.hard_graphs import CASES, via_dynamo
from tests.support.devices import EVERY_DEVICE

aten = torch.ops.aten


def call(x, function, *args, **kwargs):
    """A node for a call that has no traced argument."""
    return x.tracer.create_proxy("call_function", function, args, kwargs)


ON_CUDA = {
    "method": lambda x: x.cuda(),
    "method_with_index": lambda x: x.cuda(0, True),
    "method_with_device": lambda x: x.cuda(device=torch.device("cuda:0"), non_blocking=True),
    "method_with_node": lambda x: x.cuda(x.device),
    "unbound_method": lambda x: call(x, torch.Tensor.cuda, x),
    "string": lambda x: x.to("cuda:0", torch.float32),
    "keyword": lambda x: x.to(device="cuda"),
    "index": lambda x: x.to(0),
    "object": lambda x: x.to(torch.device("cuda")),
    "legacy_name": lambda x: x.double().type("torch.cuda.FloatTensor"),
    "factory": lambda x: x * torch.ones(x.shape, device="cuda"),
    "factory_with_index": lambda x: x * x.new_ones(3, device=0),
    "constructor": lambda x: x.to(call(x, torch.device, "cuda", 0)),
    "converter": lambda x: call(x, torch.as_tensor, x, device="cuda"),
    "operator_position": lambda x: aten.to.device(x, "cuda", torch.float32),
    "assertion": lambda x: (aten._assert_tensor_metadata.default(x, device=torch.device("cuda:0")), x)[1],
    "pinned": lambda x: (x.cpu().pin_memory() * torch.ones(x.shape, pin_memory=True)).cuda(),
}


@pytest.mark.parametrize("device", ["cpu", {"cuda:0": "cpu"}], ids=["single", "map"])
@pytest.mark.parametrize("name", ON_CUDA)
def test_a_graph_with_no_weights_and_no_metadata_leaves_cuda(name, device):
    x = torch.randn(3)
    assert_matches(moved(by_hand(ON_CUDA[name], x, device=None), device)(x), x)


@pytest.mark.parametrize("name", sorted(ON_CUDA.keys() - {"method_with_node"}))
def test_another_index_changes_only_the_index(name):
    gm = by_hand(ON_CUDA[name], torch.ones(3), device=None)
    loaded = moved(gm, "cuda:1")
    assert "cuda:1" in loaded.code or "index=1" in loaded.code
    assert len(targets(loaded)) == len(targets(gm))
    if name != "legacy_name":
        assert targets(loaded) == targets(gm)


ON_THE_CPU = {
    "method": lambda x: x.cpu(),
    "legacy_name": lambda x: x.type("torch.FloatTensor"),
    "default": lambda x: torch.ones(x.shape),
    "default_of_operator": lambda x: aten.arange.default(x.shape[0]),
    "default_of_packet": lambda x: aten.full([x.shape[0]], 2.0),
    "none": lambda x: torch.zeros(x.shape, device=None),
    "literal": lambda x: call(x, torch.tensor, [1.0, 2.0]),
    "converted_literal": lambda x: call(x, torch.as_tensor, [1.0, 2.0]),
    "normal": lambda x: torch.normal(call(x, torch.normal, 0.0, 1.0, (3,)), 1.0),
    "converted_range": lambda x: call(x, torch.as_tensor, range(3)),
    "window": lambda x: call(x, torch.signal.windows.hann, 4),
    "frequencies": lambda x: call(x, torch.fft.fftfreq, 4),
}


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_what_the_cpu_made_by_default_follows_the_graph(name):
    gm = by_hand(ON_THE_CPU[name], torch.ones(3), device=None)
    assert moved(gm, "meta")(torch.ones(3, device="meta")).is_meta
    assert moved(gm, "cpu").code == gm.code


@pytest.mark.parametrize("constructor", [torch.Tensor, torch.LongTensor, torch.BoolTensor])
def test_a_legacy_constructor_needs_no_trust_and_stays_on_the_cpu(constructor):
    payload = graphpickle.dumps(by_hand(lambda x: x * call(x, constructor, [1, 0, 1]), torch.ones(3), device=None))
    assert graphpickle.loads(payload)(torch.ones(3)).tolist() == [1, 0, 1]
    with pytest.raises(DeviceError, match="works only on cpu"):
        graphpickle.loads(payload, device="meta")


def test_text_that_only_looks_like_a_device_stays():
    gm = by_hand(lambda x: (x.to("cuda"), "cuda", call(x, torch._assert, True, "cuda")), torch.ones(1), device=None)
    gm.label, gm.device = "cuda", torch.device("cuda")
    loaded, note = moved((gm, "cuda"), "cpu")
    assert (loaded(torch.ones(1))[1], loaded.label, note, loaded.device) == (
        "cuda",
        "cuda",
        "cuda",
        torch.device("cpu"),
    )
    assert "_assert(True, 'cuda')" in loaded.code


@pytest.mark.parametrize("how", [{}, {"meta": False}, {"options": NO_METADATA}], ids=["meta", "no_meta", "none_saved"])
def test_a_trip_to_the_host_is_left_alone(how):
    loaded = moved(recorded()["round_trip_to_host"][0], "xpu", **how)
    copies = loaded.graph.find_nodes(op="call_function", target=aten._to_copy.default)
    assert [str(node.kwargs["device"]) for node in copies] == ["cpu", "xpu:0"]


def test_metadata_that_is_not_loaded_still_tells_the_main_device():
    gm = by_hand(lambda x: x.cpu() + torch.ones(x.shape), torch.ones(1))
    assert moved(gm, "xpu", meta=False).code == gm.code


@pytest.mark.parametrize("to_host", [lambda x: x.cpu(), lambda x: x.to("cpu"), lambda x: x.to(torch.device("cpu"))])
def test_a_copy_between_devices_stays_a_copy_on_one(to_host):
    x = torch.zeros(2)
    assert moved(by_hand(lambda x: to_host(x).add_(1), x), "cpu")(x).tolist() == [1, 1]
    assert x.tolist() == [0, 0]


class Branching(SelfAttention):
    def forward(self, x):
        x = super().forward(x)
        with torch.no_grad():
            shift = torch.ones(16, device=x.device)
        return torch.cond(x.sum() > 0, lambda x: x + torch.ones(16), lambda x: x - torch.eye(16)[0], (x + shift,))


def exported(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim("length", min=2, max=99)},))


@pytest.mark.parametrize("lowered", [False, True], ids=["as_exported", "lowered"])
def test_a_program_goes_to_cuda_and_comes_back(lowered):
    model, x = Branching(), torch.randn(2, 5, 16)
    program = exported(model, x)
    program = program.run_decompositions({}) if lowered else program
    on_cuda = moved(program, "cuda:1", Options(tensors="external"), fake=True)
    on_cuda.validate()
    assert example_devices(on_cuda.graph_module) == {"cuda:1"}
    assert {str(tensor.device) for tensor in tree_leaves((on_cuda.state_dict, on_cuda.example_inputs))} == {"cuda:1"}
    assert not any("cpu" in module.code for module in on_cuda.graph_module.modules())
    back = moved(on_cuda.graph_module, "cpu")
    weights = [program.state_dict[spec.target] for spec in program.graph_signature.input_specs[:-1]]
    for given in (x, -x, torch.randn(2, 7, 16)):
        assert_matches(back(*weights, given), model(given))


def test_a_program_whose_output_is_translated_keeps_its_signature():
    class Kernel(nn.Module):
        def forward(self, x):
            return aten._scaled_dot_product_flash_attention_for_cpu.default(x, x, x)

    x = torch.randn(1, 2, 4, 8)
    program = moved(torch.export.export(Kernel(), (x,)), "meta")
    program.validate()
    outputs = program.run_decompositions().module()(x.to("meta"))
    assert [(out.shape, out.stride()) for out in outputs] == [(out.shape, out.stride()) for out in Kernel()(x)]


FRONT_ENDS = {
    "symbolic_trace": lambda model, x: (fx.symbolic_trace(model), (x,)),
    "make_fx": lambda model, x: (make_fx(model)(x), (x,)),
    "dynamo": via_dynamo,
    "export": lambda model, x: (exported(model, x).module(), (x,)),
}


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_every_front_end_runs_on_meta(name):
    gm, inputs = moved(FRONT_ENDS[name](SelfAttention(), torch.randn(2, 5, 16)), "meta")
    (output,) = tree_leaves(gm(*inputs))
    assert output.is_meta and output.shape == (2, 5, 16)
    assert example_devices(gm) <= {"meta"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the fake tensors on cuda")
@pytest.mark.parametrize("name", CASES)
def test_every_hard_graph_loads_onto_a_fake_gpu(name):
    payload = graphpickle.dumps(CASES[name]())
    gm, inputs = graphpickle.loads(payload, device="cuda:1", fake=True, trusted=graphpickle.untrusted_names(payload))
    tensors = [value for value in (*gm.parameters(), *gm.buffers(), *tree_leaves(inputs)) if torch.is_tensor(value)]
    assert {str(tensor.device) for tensor in tensors} | example_devices(gm) == {"cuda:1"}


def test_tied_weights_and_views_stay_shared():
    loaded = moved(fx.symbolic_trace(SelfAttention()), "cuda", fake=True)
    assert loaded.inner.weight is loaded.outer.weight and loaded.inner.weight.is_cuda
    assert torch._C._is_alias_of(loaded.row, loaded.table) and loaded.row.storage_offset() == 16


def region(kind, *settings):
    def cast_product(x):
        state = call(x, _enter_autocast, kind, *settings)
        result = x @ x
        call(x, _exit_autocast, state)
        return result

    return cast_product


@pytest.mark.parametrize("device", ["cuda:0", None], ids=["examples", "no_examples"])
@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ((), torch.float16),
        ((None, True, None), torch.float16),
        ((torch.bfloat16, True, None), torch.bfloat16),
        ((None, False, None), torch.float32),
    ],
)
def test_autocast_keeps_its_dtype_on_the_cpu(settings, dtype, device):
    x = torch.ones(2, 2)
    assert moved(by_hand(region("cuda", *settings), x, device=device), "cpu")(x).dtype == dtype


def test_a_nested_region_takes_the_dtype_of_the_outer_one():
    def nested(x):
        state = call(x, _enter_autocast, "cuda", torch.bfloat16)
        inner = region("cuda")(x)
        call(x, _exit_autocast, state)
        return inner, region("cuda")(x)

    x = torch.ones(2, 2)
    assert [out.dtype for out in moved(by_hand(nested, x), "cpu")(x)] == [torch.bfloat16, torch.float16]


class Casting(nn.Module):
    def forward(self, x):
        with torch.autocast("cpu"):
            return F.linear(x, x)


@pytest.mark.parametrize("name", ["dynamo", "export"])
def test_autocast_of_a_front_end_goes_to_cuda_and_comes_back(name):
    x = torch.ones(3, 4)
    on_cuda = moved(FRONT_ENDS[name](Casting(), x)[0], "cuda")
    assert "'cuda'" in on_cuda.code and "'cpu'" not in on_cuda.code and "bfloat16" in on_cuda.code
    assert_matches(moved(on_cuda, "cpu")(x), Casting()(x))


class Normalizing(nn.Module):
    def forward(self, x):
        with torch.autocast("cpu"):
            return F.linear(x, x).softmax(1), F.layer_norm(F.linear(x, x), [3]).float()


@pytest.mark.parametrize("name", ["dynamo", "export"])
def test_what_only_the_new_autocast_covers_is_cast_back(name):
    x = torch.randn(3, 4)
    on_cuda = moved(FRONT_ENDS[name](Normalizing(), x)[0], "cuda")
    graphs = [module.graph for module in on_cuda.modules() if isinstance(module, fx.GraphModule)]
    covered = [node for graph in graphs for node in graph.nodes if re.search("softmax|layer_norm", str(node.target))]
    assert [(user.target, user.args[1]) for node in covered for user in node.users] == [
        (aten.to.dtype, torch.bfloat16)
    ] * 2
    assert_matches(moved(on_cuda, "cpu")(x), Normalizing()(x))


def test_what_only_the_saved_autocast_covered_keeps_its_dtype():
    def normalize(x):
        state = call(x, _enter_autocast, "cuda")
        result = x.softmax(0)
        result.node.meta["val"] = x.node.meta["val"].float()
        call(x, _exit_autocast, state)
        return result

    x = torch.randn(5, dtype=torch.float16)
    assert_matches(moved(by_hand(normalize, x), "cpu", meta=False)(x), x.float().softmax(0))


def test_autocast_that_would_change_its_meaning_is_refused():
    x = torch.ones(2, 2)
    idle = by_hand(region("cpu"), x)
    with pytest.raises(DeviceError, match="had no effect on cuda tensors"):
        moved(idle, "cpu")
    assert moved(idle, {"cuda": "cpu", "cpu": "cpu"})(x).dtype == torch.bfloat16
    with pytest.raises(DeviceError, match="meta has no autocast"):
        moved(by_hand(region("cuda"), x), "meta")
    with pytest.raises(DeviceError, match=r"cannot cast to torch\.float32"):
        moved(by_hand(region("cuda", torch.float32), x), "cpu")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.tracer.create_proxy("call_method", "cuda", (x, [x], None, 3), {}),
        lambda x: call(x, aten.cudnn_batch_norm.default, x),
        lambda x: call(x, aten._cudnn_rnn_backward.default, *[x] * 22),
        lambda x: call(x, aten._scaled_dot_product_flash_attention.default, 1, "two", None),
        lambda x: (x.cuda(), call(x, _exit_autocast), call(x, torch.Tensor.cuda)),
    ],
)
def test_nonsense_arguments_raise_our_error_or_load(function):
    try:
        moved(by_hand(function, torch.ones(1)), "cpu").graph.lint()
    except GraphPickleError as error:
        assert "cannot be moved" in str(error) or "invalid" in str(error)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: call(x, aten.mm.dtype, False, x, torch.float32), "a constant where a tensor belongs"),
        (lambda x: call(x, aten.mm.dtype, x, x, -1), "-1 where a dtype belongs"),
    ],
)
def test_a_rule_runs_no_operator_on_a_payloads_constants(function, problem):
    with pytest.raises(DeviceError, match=problem):
        moved(by_hand(function, torch.ones(1)), "cpu")


def test_a_failed_move_leaves_the_callers_fake_mode_as_it_was():
    gm = make_fx(lambda x: x + 1, tracing_mode="symbolic")(torch.ones(3))
    with gm.graph.inserting_before(gm.graph.output_node()):
        gm.graph.call_function(aten.mkldnn_rnn_layer.default, (next(iter(gm.graph.nodes)),))
    mode = FakeTensorMode()
    with pytest.raises(DeviceError):
        graphpickle.loads(graphpickle.dumps(gm), mode, device="meta")
    assert mode.shape_env is None


@pytest.mark.parametrize("device", EVERY_DEVICE)
def test_a_traced_model_keeps_its_node_kinds(device):
    assert_keeps_node_kinds(device)
