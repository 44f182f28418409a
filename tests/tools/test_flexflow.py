"""`to_flexflow` writes text that FlexFlow's reader computes the same results from, or says why it cannot."""

import operator
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, note, settings
from hypothesis import strategies as st
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp

import graphpickle
from graphpickle.errors import ConversionError, GraphPickleWarning, UsageError
from graphpickle.tools.flexflow import to_flexflow
from tests.inputs.flexflow import models
from tests.inputs.hard_graphs import Holder, triple_output, via_dynamo
from tests.support.flexflow_reader import evaluate

pytestmark = pytest.mark.filterwarnings(
    "error::graphpickle.errors.GraphPickleWarning", "ignore:FlexFlow cannot build these nodes"
)

WEIGHTED = (nn.Linear, nn.Conv2d, nn.BatchNorm1d, nn.BatchNorm2d, nn.Embedding)


def images(*shape):
    return torch.randn(shape or (2, 4, 6, 6), generator=torch.Generator().manual_seed(0))


def trace(model, x=None):
    """The graph of a layer or function, with shapes if an input is given."""
    gm = fx.symbolic_trace(nn.Sequential(model).eval() if isinstance(model, nn.Module) else model)
    if x is not None:
        ShapeProp(gm).propagate(x.clone())
    return gm


def called_layers(gm):
    called = [gm.get_submodule(node.target) for node in gm.graph.nodes if node.op == "call_module"]
    return [layer for layer in called if isinstance(layer, WEIGHTED)]


def assert_computes(text, model, x, layers):
    expected = model(x.clone())
    expected = expected.values() if isinstance(expected, dict) else expected
    torch.testing.assert_close(evaluate(text, [x], layers), [expected] if torch.is_tensor(expected) else list(expected))


def operations(text):
    return " ".join(line.split("; ")[3] for line in text.splitlines()[1:-1])


def sample(name):
    return (Path(models.__file__).parent / f"{name}.ff").read_text()


@pytest.mark.parametrize("name", models.MODELS)
def test_the_samples_match_line_for_line(name):
    build, shape = models.MODELS[name]
    model, x = build(), images(*shape)
    gm = fx.symbolic_trace(model)
    assert to_flexflow(gm) == sample(name)
    ShapeProp(gm.eval()).propagate(x)
    assert to_flexflow(gm) == sample(name)
    assert_computes(sample(name), gm, x, called_layers(gm))


@pytest.mark.parametrize("name", models.MODELS)
def test_exported_programs(name):
    build, shape = models.MODELS[name]
    model, x = build().eval(), images(*shape)
    text = to_flexflow(torch.export.export(model, (x,)))
    assert_computes(text, model, x, called_layers(fx.symbolic_trace(model)))


@pytest.mark.parametrize("fake", [False, True])
@pytest.mark.parametrize("name", models.MODELS)
def test_a_reloaded_graph_gives_the_same_text(name, fake):
    def reloaded(gm):
        return graphpickle.loads(graphpickle.dumps(gm), fake=fake)

    build, shape = models.MODELS[name]
    model, x = build().eval(), images(*shape)
    assert to_flexflow(reloaded(fx.symbolic_trace(model))) == sample(name)
    needing_shapes = trace(nn.Sequential(model, nn.Softmax(len(model(x).shape) - 1), nn.Flatten(0, 1)), x)
    for gm in (needing_shapes, torch.export.export(model, (x,))):
        assert to_flexflow(reloaded(gm)) == to_flexflow(gm)


def test_dynamo_passes_weights_as_inputs():
    model, x = models.CNN().eval(), images(2, 3, 8, 8)
    text = to_flexflow(via_dynamo(model, x)[0])
    assert_computes(text, model, x, called_layers(fx.symbolic_trace(model)))


