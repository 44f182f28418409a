import shutil
import sys
from pathlib import Path

import pytest

import graphpickle
from tests.cli import models

pytest.importorskip("graphviz")
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not installed")


@needs_dot
@pytest.mark.parametrize(
    ("name", "start"), [("a b.SVG", b"<?xml"), ("a.png", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.dot", b"digraph")]
)
def test_the_ending_chooses_the_format_and_no_trust_is_needed(cli, name, start):
    graphpickle.dump(models.calling_double(), "a.gpk")
    assert cli("draw", "a.gpk", "-o", name) == (0, "", "")
    assert Path(name).read_bytes().startswith(start)


def test_flags_reach_the_picture(cli):
    graphpickle.dump([models.mlp(), models.tied()], "a.gpk")
    common = "draw", "a.gpk", "-o", "-", "--to", "DOT"
    assert "--graph with one of root[0], root[1]" in cli(*common).error
    assert "Embedding" in cli(*common, "--graph", "[1]").out
    assert "Embedding" not in cli(*common, "--graph", "root[1]", "--depth", "0").out
    assert "scale" not in cli(*common, "--graph", "root[1]").out
    assert "scale" in cli(*common, "--graph", "root[1]", "--all").out


def test_refusals(cli, monkeypatch):
    graphpickle.dump(models.mlp(), "a.gpk")
    graphpickle.dump([1], "list.gpk")
    assert "End it in .svg" in cli("draw", "a.gpk", "-o", "a.jpeg").error
    assert "would destroy" in cli("draw", "a.gpk", "-o", "a.gpk", "--to", "svg").error
    assert "holds no graph" in cli("draw", "list.gpk", "-o", "a.svg").error
    monkeypatch.setenv("PATH", "")
    assert "apt install graphviz" in cli("draw", "a.gpk", "-o", "a.svg").error
    monkeypatch.setitem(sys.modules, "graphviz", None)
    assert "graphpickle[draw]" in cli("draw", "a.gpk", "-o", "a.svg").error
    assert not Path("a.svg").exists()
