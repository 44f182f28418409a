"""Where tensors come from: the payload, a state_dict, or nowhere."""

import pytest
import torch
from torch import fx, nn
from torch._subclasses import FakeTensor, FakeTensorMode

import graphpickle as gp
from tests.inputs.hard_graphs import CASES

EXTERNAL = gp.Options(tensors="external")


def traced():
    return fx.symbolic_trace(nn.Sequential(nn.Linear(200, 200), nn.BatchNorm1d(200)).eval())


def test_the_payload_holds_no_weights_and_binds_others_without_a_copy():
    payload, other = gp.dumps(traced(), EXTERNAL), traced()
    assert len(payload) < 2000
    loaded = gp.loads(payload, state_dict={**other.state_dict(), "unused": torch.ones(1)})
    assert gp.differences(other, loaded) == []
    assert loaded.get_parameter("0.weight").data_ptr() == other.get_parameter("0.weight").data_ptr()


def test_every_problem_is_reported_by_name():
    gm = traced()
    state = gm.state_dict()
    del state["0.bias"]
    state.update({"0.weight": torch.ones(2, 3), "1.bias": state["1.bias"].half(), "1.weight": 3})
    with pytest.raises(gp.StateDictError) as raised:
        gp.loads(gp.dumps(gm, EXTERNAL), state_dict=state)
    for part in (
        "'0.bias' is missing",
        "'0.weight' is torch.float32 of shape (2, 3)",
        "'1.bias' is torch.float16",
        "'1.weight' is a int",
    ):
        assert part in str(raised.value)
    with pytest.raises(gp.StateDictError, match="holds no weights"):
        gp.loads(gp.dumps(gm, EXTERNAL))
    with pytest.raises(gp.UsageError, match="external"):
        gp.loads(gp.dumps(gm), state_dict=gm.state_dict())


@pytest.mark.parametrize("name", ["overlapping_buffer_views", "strided_weights", "channels_last_conv", "tied_weights"])
def test_weights_from_a_checkpoint_regain_their_layout_and_sharing(name):
    gm, _ = CASES[name]()
    flat = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in gm.state_dict().items()}
    assert gp.differences(gm, gp.loads(gp.dumps(gm, EXTERNAL), state_dict=flat)) == []


def test_tied_weights_need_one_key_and_one_value():
    gm, _ = CASES["tied_weights"]()
    payload, weight = gp.dumps(gm, EXTERNAL), gm.state_dict()["0.weight"]
    assert gp.differences(gm, gp.loads(payload, state_dict={"1.weight": weight})) == []
    with pytest.raises(gp.StateDictError, match="tied"):
        gp.loads(payload, state_dict={"0.weight": weight, "1.weight": weight + 1})


def test_a_view_outside_the_state_dict_follows_the_supplied_weight():
    gm = traced()
    gm.register_buffer("row", gm.get_parameter("0.weight").detach()[3], persistent=False)
    other = traced().state_dict()
    assert torch.equal(gp.loads(gp.dumps(gm, EXTERNAL), state_dict=other).row, other["0.weight"][3])


def test_a_constant_of_the_trace_needs_no_key():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.arange(4.0)

    model, x = Shifted(4, 4), torch.ones(4)
    payload = gp.dumps(fx.symbolic_trace(model), EXTERNAL)
    assert torch.equal(gp.loads(payload, state_dict=model.state_dict())(x), model(x))
    replaced = gp.loads(payload, state_dict={**model.state_dict(), "_tensor_constant0": torch.zeros(4)})
    assert torch.equal(replaced(x), nn.Linear.forward(model, x))


def test_packed_weights_are_replaced_too():
    (gm, args), (other, _) = CASES["quantized_modules"](), CASES["quantized_modules"]()
    other.conv.set_weight_bias(other.conv.weight(), other.conv.bias() + 1)
    loaded = gp.loads(gp.dumps(gm, EXTERNAL), state_dict=other.state_dict())
    assert torch.equal(loaded(*args), other(*args)) and not torch.equal(loaded(*args), gm(*args))


