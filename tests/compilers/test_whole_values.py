"""An object is saved whole, or refused."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import aot_eager
from torch.testing._internal.two_tensor import TwoTensor

import graphpickle as gp
from tests.compilers.pipeline import reloaded
from tests.support.payloads import with_text_replaced
from tests.support.round_trips import round_trip


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def test_a_condition_that_changes_its_inputs():
    def update(cache, x):
        return torch.cond(x.sum() > 0, lambda c, x: c.add_(x) * 2, lambda c, x: c.sub_(x) * 3, (cache, x))

    cache = torch.ones(2)
    with torch.no_grad():
        try:
            torch.compile(update, backend="aot_eager", fullgraph=True)(torch.ones(2), torch.ones(2))
        except torch._dynamo.exc.TorchDynamoException:
            pytest.skip("this torch lets no branch change an input")
        result = torch.compile(update, backend=aot_autograd(fw_compiler=reloaded))(cache, torch.ones(2))
    assert (result.tolist(), cache.tolist()) == ([4.0, 4.0], [2.0, 2.0])


def test_schemas():
    schema = torch.ops.aten.add_.Tensor._schema
    assert round_trip(schema) == schema
    for deep in ("(" * 100_000 + "int" + ")" * 100_000, "int" + "[]" * 100_000):
        with pytest.raises(gp.InvalidPayloadError, match="nested too deeply"):
            gp.loads(with_text_replaced(gp.dumps(schema), str(schema), f"f({deep} a) -> ()"))


def jagged():
    return torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)


@pytest.mark.parametrize("build", [lambda: TwoTensor(torch.ones(2), torch.ones(2)), jagged], ids=["wrapper", "jagged"])
def test_attributes_of_wrapper_subclasses(build):
    tensor = build()
    tensor.partition_dim, tensor.scale = 1, torch.tensor(0.5)
    loaded = round_trip(tensor, trusted=[TwoTensor])
    assert (loaded.partition_dim, loaded.scale) == (1, 0.5)
    tensor.callback = lambda: None
    assert gp.debug_dumps(tensor) == "root.callback"


def test_attributes_of_a_parameter_that_is_a_wrapper():
    weight = nn.Parameter(TwoTensor(torch.ones(2), torch.ones(2)))
    weight.partition_dim = 1
    loaded = round_trip(weight, trusted=[TwoTensor])
    assert isinstance(loaded, nn.Parameter) and loaded.partition_dim == 1


def test_attributes_of_partials():
    scaled = functools.partial(torch.add, alpha=2)
    scaled.scale = 3
    named = functools.update_wrapper(
        functools.partial(nn.functional.relu, inplace=False), nn.functional.relu, updated=()
    )
    vars(named).update(__annotations__={}, __annotate__=None, __type_params__=())  # as various Pythons set them
    loaded, loaded_named = round_trip([scaled, named])
    assert (loaded.scale, loaded_named.__name__, loaded_named.__wrapped__) == (3, "relu", nn.functional.relu)


def read_only(array):
    array.flags.writeable = False
    return array


ARRAYS = {
    "Fortran order": lambda: np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "transposed": lambda: np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
    "reversed": lambda: np.arange(6, dtype=np.int16)[::-2],
    "broadcast": lambda: np.broadcast_to(np.arange(3.0), (1000, 3)),
    "read only": lambda: read_only(np.arange(3.0)),
    "of a tensor": lambda: torch.arange(6.0).view(2, 3).t()[1:].numpy(),
    "of bytes": lambda: np.frombuffer(b"abcdefgh", np.uint16),
    "empty": lambda: np.ones((3, 0), order="F"),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_the_layout_of_an_array(name):
    array = ARRAYS[name]()
    loaded = round_trip(array)
    assert np.array_equal(loaded, array)
    for flag in ("F_CONTIGUOUS", "C_CONTIGUOUS", "WRITEABLE"):
        assert loaded.flags[flag] == array.flags[flag]


@pytest.mark.parametrize("order", "CF")
def test_arrays_that_share_memory(order):
    whole = np.zeros((2, 4), order=order)
    row, loaded_whole, column = round_trip([whole[1], whole, whole[:, 2]])
    row[2] = 7
    assert loaded_whole[1, 2] == column[1] == 7


def test_memory_that_is_shared_in_other_ways_is_refused():
    tensor = torch.ones(4)
    for sharing in ([tensor, tensor.numpy()], [tensor.numpy(), tensor[1:].numpy()]):
        with pytest.raises(gp.UnsupportedValueError, match=r"NumPy array.*shares its memory.*copy\(\)"):
            gp.dumps(sharing)
    round_trip([tensor[:2].numpy(), tensor[2:].numpy()])


def test_functionalized_example_values():
    graphs = []
    x = torch._to_functional_tensor(torch.ones(2, 2))
    torch.compile(lambda x: x.clone().add_(1), backend=lambda gm, inputs: graphs.append(gm) or gm)(x)
    loaded = round_trip(graphs[0])
    examples = [node.meta["example_value"] for node in loaded.graph.nodes if node.op != "output"]
    assert examples and all(map(torch._is_functional_tensor, examples))


def test_a_functionalized_tensor_is_saved_with_its_pending_changes_and_its_views_are_refused():
    def change_a_view(x):
        y = x.clone()
        view = y[:1]
        view.add_(1)
        payloads.append(gp.dumps(y))
        assert gp.debug_dumps([y, view]) == gp.debug_dumps([y, y.detach()]) == "root[1]"
        return y

    payloads = []
    torch.func.functionalize(change_a_view)(torch.ones(2))
    assert torch._from_functional_tensor(gp.loads(payloads[0])).tolist() == [2.0, 1.0]


def test_jagged_example_values_at_home_and_in_a_new_mode():
    def check(gm, inputs):
        loaded = round_trip(gm)
        for node, original in zip(loaded.graph.nodes, gm.graph.nodes, strict=True):
            assert node.meta.keys() >= original.meta.keys() & {"val", "example_value"}
            example = node.meta.get("example_value")
            if isinstance(example, torch.Tensor) and example.is_nested:
                with example._values.fake_mode:
                    assert (example + example).shape[1].node.expr == example.shape[1].node.expr
        return reloaded(gm, inputs)

    def backend(gm, inputs):
        return aot_eager(check(gm, inputs), inputs, fw_compiler=check)

    result = torch.compile(lambda x: x.sin() * 2, backend=backend, fullgraph=True)(jagged())
    assert torch.equal(result.values(), jagged().values().sin() * 2)


def test_a_subclass_of_a_numpy_scalar_is_refused():
    class Seconds(np.float64):
        pass

    assert gp.debug_dumps([Seconds(1)]) == "root[0]"


def test_attributes_of_a_program():
    program = torch.export.export(nn.ReLU(), (torch.ones(1),))
    program.note = "kept"
    assert round_trip(program).note == "kept"


@pytest.mark.parametrize("grad_dtype", [torch.float32, None])
def test_the_dtype_of_a_parameters_gradients(grad_dtype):
    model, plain = (nn.Linear(2, 2, bias=False, dtype=torch.bfloat16) for _ in range(2))
    plain.load_state_dict(model.state_dict())
    model.weight.grad_dtype = grad_dtype
    assert "grad_dtype" in gp.differences(model, plain)[0]
    loaded = round_trip(model)
    loaded(torch.ones(2, dtype=torch.bfloat16)).sum().backward()
    assert loaded.weight.grad.dtype == (grad_dtype or torch.bfloat16)

    bare = gp.dumps(model, gp.Options(tensors="external"))
    assert gp.loads(bare, state_dict=plain.state_dict(keep_vars=True)).weight.grad_dtype == grad_dtype
    assert plain.weight.grad_dtype == torch.bfloat16
    example = gp.loads(bare, fake=True).weight
    assert example.grad_dtype == round_trip(example).grad_dtype == grad_dtype


def test_a_view_whose_history_autograd_has_lost():
    base = torch.ones(2, requires_grad=True) * 1
    with torch.no_grad():
        view = base[:1]
    base.mul_(2)
    assert round_trip(view).tolist() == [2.0]


def test_a_gradients_dtype_is_no_route_to_other_names():
    weight = nn.Parameter(torch.ones(2))
    weight.grad_dtype = torch.float64
    with pytest.raises(gp.InvalidPayloadError, match="no dtype"):
        gp.loads(with_text_replaced(gp.dumps(weight), "float64", "load"))


@dataclasses.dataclass
class Record:
    field: int


class SlottedRecord(Record):
    __slots__ = ("extra",)


class SlottedTensor(torch.Tensor):
    __slots__ = ("extra",)


def test_slots_are_kept_or_refused():
    record, tensor = SlottedRecord(1), torch.ones(2).as_subclass(SlottedTensor)
    assert type(round_trip(tensor, trusted=[SlottedTensor])) is SlottedTensor
    record.extra = tensor.extra = 2
    assert round_trip(record, trusted=[SlottedRecord]).extra == 2
    with pytest.raises(gp.UnsupportedValueError, match=r"extra.*__slots__"):
        gp.dumps(tensor)


def test_what_a_plain_value_has_besides_its_items_is_refused():
    noted = torch.fx.immutable_collections.immutable_dict(size=1)
    noted.note = "kept apart"
    for value in (noted, np.zeros(2, np.dtype("float32", metadata={"unit": "m"}))):
        with pytest.raises(gp.UnsupportedValueError, match=r"attributes|metadata"):
            gp.dumps(value)
