"""Compiling a program whose weights are fake, meta or external, and binding them as it is loaded."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import export

import graphpickle
from graphpickle import GraphPickleWarning, Options, Renamed, StateDictError, UsageError
from graphpickle.cli.main import main

safetensors = pytest.importorskip("safetensors.torch")


class Scaled(nn.Module):
    """Tied weights, and a buffer that no checkpoint holds."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("scale", torch.arange(4.0), persistent=False)

    def forward(self, x):
        return self.second(self.first(x)) * self.scale


def exported():
    return export(Scaled(), (torch.ones(2, 4),))


def on_meta():
    with torch.device("meta"):
        model, x = Scaled(), torch.ones(2, 4)
    return export(model, (x,))


def exported_as_fake():
    with FakeTensorMode():
        model, x = Scaled(), torch.ones(2, 4)
    return export(model, (x,))


def loaded_as_fake():
    return graphpickle.loads(graphpickle.dumps(exported()), fake=True)


def assert_serves(data, model, weights):
    served, x = graphpickle.loads(data, native=True, state_dict=weights), torch.randn(2, 4)
    assert served.is_native
    torch.testing.assert_close(served(x), model(x))
    torch.testing.assert_close(served.program.module()(x), model(x))
    examples = [node.meta["val"] for node in served.program.graph.find_nodes(op="placeholder")]
    assert {type(example).__name__ for example in examples} == {"FakeTensor"}


@pytest.mark.slow
@pytest.mark.parametrize("make", [on_meta, exported_as_fake, loaded_as_fake])
def test_weights_without_data_are_bound_at_load(make):
    program, model = make(), Scaled()
    with pytest.warns(GraphPickleWarning, match=r"constants \['scale'\] have no data"):
        compiled = graphpickle.compile(program)
    with pytest.raises(UsageError, match="without its weights"):
        compiled(torch.ones(2, 4))
    for options in (None, Options(tensors="external")):
        data = graphpickle.dumps(compiled, options)
        with pytest.raises(StateDictError, match="'scale' is missing"):
            graphpickle.loads(data, native=True, state_dict=model.state_dict())
        assert_serves(data, model, {**model.state_dict(), "scale": model.scale})

    program.constants["scale"] = model.scale
    assert_serves(graphpickle.dumps(graphpickle.compile(program)), model, model.state_dict())


@pytest.mark.slow
def test_a_file_with_external_weights_keeps_its_constants(tmp_path):
    model, path = Scaled(), tmp_path / "model.gpk"
    graphpickle.dump(exported(), path, Options(tensors="external"))
    compiled = graphpickle.compile(graphpickle.load(path, real_constants=True))
    assert_serves(graphpickle.dumps(compiled), model, model.state_dict())
    assert main(["compile", str(path), str(path)]) == 0
    assert_serves(path.read_bytes(), model, model.state_dict())


def test_two_programs_cannot_await_different_weights_under_one_key():
    programs = [export(nn.Linear(2, 2, bias=False, device="meta"), (torch.ones(2, 2, device="meta"),)) for _ in "ab"]
    with pytest.raises(graphpickle.UnsupportedValueError, match="each lack a weight 'weight'"):
        graphpickle.dumps(list(map(graphpickle.compile, programs)))


@pytest.fixture(params=["mapping", "file", "shards"])
def wrapped(request, tmp_path):
    """A payload whose keys start with "model.", the model, and its weights without that."""
    model = nn.Linear(2, 2)
    wrapper = nn.Sequential()
    wrapper.add_module("model", nn.Linear(2, 2))
    data = graphpickle.dumps(export(wrapper, (torch.ones(2),)), Options(tensors="external"))
    safetensors.save_model(model, tmp_path / "a.safetensors")
    (tmp_path / "index.json").write_text('{"weight_map": {"weight": "a.safetensors", "bias": "a.safetensors"}}')
    sources = {"mapping": model.state_dict(), "file": tmp_path / "a.safetensors", "shards": tmp_path / "index.json"}
    return data, model, sources[request.param]


@pytest.mark.parametrize("rename", ["model.", "model", "model.{}".format])
def test_keys_are_renamed_by_a_prefix_or_a_function(wrapped, rename):
    data, model, weights = wrapped
    program, x = graphpickle.loads(data, state_dict=Renamed(weights, rename)), torch.randn(2)
    assert torch.equal(program.module()(x), model(x))


def test_a_missing_prefix_and_a_bad_renaming_are_named(wrapped):
    data, _, weights = wrapped
    with pytest.raises(StateDictError, match=r"Renamed\(weights, 'model\.'\)"):
        graphpickle.loads(data, state_dict=weights)
    with pytest.raises(StateDictError, match="turns both"):
        graphpickle.loads(data, state_dict=Renamed(weights, lambda _: "model.weight"))
    with pytest.raises(UsageError, match="into None"):
        graphpickle.loads(data, state_dict=Renamed(weights, {}.get))
    with pytest.raises(UsageError, match="a prefix or a function"):
        Renamed(weights, {"": "model."})