def test_two_modules_with_one_key_are_refused():
    with pytest.raises(gp.UnsupportedValueError, match="ModuleDict"):
        gp.dumps([traced(), traced()], EXTERNAL)


@pytest.mark.parametrize("tensors", ["real", "fake", "external"])
@pytest.mark.parametrize("how", ["fake=True", "active mode"])
def test_a_fake_module_runs_under_its_mode(tensors, how):
    payload, mode = gp.dumps(traced(), gp.Options(tensors=tensors)), FakeTensorMode()
    if how == "fake=True":
        loaded = gp.loads(payload, mode, fake=True)
    else:
        with mode:
            loaded = gp.loads(payload)
    assert all(isinstance(t, FakeTensor) and t.fake_mode is mode for t in loaded.state_dict().values())
    assert all(isinstance(t, nn.Parameter) and t.requires_grad for t in loaded.parameters())
    with mode:
        assert loaded(torch.empty(5, 200)).shape == (5, 200)


def test_stored_data_stays_real_when_only_a_mode_is_given():
    gm = traced()
    assert gp.differences(gm, gp.loads(gp.dumps(gm), fake_mode=FakeTensorMode())) == []


@pytest.mark.parametrize("without_weights", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_model_traced_without_weights_gets_real_ones(without_weights):
    with without_weights():
        empty = traced()
    real = traced()
    assert gp.differences(real, gp.loads(gp.dumps(empty, EXTERNAL), state_dict=real.state_dict())) == []


def test_the_callers_tensors_gain_no_hooks():
    gm = traced()
    weight = gm.get_parameter("0.weight")
    weight.register_hook(torch.neg)
    loaded = gp.loads(gp.dumps(gm, EXTERNAL), state_dict=gm.state_dict(keep_vars=True))
    assert [len(tensor._backward_hooks) for tensor in (weight, loaded.get_parameter("0.weight"))] == [1, 1]


class Folding(nn.Module):
    """Tracing runs `use` on the buffer, and keeps only the result."""

    def __init__(self, use, value):
        super().__init__()
        self.use, self.layer = use, nn.Linear(2, 2)
        self.register_buffer("std", value)

    def forward(self, x):
        return self.layer(x) * self.use(self.std)


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize(
    ("use", "value"), [(torch.reciprocal, torch.ones(2)), (float, torch.tensor(2.0)), (int, torch.tensor(2))]
)
def test_a_key_that_tracing_folded_is_not_ignored(use, value, from_file, tmp_path):
    payload, state = gp.dumps(fx.symbolic_trace(Folding(use, value)), EXTERNAL), Folding(use, value * 2).state_dict()
    if from_file:
        pytest.importorskip("safetensors.torch").save_file(state, tmp_path / "model.safetensors")
    given = tmp_path if from_file else state
    with pytest.raises(gp.StateDictError, match=r"folded.*'std'.*ignore_keys"):
        gp.loads(payload, state_dict=given)
    for ignored in ("std", ["other", "s*"]):
        assert torch.equal(gp.loads(payload, state_dict=given, ignore_keys=ignored).layer.bias, state["layer.bias"])


@pytest.mark.parametrize("capture", [fx.symbolic_trace, lambda model: torch.export.export(model, (torch.ones(2),))])
def test_a_key_that_the_payload_holds_as_a_constant_must_agree(capture):
    model = nn.Sequential(Folding(lambda std: std, torch.ones(2)))
    state = {key: value.clone() for key, value in model.state_dict().items()}
    model[0].register_buffer("std", model[0].std, persistent=False)
    captured = capture(model)
    if isinstance(captured, fx.GraphModule):  # tracing has made it persistent
        captured.get_submodule("0").register_buffer("std", model[0].std, persistent=False)
    payload = gp.dumps(captured, EXTERNAL)
    gp.loads(payload, state_dict={**state, "0.std": state["0.std"].half(), "head.weight": torch.ones(1)})
    with pytest.raises(gp.StateDictError, match=r"another value.*'0\.std'"):
        gp.loads(payload, state_dict={**state, "0.std": state["0.std"] * 2})
