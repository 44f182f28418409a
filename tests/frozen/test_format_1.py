"""Payloads of format version 1 open whole in every later release. The files are never written again."""

import hashlib

import pytest
import torch

import graphpickle as gp
from graphpickle._format import compression, schema, tables
from graphpickle._format.container import Container
from graphpickle._format.sources import Source
from tests.frozen.cases import FOLDER, GRAPHS, VALUES, results
from tests.support.payloads import tables_of

pytestmark = pytest.mark.filterwarnings("error::graphpickle.MetadataWarning")


def load(name, **arguments):
    return gp.load(FOLDER / f"{name}.gpk", trusted=["tests"], **arguments)


def test_the_files_are_unchanged():
    listed = dict(line.split()[::-1] for line in (FOLDER / "SHA256SUMS").read_text().splitlines())
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in FOLDER.glob("*.gpk")} == listed


@pytest.mark.parametrize("name", VALUES)
def test_values(name):
    built, loaded = VALUES[name](), load(name)
    if name == "symbols":
        x, *_, mode, env = loaded
        assert x.fake_mode is mode and mode.shape_env is env and env.guards and env.deferred_runtime_asserts
        built, loaded = built[:-2], loaded[:-2]
    assert gp.differences(built, loaded) == []


@pytest.mark.parametrize("meta", [True, False])
@pytest.mark.parametrize("name", GRAPHS)
def test_graphs(name, meta):
    state, ops, expected = load(f"{name}.expected")
    graph, args = load(name, meta=meta, state_dict=state)
    assert [op for op, _ in gp.node_kinds(graph)] == ops
    torch.testing.assert_close(results(graph, args), expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_raw_weights_can_be_mapped():
    assert gp.differences(load("raw", mmap=True), [torch.arange(9000.0), torch.arange(3)]) == []


def test_they_cover_the_format():
    payloads = [path.read_bytes() for path in FOLDER.parent.glob("*/*.gpk")]
    every = [tables_of(payload) for payload in payloads]
    assert {entry[0] for t in every for entry in t.values} == {*schema.LITERAL_TAGS, *schema.COMPOSITE_TAGS}
    assert {call.op for t in every for call in t.calls} == set(tables.NODE_OPS)
    assert {kind.source for t in every for kind in t.storage_kinds} == {"data", "fake", "external", "meta"}
    assert {"range", "hint", "source", "replacement", "divisible", "guard", "axiom", "assertion"} <= {
        fact[0] for t in every for fact in t.facts
    }
    codecs = {chunk.codec for payload in payloads for chunk in Container(Source(payload)).chunks()}
    assert codecs == {compression.RAW, compression.ZSTD, compression.PLANES_16, compression.PLANES_32}
    for field in ("stars", "wrapped", "public_form", "annotation"):
        assert any(getattr(call, field) for t in every for call in t.calls), field
    assert any(graph.prints_public_names for t in every for graph in t.graphs)
    assert any(any(t.tensor_bases) for t in every)
