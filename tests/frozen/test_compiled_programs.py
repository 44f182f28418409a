"""The graphs of compiled programs open in every later release, whatever becomes of their kernels."""

import hashlib

import pytest
import torch

import graphpickle as gp
from graphpickle._format import container
from tests.frozen.compiled_cases import FOLDER


def test_the_files_are_unchanged():
    listed = dict(line.split()[::-1] for line in (FOLDER / "SHA256SUMS").read_text().splitlines())
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in FOLDER.glob("*.gpk")} == listed


@pytest.mark.filterwarnings("ignore:the compiled program runs its graph")
@pytest.mark.parametrize("native", [False, True])
def test_it_runs_whether_or_not_its_kernels_fit(native):
    assert gp.load(FOLDER / "linear.gpk", native=native)(torch.ones(2, 2)).tolist() == [[6], [6]]


def test_the_graph_runs_and_keeps_the_kernels_of_other_machines():
    with pytest.warns(gp.GraphPickleWarning, match=r"torch '0\.1'.*torch '0\.2'"):
        compiled = gp.load(FOLDER / "two_machines.gpk", native=True)
    for calls in (1, 2):
        assert compiled(torch.ones(1, 8), scale=2).values.tolist() == [[2 * calls * (1 + n) for n in range(8)]]
    assert [code["torch"] for code in gp.inspect(gp.dumps(compiled)).compiled_code] == ["0.1", "0.2"]


def test_a_reader_without_the_feature_asks_for_an_upgrade(monkeypatch):
    monkeypatch.setattr(container, "FEATURES", {"native": "native"})
    with pytest.raises(gp.FormatVersionError, match="compiled_programs"):
        gp.load(FOLDER / "linear.gpk")
