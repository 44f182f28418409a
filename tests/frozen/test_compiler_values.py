"""Payloads with the features "compiler_values" and "native" open in every later release, and no earlier one."""

import hashlib

import pytest
import torch

import graphpickle as gp
from graphpickle._format import container
from tests.compilers.ranks import as_rank
from tests.frozen import compiler_cases as cases

pytestmark = pytest.mark.filterwarnings("error::graphpickle.MetadataWarning")


def load(name, **arguments):
    return gp.load(cases.FOLDER / f"{name}.gpk", trusted=["tests"], **arguments)


def test_the_files_are_unchanged():
    listed = dict(line.split()[::-1] for line in (cases.FOLDER / "SHA256SUMS").read_text().splitlines())
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in cases.FOLDER.glob("*.gpk")} == listed


@pytest.mark.parametrize("name", ["values", "graph", "ranks", "gradients", "pinned", "labelled", "subclassed"])
def test_objects(name):
    with as_rank(0, 4):
        assert gp.differences(getattr(cases, name)(), load(name)) == []


def test_the_graph_runs():
    assert load("graph")(torch.ones(3)).item() == 1.5


def test_the_pinned_graph_is_refused_on_another_rank():
    with as_rank(1, 4), pytest.raises(gp.ProcessGroupError):
        load("pinned")


def test_example_values():
    if not hasattr(torch.distributed.device_mesh, "_device_mesh_reconstruct_fn"):
        pytest.skip("this torch makes no fake of a mesh")
    with as_rank(0, 4):
        mesh = cases.grid()
        nested, fake_mesh = load("examples")
        assert nested.shape[1].node.is_nested_int() and fake_mesh.real_obj == mesh


def test_a_compiled_region_is_recognised(monkeypatch):
    with pytest.raises(gp.UntrustedError, match="native=True"):
        load("region")
    monkeypatch.setattr(torch, "__version__", "1.0.0")
    with pytest.raises(gp.MissingNameError, match=r"compiled for torch '2\.14\.1"):
        load("region", native=True)


@pytest.mark.parametrize(
    "name", ["values", "graph", "ranks", "examples", "region", "gradients", "pinned", "subclassed"]
)
def test_a_reader_without_the_features_asks_for_an_upgrade(name, monkeypatch):
    monkeypatch.setattr(container, "FEATURES", {})
    with pytest.raises(gp.FormatVersionError, match="needs the features"):
        load(name)
