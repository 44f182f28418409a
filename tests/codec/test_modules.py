"""Layers, hooks, parametrizations and the structure of modules."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import fx, nn
from torch.nn.utils import parametrizations, prune

import graphpickle as gp
from tests.inputs.hard_graphs import Holder, LeafTracer, shift_input, triple_output
from tests.support.round_trips import TRUSTED, assert_runs_the_same, behaviour, holding, round_trip

LAYERS = [
    name for name in nn.modules.__all__ if isinstance(cls := getattr(nn, name), type) and issubclass(cls, nn.Module)
]
ARGUMENTS = {
    "padding": 1, "kernel_size": 2, "output_size": 2, "norm_type": 2, "cutoffs": [2], "dim": 1,
    "unflattened_size": (2, 2), "num_layers": 1, "nhead": 2, "mode": "LSTM", "module": nn.ReLU(),
    "encoder_layer": nn.TransformerEncoderLayer(4, 2, 4), "decoder_layer": nn.TransformerDecoderLayer(4, 2, 4),
}  # fmt: skip
SPECIAL = {
    **{name: lambda cls: cls(4, 4, 2) for name in ("LSTM", "GRU", "RNN")},
    **{name: lambda cls: cls(2, output_size=2) for name in ("FractionalMaxPool2d", "FractionalMaxPool3d")},
    "Transformer": lambda cls: cls(4, 2, 1, 1, 4),
    "ParameterList": lambda cls: cls([torch.ones(2), "text"]),
    "ParameterDict": lambda cls: cls({"b": torch.ones(2), "a": torch.ones(1)}),
    "ModuleDict": lambda cls: cls({"b": nn.ReLU(), "a": nn.Tanh()}),
}


def construct(name):
    cls = getattr(nn, name)
    if name in SPECIAL:
        return SPECIAL[name](cls)
    parameters = inspect.signature(cls).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return cls(*[ARGUMENTS.get(parameter, 4) for parameter in required])


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_of_torch_needs_no_trust(name):
    layer = construct(name)
    assert type(round_trip(holding(layer=layer)).layer) is type(layer)


def as_leaf(layer):
    root = Holder(lambda m, x: m.layer(x), layer=layer)
    return fx.GraphModule(root, LeafTracer((type(layer),)).trace(root))


def pruned():
    layer = nn.Linear(4, 4)
    prune.l1_unstructured(layer, "weight", 0.25)
    return prune.random_unstructured(layer, "weight", 0.25)


def quantized_dynamically(layer, dtype=torch.qint8):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer), dtype=dtype)[0]


RUNNABLE = {
    "lstm": lambda: nn.LSTM(4, 3, 2, bidirectional=True),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"),
    "batch norm in training": lambda: nn.BatchNorm1d(4),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    "old weight_norm": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "old spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "pruned": pruned,
    "dynamic int8": lambda: quantized_dynamically(nn.Linear(4, 4)),
    "dynamic fp16": lambda: quantized_dynamically(nn.Linear(4, 4), torch.float16),
    "dynamic lstm": lambda: quantized_dynamically(nn.LSTM(4, 3)),
    "fake quantize": torch.ao.quantization.FakeQuantize,
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", RUNNABLE)
def test_layers_with_machinery_run_the_same(name):
    assert_runs_the_same(as_leaf(RUNNABLE[name]()), (torch.randn(3, 1, 4) if "lstm" in name else torch.randn(3, 4),))


def test_a_statically_quantized_model():
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    x = torch.randn(1, 3, 6, 6)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2)).eval()
    prepared = quantize_fx.prepare_fx(model, get_default_qconfig_mapping(), (x,))
    prepared(x)
    converted = quantize_fx.convert_fx(prepared)
    assert torch.equal(gp.loads(gp.dumps(converted))(x), converted(x))


def test_a_quantized_embedding():
    layer = torch.ao.nn.quantized.Embedding(4, 8)
    layer.set_weight(
        torch.quantize_per_channel(torch.rand(4, 8), torch.full((4,), 0.01), torch.zeros(4), 0, torch.quint8)
    )
    assert_runs_the_same(as_leaf(layer), (torch.tensor([3, 1]),))


def test_a_lazy_layer_initializes_after_loading():
    loaded = round_trip(as_leaf(nn.LazyLinear(2)))
    assert loaded(torch.ones(1, 5)).shape == (1, 2)
    assert type(loaded.layer) is nn.Linear and not loaded.layer._forward_pre_hooks


def doubled_gradient(module, grad_input, grad_output):
    return (grad_input[0] * 2,)


def with_keywords(module, args, kwargs):
    return (args[0] * 5,), kwargs


def test_hooks_run_once_in_order_and_new_ones_replace_none():
    gm = fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2)))
    gm.register_forward_pre_hook(shift_input)
    gm.register_forward_pre_hook(with_keywords, with_kwargs=True, prepend=True)
    gm.register_forward_hook(triple_output, always_call=True)
    gm.get_submodule("0").register_full_backward_hook(doubled_gradient)
    args = (torch.ones(1, 2, requires_grad=True),)
    loaded = gp.loads(gp.dumps(gm), trusted=TRUSTED)
    assert gp.differences(behaviour(loaded, args), behaviour(gm, args)) == []
    for _ in range(5):
        loaded.register_forward_pre_hook(shift_input)
    assert len(loaded._forward_pre_hooks) == 7


def test_structure_order_and_flags():
    gm = fx.symbolic_trace(nn.ModuleDict({"0": nn.ReLU()})["0"])
    for name in ("z", "layer-1", "0", "é", "with space", "it's"):
        gm.add_module(name, nn.Linear(1, 1).train(name == "z"))
        with gm.graph.inserting_before(gm.graph.output_node()):
            gm.graph.call_module(name, (next(iter(gm.graph.nodes)),))
    gm.recompile()
    gm.add_module("unused", gm.z)
    gm.add_module("absent", None)
    gm.register_buffer("nothing", None)
    object.__setattr__(gm.z, "parent", gm)
    loaded = assert_runs_the_same(gm, (torch.ones(1),))
    assert list(loaded.state_dict()) == list(gm.state_dict())
    assert loaded.unused is loaded.z and loaded.z.parent is loaded


class WithLock(fx.GraphModule):
    def __init__(self, root, graph):
        super().__init__(root, graph, "Locked")
        self.handle, self.note = open, "kept"

    def __getstate__(self):
        return {key: value for key, value in self.__dict__.items() if key != "handle"}

    def __setstate__(self, state):
        super().__setstate__(state)
        self.handle = "reopened"


class Opaque(nn.Module):
    def __getstate__(self):
        return 2, 3

    def __setstate__(self, state):
        self.product = state[0] * state[1]


def test_subclasses_and_their_own_state():
    traced = fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2)))
    gm = WithLock(traced, traced.graph)
    gm.opaque = Opaque()
    loaded = gp.loads(gp.dumps(gm), trusted=[WithLock, Opaque])
    assert isinstance(loaded, WithLock) and type(loaded).__name__ == "Locked"
    assert (loaded.handle, loaded.note, loaded.opaque.product) == ("reopened", "kept", 6)
    assert torch.equal(loaded(torch.ones(2)), gm(torch.ones(2)))


def test_a_replaced_forward_and_compiled_modules_are_refused():
    patched = nn.ReLU()
    patched.forward = torch.tanh
    assert gp.debug_dumps(holding(layer=patched)) == "root.layer.forward"
    with pytest.raises(gp.UnsupportedValueError, match="compiled code"):
        gp.dumps(holding(layer=torch.compile(nn.ReLU())))


FIRST_USES = {
    "signature": lambda gm: str(inspect.signature(gm.forward)),
    "str": str,
    "deepcopy": lambda gm: copy.deepcopy(gm)(torch.ones(2)).tolist(),
    "copy": lambda gm: copy.copy(gm)(torch.ones(2)).tolist(),
    "pickle": lambda gm: pickle.loads(pickle.dumps(gm))(torch.ones(2)).tolist(),
    "trace": lambda gm: fx.symbolic_trace(gm).code,
    "as a child": lambda gm: fx.symbolic_trace(nn.Sequential(gm)).code,
    "compile": lambda gm: torch.compile(gm, backend="eager", fullgraph=True)(torch.ones(2)).tolist(),
    "compile a caller": lambda gm: torch.compile(lambda x: gm(x), backend="eager", fullgraph=True)(
        torch.ones(2)
    ).tolist(),
    "compile a parent": lambda gm: torch.compile(nn.Sequential(gm), backend="eager", fullgraph=True)(
        torch.ones(2)
    ).tolist(),
    "export": lambda gm: torch.export.export(gm, (torch.ones(2),)).graph_module.code,
    "strict export": lambda gm: torch.export.export(gm, (torch.ones(2),), strict=True).module()(torch.ones(2)).tolist(),
    "script": lambda gm: torch.jit.script(gm)(torch.ones(2)).tolist(),
}


@pytest.mark.parametrize("use", FIRST_USES)
def test_any_first_use_finds_the_generated_code(use):
    if use == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no torch.jit.script")
    gm = fx.symbolic_trace(Holder(lambda m, x: m.layer(x).relu(), layer=nn.Linear(2, 2)))
    torch._dynamo.reset()
    assert FIRST_USES[use](gp.loads(gp.dumps(gm))) == FIRST_USES[use](gm)


def test_a_loaded_graph_can_be_edited():
    loaded = gp.loads(gp.dumps(fx.symbolic_trace(lambda x: torch.relu(torch.relu(x)))))
    first, second = loaded.graph.find_nodes(op="call_function", target=torch.relu)
    with loaded.graph.inserting_after(first):
        added = loaded.graph.call_function(torch.relu, (first,))
    added.target = torch.neg
    second.replace_all_uses_with(added)
    loaded.graph.eliminate_dead_code()
    loaded.graph.lint()
    loaded.recompile()
    assert [node.name for node in loaded.graph.nodes] == ["x", "relu", "relu_2", "output"]
    assert loaded(torch.ones(1)) == -1


def halved(gradient):
    return gradient / 2


def test_hooks_on_parameters():
    gm = fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2)))
    gm.get_parameter("0.weight").register_hook(halved)
    assert_runs_the_same(gm, (torch.ones(2),), trusted=[halved])
    gm.get_parameter("0.bias").register_hook(lambda gradient: gradient)
    assert gp.debug_dumps(gm).startswith("root.0.bias.hooks")


def test_an_unflattened_program():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(2)
    assert torch.equal(round_trip(torch.export.unflatten(torch.export.export(model, (x,))))(x), model(x))


@pytest.mark.filterwarnings("ignore")
def test_a_model_prepared_for_quantization_aware_training():
    from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

    x = torch.randn(2, 4)
    prepared = quantize_fx.prepare_qat_fx(nn.Sequential(nn.Linear(4, 4)), get_default_qat_qconfig_mapping(), (x,))
    assert torch.equal(gp.loads(gp.dumps(prepared))(x), prepared(x))
