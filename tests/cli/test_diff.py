import shlex
from pathlib import Path

import torch

import graphpickle
from graphpickle import Options
from tests.cli import models

EXTERNAL = Options(tensors="external")


def test_the_same_graph_packed_differently_is_the_same(cli):
    graphpickle.dump(models.mlp(), "a.gpk")
    graphpickle.dump(models.mlp(), "b.gpk", Options(compress_weights=False, compression_level=9))
    assert cli("diff", "a.gpk", "b.gpk") == (0, "", "")


def test_weights_differ_unless_they_are_not_read(cli):
    graphpickle.dump(models.mlp(0), "a.gpk")
    graphpickle.dump(models.mlp(1), "b.gpk")
    status, out, _ = cli("diff", "a.gpk", "b.gpk")
    assert (status, out.splitlines()) == (1, graphpickle.differences(models.mlp(0), models.mlp(1)))
    assert cli("diff", "a.gpk", "b.gpk", "--fake").status == 0


def test_payloads_without_weights_still_compare_their_constants(cli):
    changed = models.tied()
    changed.scale += 1
    for name, gm in (("a.gpk", models.tied(0)), ("b.gpk", models.tied(1)), ("c.gpk", changed)):
        graphpickle.dump(gm, name, EXTERNAL)
    assert cli("diff", "a.gpk", "b.gpk") == (0, "", "")
    status, out, _ = cli("diff", "a.gpk", "c.gpk")
    assert status == 1 and out.startswith("root.scale")


def test_one_payload_has_weights_and_the_other_has_not(cli):
    graphpickle.dump(models.mlp(), "a.gpk")
    graphpickle.dump(models.mlp(), "b.gpk", EXTERNAL)
    assert cli("diff", "a.gpk", "b.gpk")[:2] == (1, "weights: b.gpk leaves them out, and a.gpk does not\n")
    assert cli("diff", "a.gpk", "b.gpk", "--fake").status == 0


def test_a_damaged_file_is_an_error_and_is_named(cli):
    graphpickle.dump(models.mlp(), "a.gpk")
    Path("b.gpk").write_bytes(Path("a.gpk").read_bytes()[:200])
    assert "error: b.gpk: the payload is damaged" in cli("diff", "a.gpk", "b.gpk").error


def test_the_remedy_for_trust_can_be_pasted(cli):
    gm = models.calling_double()
    with gm.graph.inserting_before(gm.graph.output_node()):
        gm.graph.call_method("own_method", (next(iter(gm.graph.nodes)),))
    graphpickle.dump(gm, "a.gpk")
    flags = cli("diff", "a.gpk", "a.gpk").error.partition("pass ")[2].removesuffix(".")
    assert flags == "--trust '*.own_method' --trust tests.cli.models.double"
    assert cli("diff", "a.gpk", "a.gpk", *shlex.split(flags)).status == 0
    assert cli("diff", "a.gpk", "a.gpk", "--trust", " tests.cli, *.own_method").status == 0
    assert "--trust got '*'" in cli("diff", "a.gpk", "a.gpk", "--trust", "*").error


def test_metadata_that_was_not_read_is_never_called_the_same(cli):
    graphpickle.dump(models.annotated("a"), "a.gpk")
    graphpickle.dump(models.annotated("b"), "b.gpk")
    message = cli("diff", "a.gpk", "b.gpk").error
    assert "--trust tests.cli.models.Note" in message and "--no-meta" in message
    assert cli("diff", "a.gpk", "b.gpk", "--no-meta") == (0, "", "")
    assert cli("diff", "a.gpk", "b.gpk", "--trust", "tests.cli.models.Note").status == 1


def test_text_of_a_payload_stays_text(cli):
    graphpickle.dump({models.HOSTILE: torch.ones(1)}, "a.gpk")
    graphpickle.dump({models.HOSTILE: models.HOSTILE}, "b.gpk")
    status, out, _ = cli("diff", "a.gpk", "b.gpk")
    assert status == 1 and "[bold red]" in out and out.removesuffix("\n").isprintable()
