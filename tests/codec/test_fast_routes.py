"""Each use of a private API for speed gives what the plain route gives."""

import pytest
import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import graphpickle as gp
from benchmarks import workloads
from graphpickle._codec.torch_private import nodes
from graphpickle._torch import fakes, tensors
from tests.inputs.hard_graphs import CASES
from tests.support.round_trips import TRUSTED, round_trip

BUILDERS = {**CASES, "llama": lambda: workloads.llama_dynamo(1)}


def test_this_torch_takes_the_fast_routes():
    assert nodes.direct_route_works() and fakes.stamping_works()


def bookkeeping(graph):
    return (
        len(graph.nodes),
        [
            (node.name, [user.name for user in node.users], node.all_input_nodes.__repr__(), node._sort_key)
            for node in graph.nodes
        ],
        {key: [node.name for node in group] for key, group in graph._find_nodes_lookup_table.table.items() if group},
    )


@pytest.mark.parametrize("name", BUILDERS)
def test_both_routes_give_the_same_objects(name, monkeypatch):
    payload = gp.dumps(BUILDERS[name]()[0])
    fast = gp.loads(payload, trusted=TRUSTED)
    monkeypatch.setattr(nodes, "direct_route_works", lambda: False)
    monkeypatch.setattr(fakes, "stamping_works", lambda: False)
    plain = gp.loads(payload, trusted=TRUSTED)
    assert gp.differences(fast, plain) == []
    assert bookkeeping(fast.graph) == bookkeeping(plain.graph)
    lazily_generated = fast.code
    assert plain.recompile().src == lazily_generated


def test_memory_by_address_is_the_tensors():
    tensor = torch.arange(9, dtype=torch.uint8)
    assert tensors.host_memory(tensor.data_ptr(), 9) == tensor.numpy().tobytes()


@pytest.mark.skipif(not hasattr(fake_tensor, "CppFakeTensorMode"), reason="this torch has no CppFakeTensorMode")
@pytest.mark.parametrize("name", ["tied_weights", "symint_floor_division", "no_grad_region", "vmap_region"])
def test_the_fake_mode_written_in_cpp(name):
    gm, _ = CASES[name]()
    mode = fake_tensor.CppFakeTensorMode(shape_env=ShapeEnv())
    loaded = gp.loads(gp.dumps(gm), mode, fake=True)
    values = [
        *loaded.parameters(),
        *(node.meta.get(key) for node in loaded.graph.nodes for key in ("val", "example_value")),
    ]
    assert {fake_tensor.maybe_get_fake_mode(value) for value in values if torch.is_tensor(value)} == {mode}
    assert gp.differences(gp.loads(gp.dumps(loaded)), gp.loads(gp.dumps(gm), fake=True)) == []


def test_stamped_tensors_have_their_own_storages_and_versions():
    with fake_tensor.FakeTensorMode():
        saved = [torch.empty(2, 3), torch.empty(2, 3)]
    first, second = gp.loads(gp.dumps(saved))
    first.add_(1)
    assert (first._version, second._version) == (1, 0)
    assert first.untyped_storage() is not second.untyped_storage()


def test_layers_share_a_row_of_attributes_only_if_those_are_the_same():
    layers = [torch.nn.ReLU() for _ in range(6)]
    for layer, size in zip(layers, [(1, 1), (1, 1), (True, 1), (1.0, 1), [1, 1], [1, 1]], strict=True):
        layer.size = size
    loaded = round_trip(layers)
    assert loaded[4].size is not loaded[5].size


def test_neighbouring_stacks_that_only_compare_equal_stay_apart():
    gm = torch.fx.symbolic_trace(lambda x: x.neg().neg().neg())
    a, b = ("a", torch.nn.ReLU), ("b", "Block")
    stacks = [{"a": a, "b": b}, {"b": b, "a": a}, {"a": ("a", 1)}, {"a": ("a", True)}, [a, b]]
    for node, stack in zip(gm.graph.nodes, stacks, strict=True):
        node.meta["nn_module_stack"] = stack
    assert [repr(node.meta["nn_module_stack"]) for node in gp.loads(gp.dumps(gm)).graph.nodes] == list(
        map(repr, stacks)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_strict", [False, True])
def test_fake_views_keep_their_bases_and_storages_among_real_tensors(is_strict):
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=not is_strict):
        mode = fake_tensor.FakeTensorMode()
    with mode:
        first, second = torch.empty(2, 3), torch.empty(2, 3)
        fakes_ = [first, first.view(2, 3), second, second[0], first[0]]
    saved = [item for fake in fakes_ for item in (fake, torch.ones(2))]
    first, alias, second, row_of_second, row_of_first = gp.loads(gp.dumps(saved), mode)[::2]
    for view, base in ((alias, first), (row_of_first, first), (row_of_second, second)):
        assert view._base is base and view.untyped_storage() is base.untyped_storage()
    assert first.untyped_storage() is not second.untyped_storage()
    assert (row_of_first.shape, second.untyped_storage().nbytes()) == ((3,), 24)
