"""node.meta and gm.meta: kept where they can be, and never a reason to refuse or to trust."""

import dataclasses
import threading

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.shape_prop import ShapeProp, TensorMetadata

import graphpickle as gp
from tests.inputs.hard_graphs import CASES, Gate, Holder, via_dynamo
from tests.support.payloads import tables_of
from tests.support.processes import run_python
from tests.support.round_trips import TRUSTED, holding, round_trip


@dataclasses.dataclass
class Placement:
    stage: int


def first_meta(gm):
    return next(iter(gm.graph.nodes)).meta


def test_provenance_is_kept_by_name_without_trust():
    class Local(nn.Module):
        def forward(self, x):
            return x + 1

    gm = fx.symbolic_trace(nn.Sequential(Local(), Holder(lambda m, x: x * 2), nn.ReLU()))
    payload = gp.dumps(gm)
    assert gp.untrusted_names(payload) == []

    def classes(loaded):
        return [cls for node in loaded.graph.nodes for _, cls in node.meta.get("nn_module_stack", {}).values()]

    local = f"{Local.__module__}.{Local.__qualname__}"
    assert classes(round_trip(gm)) == [local, "tests.inputs.hard_graphs.Holder", nn.ReLU]
    assert classes(gp.loads(payload, trusted=TRUSTED)) == [local, Holder, nn.ReLU]


def test_what_cannot_be_kept_is_left_out_with_one_warning():
    gm, clean = holding(), holding()
    first_meta(gm).update(lock=[torch.ones(2), threading.Lock()], callback=lambda: 0, kept=1, graph=holding())
    first_meta(gm)[3] = "not a string key"
    first_meta(gm)["stranger"] = next(iter(holding().graph.nodes))
    gm.meta["module"] = Gate()
    with pytest.warns(gp.MetadataWarning) as caught:
        payload = gp.dumps(gm)
    (warning,) = caught
    assert "['lock', 'callback', 'graph', '3', 'stranger', 'module']" in str(warning.message)
    assert warning.filename == __file__
    first_meta(clean)["kept"] = 1
    assert payload == gp.dumps(clean)


def test_users_types_in_metadata_need_trust_only_to_be_rebuilt():
    gm = holding()
    first_meta(gm).update(custom={"at": [Placement(2)]}, other="kept")
    payload = gp.dumps(gm)
    assert gp.untrusted_names(payload) == []
    with pytest.warns(gp.MetadataWarning, match=r"\['custom'\].*trusted=\[.*Placement") as caught:
        assert first_meta(gp.loads(payload)) == {"other": "kept"}
    assert [warning.filename for warning in caught] == [__file__]
    round_trip(gm, trusted=[Placement])


def test_each_node_owns_its_metadata():
    gm = fx.symbolic_trace(nn.Sequential(Holder(lambda m, x: x.sin().cos())))
    ShapeProp(gm).propagate(torch.ones(2))
    for node in gm.graph.nodes:
        node.meta["custom"] = {"stage": 0}
    _, sin, cos, _ = round_trip(gm).graph.nodes
    assert type(sin.meta) is dict
    sin.meta["nn_module_stack"].clear()
    sin.meta["custom"].clear()
    assert cos.meta["nn_module_stack"] and cos.meta["custom"]


def test_filters_mean_what_they_mean_in_torch():
    gm, _ = CASES["symint_floor_division"]()
    loaded = gp.loads(gp.dumps(gm, gp.Options(node_metadata_key_filter=lambda key: key == "val")))
    assert {key for node in loaded.graph.nodes for key in node.meta} == {"val"}
    seen = []
    gp.dumps(gm, gp.Options(ops_filter=lambda name: seen.append(name) or True))
    assert "torch.ops.aten.sum.default" in seen and all(name.startswith("torch.ops.aten.") for name in seen)
    with pytest.raises(
        gp.UnsupportedValueError, match=r"graph\['sum_1'\].target: ops_filter refuses torch.ops.aten.sum"
    ):
        gp.dumps(gm, gp.Options(ops_filter=lambda name: "sum" not in name))
    first_meta(gm)["stranger"] = next(iter(holding().graph.nodes))
    assert first_meta(gp.loads(gp.dumps(gm, gp.Options(ignore_raw_node=True))))["stranger"] is None


