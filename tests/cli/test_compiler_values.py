"""Payloads with required features, through the commands."""

import re
from pathlib import Path

import pytest

import graphpickle
from graphpickle._format.container import Container
from graphpickle._format.sources import Source
from tests.frozen.compiler_cases import FOLDER


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.gpk")), ids=lambda path: path.stem)
def test_a_change_of_compression_keeps_features_and_frames(cli, path):
    assert cli("convert", path, "a.gpk", "--level", "1").status == 0
    before, after = (Container(Source(Path(name).read_bytes())) for name in (path, "a.gpk"))
    assert (after.features, after.frames.keys()) == (before.features, before.frames.keys())
    assert cli("verify", "a.gpk").status == cli("inspect", "a.gpk").status == 0


def test_compiled_code_is_shown_and_needs_its_flag(cli):
    path = FOLDER / "region.gpk"
    assert re.search(r"kind +inductor_artifact\n +torch +2\.14\.1", cli("inspect", path).out)
    assert "pass --native." in cli("diff", path, path).error
    assert "--native" not in cli("diff", path, path, "--native").err


@pytest.mark.parametrize(("name", "needed"), [("values", "Guarded"), ("graph", "Ratio")])
def test_reduced_and_registered_classes_need_trust(name, needed):
    assert f"tests.frozen.compiler_cases.{needed}" in graphpickle.inspect(FOLDER / f"{name}.gpk").untrusted_names
