"""A graph that is used as a key stands for its weights too, in new entries and in those of release 0.1."""

import shutil
import time

import pytest
import torch

import graphpickle as gp
from tests.cache.stores.first_release import X, checkpoint, doubled
from tests.support.processes import REPOSITORY

OTHER_CHECKPOINTS = {"both layers": (3.0, 4.0), "one layer": (1.0, 4.0), "swapped layers": (2.0, 1.0)}


@pytest.fixture
def old(folder):
    shutil.copytree(REPOSITORY / "tests/frozen/cache", folder)
    return gp.GraphCache(folder)


@pytest.mark.parametrize("as_key", [lambda graph: graph, lambda graph: torch.export.export(graph, (X,))])
def test_each_checkpoint_has_its_own_entry(as_key, cache):
    graphs = [checkpoint(), *(checkpoint(*scales) for scales in OTHER_CHECKPOINTS.values())]
    for graph in graphs * 2:
        assert torch.equal(cache.get_or_create((as_key(graph), "lowered"), lambda graph=graph: graph)(X), graph(X))
    assert cache.stats().hits == len(graphs)


def test_weights_that_change_in_place_change_the_key(cache):
    graph = checkpoint()
    cache.put(graph, "before")
    graph.get_parameter("1.bias").data[0] += 1
    assert (cache.get(graph), cache.get(checkpoint())) == (None, "before")


def test_old_entries_open_for_the_same_weights(old, warnings_logged):
    graph = checkpoint()
    loaded = [old.get(graph), old.get((graph, "lowered")), old.get((graph, "with an input"))[0]]
    assert all(torch.equal(each(X), graph(X)) for each in loaded)
    assert torch.equal(old.get((graph, "state"))["1.weight"], graph.get_parameter("1.weight"))
    assert old.get(graph, device="meta").get_parameter("0.bias").is_meta
    assert torch.equal(old.get(torch.fx.symbolic_trace(doubled)), X)
    assert warnings_logged() == []


@pytest.mark.parametrize("change", OTHER_CHECKPOINTS)
def test_old_entries_stay_shut_for_other_weights(change, old):
    other = checkpoint(*OTHER_CHECKPOINTS[change])
    for key in [other, *((other, name) for name in ("lowered", "with an input", "state", "halved", "bytes"))]:
        assert old.get(key) is old.get(key, fake=True) is None
    old.put(other, "the other's")
    assert torch.equal(old.get(checkpoint())(X), checkpoint()(X))


@pytest.mark.parametrize("scales", [(1.0, 2.0), (3.0, 4.0)])
def test_old_entries_without_weights_serve_every_checkpoint(scales, old):
    graph = checkpoint(*scales)
    assert torch.equal(old.get((graph, "external"), state_dict=graph.state_dict())(X), graph(X))
    assert old.get((graph, "note")) == "no weights"


def test_an_old_entry_of_unknown_weights_misses_and_says_how_to_read_it(old, warnings_logged):
    key = checkpoint(), "halved"
    assert old.get(key) is None
    [warning] = warnings_logged()
    [entry] = [entry for entry in old.entries() if entry.name[:12] in warning]
    assert "entries()" in warning and old.get(entry).get_parameter("1.bias").tolist() == [2] * 4


def test_an_old_entry_that_was_overwritten_does_not_come_back(old, monkeypatch):
    old.put(checkpoint(), "new", ttl=600)
    assert old.get(checkpoint()) == "new"
    later = time.time() + 601
    monkeypatch.setattr(time, "time", lambda: later)
    assert old.get(checkpoint()) is None
