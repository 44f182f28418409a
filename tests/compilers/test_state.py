"""Metadata that changes what torch does is kept, or the dump is refused. What is dropped changes nothing."""

import copy
import functools
import pickle
import threading
import warnings

import pytest
import torch
from functorch.compile import min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.split_module import split_module
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import graphpickle as gp
from graphpickle._torch import transient
from tests.compilers.pipeline import Compiler, assert_compiles_the_same
from tests.support.processes import run_python
from tests.support.round_trips import holding, round_trip

pytestmark = pytest.mark.filterwarnings("error::graphpickle.MetadataWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@torch.library.custom_op("graphpickle_tests::first_in_memory", mutates_args=())
def first_in_memory(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.shape[1],), (1,)).clone()


first_in_memory.register_fake(lambda x: x.new_empty(x.shape[1]))


@pytest.mark.slow
def test_a_custom_operator_gets_the_strides_that_it_had():
    def function(x):
        return first_in_memory((x.t() * 2).contiguous())

    x = torch.arange(12.0).view(3, 4)
    compiler = Compiler(("aot", "post_grad"), builds_kernels=True)
    with compiler.active(), torch._inductor.config.patch(pattern_matcher=False):
        assert torch.equal(torch.compile(function, backend=compiler)(x), function(x))


def keep_matmuls():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


def with_checkpointed_graph(context_fn, use):
    def function(x):
        return checkpoint(lambda x: (x @ x).sin().cos(), x, use_reentrant=False, context_fn=context_fn)

    def backend(gm, inputs):
        use(gm, inputs)
        return gm

    torch.compile(function, backend=backend, fullgraph=True)(torch.randn(4, 4, requires_grad=True))


@pytest.mark.parametrize("context_fn", [keep_matmuls, functools.partial(keep_matmuls)], ids=["function", "partial"])
def test_a_checkpoint_policy_needs_trust_and_saves_the_same_activations(context_fn):
    forwards = []

    def record(gm, inputs):
        forwards.append(gm.code)
        return gm

    def use(gm, inputs):
        payload = gp.dumps(gm)
        assert gp.untrusted_names(payload) == [f"{__name__}.keep_matmuls"]
        with pytest.raises(gp.UntrustedError, match="keep_matmuls"):
            gp.loads(payload)
        for graph in (gm, gp.loads(payload, trusted=[keep_matmuls])):
            aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)(graph, inputs)

    with_checkpointed_graph(context_fn, use)
    assert forwards[0] == forwards[1]


def test_a_checkpoint_policy_that_cannot_be_saved_refuses_the_dump():
    graphs = []
    with_checkpointed_graph(lambda: keep_matmuls(), lambda gm, inputs: graphs.append(gm))
    with pytest.raises(gp.UnsupportedValueError, match=r"meta\['_checkpoint_context_fn'\].*lambda.*module level"):
        gp.dumps(graphs[0])


def test_state_on_a_node_is_refused_with_its_path_unless_the_filter_drops_it():
    gm = holding()
    next(iter(gm.graph.nodes)).meta["eager_input_vals"] = ((threading.Lock(),), {})
    assert gp.debug_dumps(gm) == "root.graph['x'].meta['eager_input_vals'][0][0]"
    assert gp.debug_dumps(gm, gp.Options(node_metadata_key_filter=lambda key: key != "eager_input_vals")) is None


def test_untrusted_names_covers_the_classes_of_example_values():
    graphs = []
    pair = TwoTensor(torch.ones(2), torch.ones(2))
    torch.compile(lambda x: x + 1, backend=lambda gm, inputs: graphs.append(gm) or gm)(pair)
    names = gp.untrusted_names(gp.dumps(graphs[0]))
    assert names == ["torch.testing._internal.two_tensor.TwoTensor"]
    round_trip(graphs[0], trusted=names)


IMAGES = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def small_model(training):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4)).train(
        training
    )


