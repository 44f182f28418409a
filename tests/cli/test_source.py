from pathlib import Path

import pytest
import torch

import graphpickle
from graphpickle import Options
from tests.cli import models


def built(source, *arguments):
    namespace = {}
    exec(source, namespace)
    return namespace["GraphModule"](*arguments)


@pytest.mark.parametrize("options", [Options(), Options(compress_weights=False), Options(tensors="external")])
def test_the_source_runs_and_holds_the_constants(cli, options):
    gm = models.tied()
    graphpickle.dump((gm, (models.IDS,)), "a.gpk", options)
    status, out, err = cli("source", "a.gpk")
    assert (status, out, err) == (0, graphpickle.to_source(gm), "")
    model = built(out)
    model.load_state_dict(gm.state_dict())
    assert torch.equal(model(models.IDS), gm(models.IDS))


def test_without_data_the_constants_are_an_argument(cli):
    gm = models.tied()
    graphpickle.dump(gm, "a.gpk")
    graphpickle.dump(gm, "fake.gpk", Options(tensors="fake"))
    assert cli("source", "fake.gpk", "-o", "model.py") == (0, "", "")
    assert Path("model.py").read_text() == cli("source", "a.gpk", "--fake").out
    model = built(Path("model.py").read_text(), {"scale": gm.scale})
    model.load_state_dict(gm.state_dict())
    assert torch.equal(model(models.IDS), gm(models.IDS))


def test_a_program(cli):
    program = torch.export.export(models.tied(), (models.IDS,))
    graphpickle.dump(program, "a.gpk")
    model = built(cli("source", "a.gpk").out)
    model.load_state_dict(program.module().state_dict())
    assert torch.equal(model(models.IDS), program.module()(models.IDS))


def test_a_damaged_constant_is_not_printed(cli):
    gm = models.tied()
    data = graphpickle.dumps(gm, Options(compress_weights=False))
    Path("a.gpk").write_bytes(data.replace(gm.scale.numpy().tobytes(), bytes(16)))
    assert "fails its checksum" in cli("source", "a.gpk").error


def test_one_of_several_graphs_is_chosen_by_its_path(cli):
    graphpickle.dump({"small": models.mlp(width=5), "rest": [models.mlp(width=77)]}, "a.gpk")
    assert "--graph with one of root['small'], root['rest'][0]" in cli("source", "a.gpk").error
    assert "77" in cli("source", "a.gpk", "--graph", graphpickle.inspect("a.gpk").graphs[1].path).out
    assert "no graph 'big'" in cli("source", "a.gpk", "--graph", "big").error


def test_refusals(cli):
    graphpickle.dump(torch.ones(2), "tensor.gpk")
    graphpickle.dump(models.calling_double(), "a.gpk")
    assert "holds no graph" in cli("source", "tensor.gpk").error
    assert "--trust tests.cli.models.double" in cli("source", "a.gpk").error
    assert "would destroy" in cli("source", "a.gpk", "-o", "./a.gpk").error