def test_a_graph_saved_inside_a_backend_drops_live_state_silently():
    loaded = []

    def backend(gm, example_inputs):
        assert any("grapharg" in node.meta for node in gm.graph.nodes)
        loaded.append(round_trip((gm, example_inputs))[0])
        return loaded[0]

    model, x = nn.Sequential(nn.Linear(3, 3), Gate()), torch.randn(4, 3)
    torch._dynamo.reset()
    assert torch.equal(torch.compile(model, backend=backend, dynamic=True)(x), model(x))
    assert not any("grapharg" in node.meta for node in loaded[0].graph.nodes)


def test_graphs_saved_inside_aot_autograd_compilers():
    from functorch.compile import aot_function, make_boxed_func

    def compiler(gm, example_inputs):
        payload = gp.dumps(gm)
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            loaded = gp.loads(payload)
        assert gp.differences(gm, loaded) == []
        return make_boxed_func(loaded)

    x = torch.randn(3, 3, requires_grad=True)
    (gradient,) = torch.autograd.grad(aot_function(lambda t: (t @ t).tanh().sum(), compiler, dynamic=True)(x), x)
    assert torch.equal(gradient, torch.autograd.grad((x @ x).tanh().sum(), x)[0])


@pytest.mark.slow
def test_a_load_without_fake_tensors_imports_neither_dynamo_nor_sympy(tmp_path):
    pair = via_dynamo(lambda x: torch.nn.functional.pad(x.relu(), (1, x.shape[0])), torch.randn(3), dynamic=True)
    gp.dump(pair, tmp_path / "dynamo.gpk")
    gp.dump(CASES["symint_floor_division"](), tmp_path / "export.gpk")
    gp.dump(CASES["tied_weights"](), tmp_path / "traced.gpk")
    run_python(
        """
        import sys
        import graphpickle

        assert "torch" not in sys.modules
        for name, meta in (("dynamo", False), ("export", False), ("traced", True)):
            gm, args = graphpickle.load(f"{sys.argv[1]}/{name}.gpk", meta=meta)
            gm(*args)
            assert meta or not any(node.meta for node in gm.graph.nodes)
        assert not {"sympy", "torch._dynamo"} & set(sys.modules)
        """,
        tmp_path,
    )


def test_attributes_of_nodes_are_left_out_with_a_warning():
    gm = holding()
    next(iter(gm.graph.nodes)).tag = "first"
    with pytest.warns(gp.MetadataWarning, match="'tag': it is an attribute of a node"):
        gp.dumps(gm)


def test_addresses_stay_out_of_provenance():
    gm = torch._dynamo.export(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))(torch.ones(2))[0]
    assert " at 0x" in str([source.target for node in gm.graph.nodes for source in node.meta.get("from_node", ())])
    assert " at 0x" not in str(tables_of(gp.dumps(round_trip(gm))).values)


@pytest.mark.parametrize("direction", [1, -1])
def test_descriptions_that_differ_in_one_size_stay_apart(direction):
    symbol = ShapeEnv().create_unbacked_symint()
    sizes = [symbol, -1, symbol - symbol + 4, 4][::direction]
    gm = fx.symbolic_trace(lambda x: x.relu().neg())
    for node, size in zip(gm.graph.nodes, sizes, strict=True):
        node.meta["tensor_meta"] = TensorMetadata(torch.Size([size]), torch.float32, False, (1,), None, False, {})
    payload = gp.dumps(gm)
    loaded = gp.loads(payload)
    found = [node.meta["tensor_meta"].shape[0] for node in loaded.graph.nodes]
    assert [(type(size), str(size)) for size in found] == [(type(size), str(size)) for size in sizes]
    assert gp.dumps(loaded) == payload