def eager_flow(training):
    model = quantization.QuantWrapper(small_model(training))
    model.module[1] = nn.Identity()
    model.qconfig = quantization.get_default_qat_qconfig() if training else quantization.get_default_qconfig()
    prepare = quantization.prepare_qat if training else quantization.prepare
    return prepare(model), lambda prepared: quantization.convert(prepared.eval())


def fx_flow(training):
    if training:
        mapping, prepare = quantization.get_default_qat_qconfig_mapping(), quantize_fx.prepare_qat_fx
    else:
        mapping, prepare = quantization.get_default_qconfig_mapping(), quantize_fx.prepare_fx
    return prepare(small_model(training), mapping, (IMAGES,)), quantize_fx.convert_fx


def pt2e_flow(training):
    pytest.importorskip("torchao")
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(training))
    prepare = quantize_pt2e.prepare_qat_pt2e if training else quantize_pt2e.prepare_pt2e
    model = small_model(training)
    model[1] = nn.Identity()  # folding it in training takes torchao twenty seconds
    exported = torch.export.export(model, (IMAGES,)).module()
    return prepare(exported, quantizer), quantize_pt2e.convert_pt2e


def calibrate_or_train(model, training):
    loss = model(IMAGES * 3).square().sum()
    if training:
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True], ids=["calibration", "training"])
@pytest.mark.parametrize("flow", [eager_flow, fx_flow, pt2e_flow])
def test_a_model_saved_between_prepare_and_convert(flow, training):
    prepared, convert = flow(training)
    prepared(IMAGES)
    payload = gp.dumps(prepared)
    names = gp.untrusted_names(payload)
    assert [name for name in names if not name.startswith("torchao.")] == []
    loaded = round_trip(prepared, trusted=names)
    converted = []
    for model in (prepared, loaded):
        calibrate_or_train(model, training)
        converted.append(convert(model))
    if flow is not eager_flow:
        assert gp.node_kinds(converted[0]) == gp.node_kinds(converted[1])
    assert torch.equal(converted[0](IMAGES), converted[1](IMAGES))
    with warnings.catch_warnings():  # a quantizer's notes may refer to nodes that converting has erased
        warnings.simplefilter("ignore" if flow is pt2e_flow else "error", gp.MetadataWarning)
        assert torch.equal(gp.loads(gp.dumps(converted[0]))(IMAGES), converted[0](IMAGES))


MATCHING = """
    import sys, torch, graphpickle
    from torchao.quantization import pt2e

    def matched_nodes(*programs):
        results = []
        for program in programs:
            logged = pt2e.prepare_for_propagation_comparison(program.module())
            logged(torch.ones(2, 2))
            results.append(pt2e.extract_results_from_loggers(logged))
        return len(pt2e.compare_results(*results))

    if sys.argv[1] == "save":
        layers = torch.nn.Linear(2, 2), torch.nn.ReLU(), torch.nn.Linear(2, 2)
        reference = torch.export.export(torch.nn.Sequential(*layers), (torch.ones(2, 2),))
        lowered = reference.run_decompositions()
        graphpickle.dump(reference.run_decompositions({}).run_decompositions({}), "reference.gpk")
        graphpickle.dump(lowered, "lowered.gpk")
        print(matched_nodes(reference, lowered), matched_nodes(reference, graphpickle.load("lowered.gpk")))
    else:
        print(matched_nodes(graphpickle.load("reference.gpk"), graphpickle.load("lowered.gpk")))
"""


@pytest.mark.slow
def test_the_numeric_debugger_matches_nodes_here_and_in_another_process(tmp_path):
    pytest.importorskip("torchao")
    assert run_python(MATCHING, "save", cwd=tmp_path).split() == ["3", "3"]
    assert run_python(MATCHING, "load", cwd=tmp_path).split() == ["3"]


@pytest.mark.parametrize("key", ["eager_input_vals", "target_dtype_info", "arg_kwarg_vals"])
def test_differences_sees_a_key_that_the_codec_is_made_to_drop(key, monkeypatch):
    from graphpickle._codec.graphs import metadata

    monkeypatch.setattr(metadata, "TRANSIENT_NODE_META", {key})
    gm = holding()
    next(iter(gm.graph.nodes)).meta[key] = 1
    assert gp.differences(gm, gp.loads(gp.dumps(gm))) == [f"root.graph['x'].meta['{key}']: only in the first: 1"]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x, scale):
        return self.layer(x).relu() * scale + torch.tensor(2.0).item()