def test_a_dynamic_batch_is_not_written_as_a_number():
    model = Holder(lambda m, x: x.view(x.shape[0], 4, 36)[:, 1:].flatten(1))
    program = torch.export.export(model, (images(),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert_computes(to_flexflow(program), model, images(5, 4, 6, 6), [])


def mutated(x):
    y = x + 1
    y.mul_(2)
    return y


def mutated_view(x):
    y = x + 1
    return y.view(-1).relu_(), y


def flattened_by_input_size(m, x):
    batch = x.size(0)
    return F.max_pool2d(m.conv(x), 2).view(batch, -1).softmax(1)


# Written the same with and without shapes.
FAITHFUL = [
    ("LINEAR", nn.Linear(6, 3, bias=False)),
    ("CONV2D", nn.Conv2d(4, 2, (3, 1), (2, 1), (1, 0), groups=2)),
    ("CONV2D", nn.Conv2d(4, 2, (3, 5), padding="same")),
    ("CONV2D", nn.Conv2d(4, 2, 1, padding="valid", dilation=2, padding_mode="reflect")),
    ("POOL2D", nn.MaxPool2d((3, 3), (2, 2), (1, 1))),
    ("POOL2D", nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
    ("POOL2D POOL2D", lambda x: F.avg_pool2d(F.max_pool2d(x, 2), kernel_size=2, stride=1)),
    ("POOL2D", lambda x: torch.max_pool2d(x, [2], [], ceil_mode=False)),
    ("BATCH_NORM RELU", nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(inplace=True))),
    ("RELU SIGMOID TANH", nn.Sequential(nn.ReLU(), nn.Sigmoid(), nn.Tanh())),
    ("ELU GELU IDENTITY DROPOUT", nn.Sequential(nn.ELU(), nn.GELU(), nn.Identity(), nn.Dropout())),
    ("RELU SIGMOID TANH RSQRT", lambda x: x.relu().sigmoid().tanh_().rsqrt()),
    ("RELU SIGMOID TANH RSQRT", lambda x: torch.rsqrt(torch.tanh(torch.sigmoid(torch.relu(input=x))))),
    ("ELU GELU RELU IDENTITY", lambda x: F.dropout(F.relu(F.gelu(F.elu(x)), inplace=True), training=False)),
    ("DROPOUT", lambda x: F.dropout(x, 0)),
    ("SOFTMAX SOFTMAX SOFTMAX", lambda x: torch.softmax(F.softmax(x, dim=-1), -1).softmax(dim=-1)),
    ("FLAT SOFTMAX", nn.Sequential(nn.Flatten(), nn.Softmax(1))),
    ("ADD MULTIPLY ADD MULTIPLY", lambda x: torch.mul(torch.add((x + x) * x, other=x), x)),
    ("SCALAR_ADD SCALAR_MULTIPLY SCALAR_SUB SCALAR_TRUEDIV", lambda x: (2 * (1 + x) - 3) / 4),
    ("SCALAR_ADD SCALAR_SUB SCALAR_TRUEDIV", lambda x: x.add(1, alpha=3).sub(2, alpha=2).div(1e-7)),
    ("POW POW SCALAR_MULTIPLY POW", lambda x: (-(x**2).sqrt()).pow(exponent=3)),
    ("TRANSPOSE BATCH_MATMUL BATCH_MATMUL", lambda x: (x @ x.mT).matmul(x)),
    ("VIEW BATCH_MATMUL", lambda x: torch.bmm(y := x.reshape(-1, 6, 6), mat2=y)),
    ("MEAN MEAN MEAN", lambda x: torch.mean(x.mean(1, True), dim=[-1], keepdim=False).mean(axis=0)),
    ("CONCAT CONCAT", lambda x: torch.concat((torch.cat([x, x], dim=1),), -1)),
    ("SPLIT GETITEM GETITEM", lambda x: ((parts := x.chunk(3, 2))[-1], parts[2])),
    ("SPLIT GETITEM", lambda x: torch.split(x, [2, 2], dim=1)[1]),
    ("SPLIT GETITEM", lambda x: x.tensor_split(2, 1)[0]),
    ("CONV2D SPLIT GETITEM", Holder(lambda m, x: m.conv(x).split(2, 1)[1], conv=nn.Conv2d(4, 6, 1))),
    ("TRANSPOSE PERMUTE CONTIGUOUS", lambda x: torch.permute(x.transpose(-1, 1), (0, -1, 1, 2)).contiguous()),
    ("RESHAPE TRANSPOSE PERMUTE", lambda x: torch.reshape(x, shape=(8, 36)).t().T),
    ("VIEW UNSQUEEZE GETITEM", lambda x: x.view((8, -1)).unsqueeze(-1)[-3:, None, ..., :99]),
    ("VIEW", lambda x: x.view(x.shape[0], 12, 12)),
    ("FLOAT TO TO TYPE_AS", lambda x: x.float().to("cpu").to(x.device, x.dtype).type_as(x)),
    ("GETATTR GETITEM SCALAR_FLOORDIV GETATTR GETITEM", lambda x: (x.shape[1] // 2, x.size(-1))),
    ("RELU TANH", lambda x: {"a": x.relu(), "b": x.tanh()}),
]

# Faithful at the size of `images()`, which a graph without metadata cannot show.
NEEDING_SHAPES = [
    ("POOL2D", nn.MaxPool2d(2, ceil_mode=True)),
    ("POOL2D", nn.AdaptiveAvgPool2d(1)),
    ("POOL2D", nn.AdaptiveAvgPool2d((5, 5))),
    ("POOL2D", nn.AdaptiveMaxPool2d(3)),
    ("POOL2D", lambda x: F.adaptive_avg_pool2d(x, (6, None))),
    ("SOFTMAX", nn.Softmax(3)),
    ("RESHAPE", nn.Flatten(2)),
    ("RESHAPE", nn.Unflatten(1, (2, -1))),
    ("MEAN RESHAPE", lambda x: x.mean(-2, keepdim=True).squeeze()),
    ("UNSQUEEZE", lambda x: torch.unsqueeze(x, -2)),
    ("SPLIT GETITEM", lambda x: x.split(2, -1)[1]),
    ("SPLIT GETITEM", lambda x: x.chunk(4, -1)[2]),
    ("GETITEM", lambda x: x[:, 1:-1]),
    ("GETITEM", lambda x: x[..., : x.shape[-1] // 2]),
    ("GETITEM", lambda x: x.narrow(-2, -2, 2)),
    ("VIEW", lambda x: x.view(x.shape[:-2] + (-1,))),  # noqa: RUF005
    ("SCALAR_TRUEDIV", lambda x: x / x.size(-1) ** 0.5),
]

UNFAITHFUL = [
    ("CONV2D", "dilation", nn.Conv2d(4, 2, 3, dilation=2)),
    ("CONV2D", "reflect", nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect")),
    ("CONV2D", "both sides", nn.Conv2d(4, 2, 2, padding="same")),
    ("POOL2D", "both axes", nn.MaxPool2d((2, 3))),
    ("POOL2D", "dilation", nn.MaxPool2d(2, dilation=2)),
    ("POOL2D", "ceil_mode", nn.MaxPool2d(3, 2, ceil_mode=True)),
    ("POOL2D", "count_include_pad", nn.AvgPool2d(3, padding=1)),
    ("POOL2D", "divisor_override", nn.AvgPool2d(2, divisor_override=3)),
    ("POOL2D", "kernel", nn.AdaptiveAvgPool2d(4)),
    ("BATCH_NORM", "no ReLU follows", nn.BatchNorm2d(4)),
    ("BATCH_NORM RELU ADD", "no ReLU", Holder(lambda m, x: (y := m.norm(x)).relu() + y, norm=nn.BatchNorm2d(4))),
    ("BATCH_NORM RELU", "eps", nn.Sequential(nn.BatchNorm2d(4, eps=0.1), nn.ReLU())),
    ("LAYER_NORM", "ignores", nn.LayerNorm(6)),
    ("LAYER_NORM", "ignores", lambda x: F.layer_norm(x, (6,))),
    ("ELU", "alpha", nn.ELU(2.0)),
    ("GELU", "variants", nn.GELU("tanh")),
    ("SOFTMAX", "last axis", lambda x: x.softmax(1)),
    ("SCALAR_SUB", "on the left", lambda x: 1 - x),
    ("SCALAR_SUB", "on the left", lambda x: torch.rsub(x, 1)),
    ("SCALAR_TRUEDIV", "on the left", lambda x: 2 / x),
    ("POW", "on the left", lambda x: 2**x),
    ("SCALAR_TRUEDIV", "round", lambda x: x // 2),
    ("ADD", "alpha", lambda x: torch.add(x, x, alpha=2)),
    ("VIEW VIEW BATCH_MATMUL", "equal ranks", lambda x: x.view(2, 24, 6) @ x.view(6, 48)),
    ("SPLIT GETITEM", "equal parts", lambda x: x.split([1, 3], 1)[0]),
    ("GETITEM", "step", lambda x: x[:, :, ::2, :]),
    ("EXPAND", "ignores", lambda x: x.expand(3, -1, -1, -1, -1)),
    ("TO", "cast", lambda x: x.to(torch.float16)),
    ("TO", "cast", lambda x: x.long()),
    ("SCALAR_ADD SCALAR_MULTIPLY", "in place", mutated),
    ("SCALAR_ADD VIEW RELU", "in place", mutated_view),
    ("RELU", "constants", lambda x: (x.relu(), None)),
]

IMPOSSIBLE = [
    ("logaddexp", lambda x: torch.logaddexp(x, x)),
    ("sub", lambda x: x - x.relu()),
    ("truediv", lambda x: x / x.relu()),
    ("mean", lambda x: x.mean((2, 3))),
    ("mean", lambda x: x.mean()),
    ("getitem", lambda x: x[0]),
    ("view", lambda x: x.view(torch.int32)),
    ("add", lambda x: x + torch.ones(6)),
    ("add", lambda x: x + 1j),
    ("add", lambda x: torch.add(x, 1, out=x)),
    ("cat", lambda x: torch.cat(x.chunk(2))),
    ("linear", lambda x: F.linear(x, x.view(48, 6))),
    ("max_1", lambda x: x.max(1)[0]),
    ("output", lambda x: x.shape[0] * 2),
    ("_0", nn.ReLU6()),
    ("_0", nn.MaxPool2d(2, return_indices=True)),
]


@pytest.mark.parametrize(("written", "model"), FAITHFUL)
def test_every_operation_in_every_form(written, model):
    gm, x = trace(model), images()
    for text in (to_flexflow(gm), to_flexflow(trace(model, x))):
        assert operations(text) == written
        assert_computes(text, gm, x, called_layers(gm))


@pytest.mark.parametrize(("written", "model"), NEEDING_SHAPES)
def test_shapes_are_asked_for_where_they_decide(written, model):
    with pytest.raises(ConversionError, match="ShapeProp"):
        to_flexflow(trace(model))
    gm = trace(model, images())
    assert operations(to_flexflow(gm)) == written
    assert_computes(to_flexflow(gm), gm, images(), [])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("x", [None, images()], ids=["bare", "with shapes"])
@pytest.mark.parametrize(("nearest", "reason", "model"), UNFAITHFUL)
def test_unfaithful_lines_are_refused_or_warned_of(nearest, reason, model, x):
    gm = trace(model, x)
    with pytest.raises(ConversionError, match=f"(?s){reason}.*strict=False"):
        to_flexflow(gm)
    with pytest.warns(GraphPickleWarning, match=reason) as caught:
        text = to_flexflow(gm, strict=False)
    assert len(caught) == 1 and operations(text) == nearest
    with pytest.raises((AssertionError, TypeError)):  # The refusal was needed.
        assert_computes(text, gm, images(), called_layers(gm))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("op", "model"), [("MEAN", lambda x: x.mean(1)), ("BATCH_NORM", nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))]
)
def test_a_line_that_flexflow_cannot_build_is_written_with_a_warning(op, model, strict):
    with pytest.warns(GraphPickleWarning, match=f"reads {op}, but fails an assertion") as caught:
        assert op in to_flexflow(trace(model), strict=strict)
    assert len(caught) == 1


def test_one_warning_covers_unfaithful_and_unbuildable_lines():
    with pytest.warns(GraphPickleWarning, match="no ReLU follows.*reads BATCH_NORM") as caught:
        to_flexflow(trace(nn.BatchNorm2d(4)), strict=False)
    assert len(caught) == 1


@pytest.mark.parametrize(("name", "model"), IMPOSSIBLE)
def test_a_node_with_no_near_line_is_always_refused(name, model):
    with pytest.raises(ConversionError) as caught:
        to_flexflow(trace(model), strict=False)
    (listed,) = str(caught.value).splitlines()[1:-1]
    assert listed.split()[0].rstrip(":") == name


def test_every_offending_node_is_listed():
    with pytest.raises(ConversionError) as caught:
        to_flexflow(trace(lambda x: (1 - x).sin().relu().softmax(0)))
    assert [line.split()[0] for line in str(caught.value).splitlines()[1:-1]] == ["sub", "sin", "softmax"]


def test_names_play_no_part_in_the_choice():
    gm = trace(lambda x: x.relu())
    node = list(gm.graph.nodes)[1]
    node.name = "add_sigmoid"
    assert to_flexflow(gm).splitlines()[1] == "add_sigmoid; x,; output,; RELU"
    node.name = "a; b"
    with pytest.raises(ConversionError, match="rename"):
        to_flexflow(gm)


@pytest.mark.parametrize("x", [None, images(1, 4, 6, 6)], ids=["bare", "with shapes"])
def test_a_batch_size_read_from_a_tensor_stays_free(x):
    gm = trace(lambda x: x.reshape(x.shape[0], 12, 12), x)
    assert_computes(to_flexflow(gm), gm, images(), [])
    gm = trace(Holder(flattened_by_input_size, conv=nn.Conv2d(4, 2, 3)), x)
    assert operations(to_flexflow(gm)) == "CONV2D POOL2D FLAT SOFTMAX"
    assert_computes(to_flexflow(gm), gm, images(), called_layers(gm))


def test_functional_layers_with_the_modules_own_weights():
    def forward(m, ids):
        x = F.linear(F.embedding(ids, m.table.weight), m.dense.weight, m.dense.bias)
        x = F.conv2d(x, m.conv.weight, padding=1)
        return F.batch_norm(x, m.norm.running_mean, m.norm.running_var, m.norm.weight, m.norm.bias).relu()

    layers = {"table": nn.Embedding(5, 3), "dense": nn.Linear(3, 4), "conv": nn.Conv2d(2, 3, 3)}
    layers["norm"] = nn.BatchNorm2d(3)
    gm = trace(Holder(forward, **layers))
    assert_computes(to_flexflow(gm), gm, torch.randint(5, (2, 2, 3)), layers.values())


def test_embeddings_and_their_integer_inputs():
    gm = trace(nn.Embedding(5, 3))
    assert_computes(to_flexflow(gm), gm, torch.tensor([[1, 4]]), called_layers(gm))
    with pytest.raises(ConversionError, match="padding_idx"):
        to_flexflow(trace(nn.Embedding(5, 3, padding_idx=0)))
    with pytest.raises(ConversionError, match=r"cast torch\.int64 to torch\.float32"):
        to_flexflow(trace(Holder(lambda m, x: (m.table(x), x.float()), table=nn.Embedding(5, 3))))
    with pytest.raises(ConversionError, match=r"cast torch\.int64 to torch\.float32"):
        to_flexflow(trace(lambda x: x / 2, torch.tensor([1])))


def test_what_the_text_cannot_hold_of_a_module():
    layer = nn.Linear(6, 6)
    with pytest.raises(ConversionError, match="shares weights with _0"):
        to_flexflow(fx.symbolic_trace(nn.Sequential(layer, layer)))
    for hooked in ("", "0"):
        gm = trace(nn.ReLU())
        gm.get_submodule(hooked).register_forward_hook(triple_output)
        with pytest.raises(ConversionError, match="hooks"):
            to_flexflow(gm)
    with pytest.raises(UsageError, match="symbolic_trace"):
        to_flexflow(layer)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stopping"), [("alexnet", 1), ("squeezenet1_1", 4)])
def test_torchvision_models(name, stopping):
    model = getattr(pytest.importorskip("torchvision.models"), name)().eval()
    gm, x = fx.symbolic_trace(model), images(1, 3, 224, 224)
    with pytest.raises(ConversionError, match="AdaptiveAvgPool2d") as caught:
        to_flexflow(gm)
    assert len(str(caught.value).splitlines()) == stopping + 2
    with torch.no_grad():
        ShapeProp(gm).propagate(x)
        assert_computes(to_flexflow(gm), model, x, called_layers(gm))


AXES, SMALL = st.integers(-4, 3), st.integers(1, 4)
SLICES = st.builds(slice, st.none() | st.integers(-7, 7), st.none() | st.integers(-7, 7))


def calls(function, *arguments):
    return st.tuples(*arguments).map(lambda given: lambda x: function(x, *given))


STEPS = st.one_of(
    calls(operator.getitem, st.lists(SLICES | st.none() | st.just(...), max_size=4, unique_by=repr).map(tuple)),
    calls(lambda x, size, axis: x.split(size, axis)[-1], SMALL, AXES),
    calls(lambda x, axis: x.view(x.size(axis), -1), AXES),
    calls(lambda x, axis: torch.cat([x, x], axis), AXES),
    calls(lambda x, axis: x + x.mean(axis, keepdim=True), AXES),
    calls(
        lambda x, kernel, stride, pad: F.max_pool2d(x, kernel, stride, pad, 1, True), SMALL, SMALL, st.integers(0, 2)
    ),
    calls(F.adaptive_avg_pool2d, st.tuples(SMALL, SMALL) | SMALL),
    calls(torch.transpose, AXES, AXES),
    calls(torch.flatten, AXES, AXES),
    *(calls(function, AXES) for function in (torch.softmax, torch.mean, torch.squeeze, torch.unsqueeze)),
)


@pytest.mark.slow
@settings(max_examples=400)
@given(st.lists(STEPS, min_size=1, max_size=4), st.booleans(), st.booleans())
def test_whatever_is_written_computes_the_same(steps, with_shapes, known_rank):
    def model(x):
        x = x.permute(0, 1, 2, 3) if known_rank else x
        for step in steps:
            x = step(x)
        return x

    try:
        model(images())
    except (RuntimeError, IndexError, ValueError):
        return
    try:
        text = to_flexflow(trace(model, images() if with_shapes else None))
    except ConversionError:
        return
    note(text)
    if not with_shapes:
        try:
            evaluate(text, [images()])
        except AssertionError:  # FlexFlow may reject what could not be checked, but never compute something else.
            return
    assert_computes(text, model, images(), [])
