"""What to_source makes of a module's layers and tensors."""

import warnings

import pytest
import torch
from torch import fx, nn

import graphpickle
from graphpickle import ConversionError, to_source
from tests.inputs.hard_graphs import CASES, Holder, via_trace
from tests.interop.running import assert_same_behaviour, checked_source, instantiate


def sequence(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def changed(layer, **attributes):
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **kwargs)


IMAGE, TOKENS, IDS = sequence(2, 4, 6, 6), sequence(2, 3, 4), torch.tensor([[1, 0, 2]])
LAYERS = {
    "conv": (lambda: nn.Conv2d(4, 6, (3, 1), 2, 1, 2, groups=2, bias=False, padding_mode="reflect"), IMAGE),
    "same_conv": (lambda: nn.Conv1d(3, 2, 3, padding="same"), TOKENS),
    "transposed_conv": (lambda: nn.ConvTranspose2d(4, 2, 3, 2, output_padding=1), IMAGE),
    "batch_norm": (lambda: nn.BatchNorm2d(4, eps=0.1, momentum=None), IMAGE),
    "evaluated_batch_norm": (lambda: nn.BatchNorm2d(4, affine=False).eval(), IMAGE),
    "untracked_batch_norm": (lambda: nn.BatchNorm2d(4, track_running_stats=False), IMAGE),
    "group_norm": (lambda: nn.GroupNorm(2, 4), IMAGE),
    "layer_norm": (lambda: nn.LayerNorm(4, bias=False), TOKENS),
    "rms_norm": (lambda: nn.RMSNorm(4, eps=0.5), TOKENS),
    "dropout": (lambda: nn.Dropout(0.3), TOKENS),
    "relu6": (lambda: nn.ReLU6(inplace=True), TOKENS),
    "prelu": (lambda: nn.PReLU(3), TOKENS),
    "pool": (lambda: nn.MaxPool2d(3, 2, ceil_mode=True, return_indices=True), IMAGE),
    "upsample": (lambda: nn.Upsample(scale_factor=1.5, mode="bicubic", align_corners=True), IMAGE),
    "bilinear_upsample": (lambda: nn.UpsamplingBilinear2d(size=9), IMAGE),
    "pad": (lambda: nn.ConstantPad2d((1, 0, 2, 0), -float("inf")), IMAGE),
    "unflatten": (lambda: nn.Unflatten(-1, (2, 2)), TOKENS),
    "embedding": (lambda: nn.Embedding(5, 3, padding_idx=-1), IDS),
    "frozen_embedding": (lambda: nn.Embedding.from_pretrained(sequence(5, 3)), IDS),
    "embedding_bag": (lambda: nn.EmbeddingBag(5, 3, mode="max"), IDS),
    "rnn": (lambda: nn.RNN(4, 3, nonlinearity="relu"), TOKENS),
    "gru": (lambda: nn.GRU(4, 3, bias=False), TOKENS),
    "lstm": (lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=2), TOKENS),
    "lstm_cell": (lambda: nn.LSTMCell(4, 3), TOKENS[0]),
    "attention": (lambda: nn.MultiheadAttention(4, 2, add_bias_kv=True, batch_first=True), TOKENS, TOKENS, TOKENS),
    "encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True), 2),
        TOKENS,
    ),
    "transformer": (lambda: nn.Transformer(4, 2, 1, 2, 8, batch_first=True, activation=nn.SiLU()), TOKENS, TOKENS),
    "loss": (lambda: nn.CrossEntropyLoss(torch.rand(3), reduction="sum"), TOKENS, torch.ones(2, 4, dtype=torch.long)),
    "double": (lambda: nn.Linear(4, 2).double(), TOKENS.double()),
    "lazy": (lambda: nn.LazyLinear(2), TOKENS),
    "replaced_weight": (lambda: changed(nn.Linear(4, 2), weight=nn.Parameter(sequence(5, 4)), bias=None), TOKENS),
    "changed_attribute": (lambda: changed(nn.ReLU6(), max_val=0.5), TOKENS),
    "changed_child": (lambda: changed(nn.TransformerEncoderLayer(4, 2, 8), norm2=nn.Identity()), TOKENS),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 2, 1), dim=1), TOKENS),
    "spectral_norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2), n_power_iterations=2), TOKENS),
    "hooked_weight_norm": (lambda: quietly(nn.utils.weight_norm, nn.Linear(4, 2), dim=None), TOKENS),
    "hooked_spectral_norm": (lambda: nn.utils.spectral_norm(nn.Linear(4, 2)), TOKENS),
}


def calling(layer, count=1):
    graph = fx.Graph()
    graph.output(graph.call_module("layer", tuple(graph.placeholder(f"x{index}") for index in range(count))))
    return fx.GraphModule({"layer": layer}, graph)


def returning(persistent, **tensors):
    gm, _ = via_trace(Holder(lambda m, x: tuple(getattr(m, name) for name in tensors), **tensors))
    for name, tensor in tensors.items():
        gm.register_buffer(name, tensor, persistent=persistent)
    return gm


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    make, *args = LAYERS[name]
    gm = calling(make(), len(args))
    gm(*(x.clone() for x in args))
    state = torch.random.get_rng_state()
    to_source(gm)
    assert torch.equal(torch.random.get_rng_state(), state)
    assert "torch._" not in checked_source(gm, *args)