def dynamos_graph():
    """Holds Dynamo's links, and fake tensors with memos and known values. Its compilation is over."""
    graphs = []

    def backend(gm, inputs):
        links = {node: node.meta["grapharg"] for node in gm.graph.find_nodes(op="placeholder")}
        gm.meta["tracing_context"] = gm.tracing_context = torch._guards.TracingContext.get()
        gm.fake_mode, gm._backend_id = gm.tracing_context.fake_mode, "compiled"
        graphs.append((gm, links, inputs))
        return gm

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        torch.compile(Scaled(), backend=backend, fullgraph=True)(torch.ones(2, 3), torch.tensor(0.5))
    ((gm, links, inputs),) = graphs
    for node, link in links.items():
        node.meta["grapharg"] = link
    return gm, inputs


def edited_graph():
    """Holds what tracing, splitting, editing and compiling leave behind."""
    gm = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(3, 3), nn.ReLU()))
    split_module(gm, gm, lambda node: 0)
    for node in gm.graph.nodes:
        node.meta["proxy"] = torch.fx.Proxy(node)
    for register in ("replace_node", "create_node", "erase_node", "deepcopy"):
        getattr(gm, f"_register_{register}_hook")(lambda *args, **kwargs: None)
    gm._tracer_extras = {"meta_args": {}}
    layer = gm.get_submodule("0")
    layer.compile(backend="eager")
    layer.extra_repr = lambda: "replaced"
    torch._dynamo.mark_static_address(layer.weight)
    torch._dynamo.maybe_mark_dynamic(layer.bias, 0)
    return gm, [torch.ones(2, 3)]


def test_each_name_that_is_dropped_is_on_one_of_these_graphs():
    present = set()
    for gm, _ in (dynamos_graph(), edited_graph()):
        present.update(gm.meta, vars(gm.graph), *(vars(module) for module in gm.modules()))
        present.update(*((*node.meta, *vars(node)) for node in gm.graph.nodes))
    dropped = set().union(
        *(names for group, names in vars(transient).items() if group.startswith(("TRANS", "DERIVED")))
    )
    assert dropped - present <= {"_prologue_start", "shape_env", "_dynamo_mutated_input_indices", "target_dtype_info"}


@pytest.mark.slow
@pytest.mark.parametrize("build", [dynamos_graph, edited_graph])
def test_a_graph_compiles_the_same_without_what_is_dropped(build):
    gm, inputs = build()
    loaded = round_trip(gm)
    expected = gm(*inputs)
    with Compiler().active(), torch._dynamo.config.patch(capture_scalar_outputs=True):
        torch.testing.assert_close(torch._inductor.compile(loaded, inputs)(*inputs), expected)
        torch.testing.assert_close(torch.compile(gp.loads(gp.dumps(gm)), backend="aot_eager")(*inputs), expected)
    plain = gp.loads(gp.dumps(gm), meta=False)
    torch.testing.assert_close(pickle.loads(pickle.dumps(copy.deepcopy(plain)))(*inputs), expected)


def test_memos_of_fake_tensors_are_not_missed_inside_a_compilation():
    def function(x, scale, mask):
        return x[mask].sum() * scale + x[mask].mean() + torch.tensor(2.0).item()

    def build():
        return function, [((torch.randn(4), scale, torch.tensor([True, False] * 2)), {}) for scale in (0.5, 1.5)]

    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        assert_compiles_the_same(build, dynamic=True)


def test_an_attribute_of_a_graph_is_left_out_with_a_warning():
    gm = make_fx(lambda x: x + 1)(torch.ones(1))
    gm.graph.stage = 2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = gp.loads(gp.dumps(gm))
    assert ["'stage'" in str(warning.message) for warning in caught] == [True]
    assert gp.differences(gm, loaded) == ["root.graph.stage: only in the first: 2"]