def test_quantized_layers():
    net = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
    checked_source(fx.symbolic_trace(quietly(torch.ao.quantization.quantize_dynamic, net)), TOKENS)


def test_modes_are_kept():
    gm = fx.symbolic_trace(nn.Sequential(nn.Dropout(), nn.Dropout())).eval()
    gm.get_submodule("1").train()
    assert [part.training for part in instantiate(to_source(gm), {}).modules()] == [False, False, True]


def test_a_layer_under_two_names_is_one_layer():
    gm = calling(nn.Linear(4, 2))
    gm.again = gm.layer
    module = instantiate(to_source(gm), gm.state_dict())
    assert module.again is module.layer


def test_tied_weights_stay_tied():
    gm, _ = CASES["tied_weights"]()
    assert len(list(instantiate(to_source(gm), gm.state_dict()).parameters())) == 1


def test_an_unused_child_only_holds_its_state():
    gm = calling(nn.Tanh())
    gm.unused = Holder(lambda m, x: x, weight=nn.Parameter(torch.ones(2)))
    assert "Holder" not in checked_source(gm, TOKENS)


TENSORS = {
    "scalar": torch.tensor(-0.0),
    "empty": torch.empty(0, 3),
    "nonfinite": torch.tensor([float("nan"), -float("inf"), 1e-45]),
    "large": sequence(40, 9),
    "transposed": sequence(40, 9).T,
    "expanded": torch.arange(50).expand(3, 50),
    "one_row": torch.arange(50).expand(1, -1),
    "bool": sequence(70) > 0,
    "bfloat16": sequence(70).bfloat16(),
    "float8": sequence(3).to(torch.float8_e4m3fn),
    "conjugate": torch.complex(sequence(3), sequence(3)).conj(),
    "coo": sequence(3, 3).tril().to_sparse(),
    "csr": quietly(sequence(3, 3).tril().to_sparse_csr),
}


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("name", TENSORS)
def test_tensors(name, persistent):
    gm = returning(persistent, held=TENSORS[name])
    (actual,) = instantiate(to_source(gm), gm.state_dict())(None)
    torch.testing.assert_close(actual, TENSORS[name], rtol=0, atol=0, equal_nan=True)
    if name == "transposed":
        assert actual.stride() == TENSORS[name].stride()


@pytest.mark.parametrize("persistent", [True, False])
def test_views_of_one_storage_across_dtypes(persistent):
    pool = sequence(8)
    gm = returning(persistent, head=pool[:5], bits=pool[3:].view(torch.int16))
    head, bits = instantiate(to_source(gm), gm.state_dict())(None)
    assert torch.equal(head, gm.head)
    assert torch.equal(bits, gm.bits)
    head.zero_()
    assert not bits[:4].any()


def test_constants_of_tracing_and_export():
    def forward(m, x):
        return m.layer(x) * torch.tensor([2.0, 3.0])

    net = Holder(forward, layer=nn.Linear(4, 2))
    checked_source(fx.symbolic_trace(net), TOKENS)
    program = torch.export.export(net, (TOKENS,))
    assert_same_behaviour(instantiate(to_source(program), program.state_dict), net, (TOKENS,))


@pytest.mark.parametrize("name", ["tied_weights", "overlapping_buffer_views", "channels_last_conv", "cond_branches"])
def test_fake_weights_give_the_same_source(name):
    gm, _ = CASES[name]()
    data = graphpickle.dumps(gm)
    assert to_source(graphpickle.loads(data, fake=True)) == to_source(graphpickle.loads(data)) == to_source(gm)


def test_a_fake_constant_becomes_an_argument():
    gm, args = CASES["non_persistent_buffer"]()
    source = to_source(graphpickle.loads(graphpickle.dumps(gm), fake=True))
    assert_same_behaviour(instantiate(source, gm.state_dict(), {"table": gm.table}), gm, args)
    with pytest.raises(TypeError, match="constants"):
        instantiate(source, gm.state_dict())


def test_a_quantized_layer_without_data_is_refused():
    data = graphpickle.dumps(CASES["quantized_modules"]()[0])
    with pytest.raises(ConversionError, match="node 'conv'"):
        to_source(graphpickle.loads(data, fake=True))


def test_a_tensor_subclass_is_refused():
    with pytest.raises(ConversionError, match=r"attribute 'weight' \(node 'weight'\).*'Scaled'"):
        to_source(CASES["tensor_subclass_weight"]()[0])


class Forgetful(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))


def hooked(register):
    layer = nn.Tanh()
    getattr(layer, register)(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Forgetful(3), "cannot be made again"),
        (hooked("register_forward_hook"), "cannot be imported"),
        (hooked("register_state_dict_post_hook"), "a hook changes its state_dict"),
        (changed(nn.Tanh(), extra=object()), "no literal"),
    ],
)
def test_a_layer_that_cannot_be_made_again_is_refused(layer, reason):
    with pytest.raises(ConversionError, match=rf"node 'layer'.*{reason}"):
        to_source(calling(layer))
