"""Entries carried as one file, under the signing rules."""

import os
import pickle
import stat
import threading
import time
import warnings

import pytest
import torch
import zstandard

from graphpickle.cache.entry import pack_entry
from graphpickle.cache.graph_cache import GraphCache
from graphpickle.errors import CacheError, GraphPickleWarning, MissingFileError
from tests.cache.servers import Redis
from tests.cache.stores.test_trust import Trap, hits_of_a_run

pytestmark = pytest.mark.filterwarnings("error::graphpickle.errors.GraphPickleWarning")

X = torch.arange(4.0)
LEFT, RIGHT = 2, 3


def branching(x):
    """Each branch reads its own global, and so has its own recipe."""
    return x * LEFT if x.dim() == 1 else x * RIGHT


def hits_of_branches(cache, inputs):
    for x in inputs:
        assert torch.equal(cache.compile(branching, backend="eager", dynamic=False)(x), branching(x))
    return cache.stats().hits


@pytest.fixture
def places(tmp_path):
    return tmp_path / "source", tmp_path / "warm.pack", tmp_path / "target"


def pack_owners_code(source, file):
    with pytest.warns(GraphPickleWarning, match="owner key"):
        GraphCache(source).pack(file)


def test_graphs_keep_their_order_and_expiry(places):
    source, file, target = GraphCache(places[0]), places[1], GraphCache(places[2])
    for key, ttl in [("a", None), ("b", 600), ("expired", 0.001), ("c", None)]:
        source.put(key, key.upper(), ttl=ttl)
    source.get("a")
    target.put("a", "replaced")
    target.put("own", 1)
    time.sleep(0.002)
    before = source.entries()
    assert source.pack(file) == target.unpack(file) == target.unpack(file) == 3
    assert source.entries() == before
    live = [(entry.key, entry.expires) for entry in before if not entry.expired]
    assert [(entry.key, entry.expires) for entry in target.entries()] == [*live, ("own", None)]
    assert [target.get(key) for key in "abc"] == ["A", "B", "C"]


def test_what_expires_on_the_way_is_left_out(places, monkeypatch):
    source, file, target = places
    GraphCache(source).put("key", 1, ttl=600)
    GraphCache(source).pack(file)
    later = time.time() + 601
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.warns(GraphPickleWarning, match="1 entry is expired"):
        assert GraphCache(target).unpack(file) == 0


@pytest.mark.parametrize("packers", [None, "right"])
@pytest.mark.parametrize("unpackers", [None, "right"])
def test_only_writer_and_reader_need_the_secret(packers, unpackers, places):
    source, file, target = places
    hits_of_a_run(source, secret="right")
    assert GraphCache(source, secret=packers).pack(file) == GraphCache(target, secret=unpackers).unpack(file) > 0
    assert hits_of_a_run(target, secret="right") == 1


@pytest.mark.parametrize("secret", [None, "wrong"])
def test_unpacking_gives_no_trust(secret, places):
    source, file, target = places
    hits_of_a_run(source, secret="right")
    GraphCache(source, secret="right").pack(file)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        GraphCache(target, secret=secret).unpack(file)
    assert any("not signed with" in str(warning.message) for warning in caught) == bool(secret)
    assert hits_of_a_run(target, secret=secret) == 0


@pytest.mark.parametrize("secret", [None, "right"])
def test_an_owners_code_travels_only_with_trust(secret, places):
    source, file, target = places
    hits_of_a_run(source)
    pack_owners_code(source, file)
    assert (source / "owner.key").read_bytes() not in file.read_bytes()
    cache = GraphCache(target, secret=secret)
    with pytest.warns(GraphPickleWarning, match="trust=True"):
        assert cache.unpack(file) == 0
    assert cache.unpack(file, trust=True) > 0
    assert hits_of_a_run(target, secret=secret) == 1


def test_an_owner_gets_back_their_own_code(places):
    source, file, _ = places
    hits_of_a_run(source)
    pack_owners_code(source, file)
    assert GraphCache(source).clear() == GraphCache(source).unpack(file)
    assert hits_of_a_run(source) == 1


@pytest.mark.parametrize("signed_with", [None, b"a guess"])
def test_trust_does_not_cover_what_was_planted_in_the_source(signed_with, places, tmp_path):
    source, file, target = places
    hits_of_a_run(source)
    entries = [entry for entry in GraphCache(source).entries() if entry.kind == "compiled"]
    trap = zstandard.compress(pickle.dumps(Trap(tmp_path / "sprung")))
    for entry in entries:
        (source / f"{entry.name}.entry").write_bytes(pack_entry(entry.name, "compiled", "", trap, None, signed_with))
    pack_owners_code(source, file)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        GraphCache(target).unpack(file, trust=True)
    assert hits_of_a_run(target) == 0 and not (tmp_path / "sprung").exists()


def test_trust_needs_a_key_to_sign_with(places):
    source, file, target = places
    GraphCache(source).pack(file)
    cache = GraphCache(target)
    target.chmod(0o777)
    with pytest.raises(CacheError, match="private folder"):
        cache.unpack(file, trust=True)


@pytest.mark.parametrize("secret", [None, "right"])
def test_indexes_are_merged(secret, places):
    source, file, target = places
    hits_of_branches(GraphCache(source, secret=secret), [X])
    hits_of_branches(GraphCache(target, secret=secret), [X[None]])
    GraphCache(source, secret=secret).pack(file) if secret else pack_owners_code(source, file)
    GraphCache(target, secret=secret).unpack(file, trust=not secret)
    assert hits_of_branches(GraphCache(target, secret=secret), [X, X[None]]) == 2


@pytest.mark.parametrize("targets_secret", [None, "right"])
def test_what_cannot_be_checked_displaces_nothing_signed(targets_secret, places):
    source, file, target = places
    hits_of_branches(GraphCache(source, secret="right"), [X])
    hits_of_branches(GraphCache(target, secret=targets_secret), [X[None]])
    GraphCache(source).pack(file)
    with pytest.warns(GraphPickleWarning, match="so as not to lose"):
        GraphCache(target).unpack(file)
    assert hits_of_branches(GraphCache(target, secret=targets_secret), [X[None]]) == 1


def test_exports_travel_without_a_secret(places):
    source, file, target = places
    model = torch.nn.Linear(4, 2)
    GraphCache(source).export(model, (X,))
    GraphCache(target).export(model, (X[None],))
    assert GraphCache(source).pack(file) == GraphCache(target).unpack(file)
    cache = GraphCache(target)
    assert all(torch.equal(cache.export(model, (x,)).module()(x), model(x)) for x in (X, X[None]))
    assert cache.stats().hits == 2


def test_a_damaged_pack_adds_nothing(places):
    source, file, target = GraphCache(places[0]), places[1], GraphCache(places[2])
    source.put("a", 1)
    source.put("b", 2)
    source.pack(file)
    whole = file.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in [*flipped, *(whole[:length] for length in range(len(whole))), whole + b"\0", whole * 2]:
        file.write_bytes(damaged)
        with pytest.raises(CacheError, match=r"is damaged|is not a pack"):
            target.unpack(file)
    assert target.entries() == []
    with pytest.raises(MissingFileError):
        target.unpack(file.with_name("absent"))


def test_a_damaged_entry_is_not_packed(places):
    source, file, _ = places
    GraphCache(source).put("key", 1)
    [entry] = source.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    with pytest.warns(GraphPickleWarning, match="damaged"):
        assert GraphCache(source).pack(file) == 0


def test_a_pack_that_cannot_fit_evicts_nothing(places):
    source, file, target = GraphCache(places[0]), places[1], GraphCache(places[2], max_bytes=2000)
    target.put("own", 1)
    for number in range(20):
        source.put(str(number), number)
    source.pack(file)
    with pytest.raises(CacheError, match="max_bytes"):
        target.unpack(file)
    assert [entry.key for entry in target.entries()] == ["own"]


def test_a_pack_goes_through_a_pipe(places):
    source, pipe, target = GraphCache(places[0]), places[1], GraphCache(places[2])
    source.put("key", 1)
    os.mkfifo(pipe)
    threading.Thread(target=source.pack, args=(pipe,), daemon=True).start()
    assert target.unpack(pipe) == target.get("key") == 1


def test_a_pack_goes_through_a_url(places):
    pytest.importorskip("fsspec")
    source, target, url = GraphCache(places[0]), GraphCache(places[2]), f"memory://{places[1]}"
    source.put("key", 1)
    assert source.pack(url) == target.unpack(url) == target.get("key") == 1
    with pytest.raises(MissingFileError):
        target.unpack(f"{url}.absent")


@pytest.mark.parametrize(
    ("secret", "umask", "exists", "mode"),
    [
        ("right", 0o022, False, 0o755),
        ("right", 0o027, False, 0o750),
        ("right", 0o000, False, 0o755),
        ("right", 0o077, False, 0o700),
        ("right", 0o022, True, 0o700),
        (None, 0o022, False, 0o700),
    ],
)
def test_a_new_folder_for_a_signed_pack_is_as_readable_as_the_umask_allows(secret, umask, exists, mode, places):
    source, file, target = places
    GraphCache(source, secret=secret).put("key", 1)
    GraphCache(source).pack(file)
    if exists:
        target.mkdir(0o700)
    before = os.umask(umask)
    try:
        GraphCache(target).unpack(file)
    finally:
        os.umask(before)
    assert stat.S_IMODE(target.stat().st_mode) == mode


def test_a_server_is_packed_and_filled(places, tmp_path):
    source, file, target = places
    with Redis(tmp_path) as server:
        hits_of_branches(GraphCache(server.url, local=source, secret="right"), [X])
        assert GraphCache(server.url).pack(file, local_only=True) == 0
        assert GraphCache(server.url).pack(file) == len(server.contents())
        server.empty()
        hits_of_branches(GraphCache(server.url, local=tmp_path / "other", secret="right"), [X[None]])
        GraphCache(server.url, local=target, secret="right").unpack(file)
        assert hits_of_branches(GraphCache(server.url, local=tmp_path / "new", secret="right"), [X, X[None]]) == 2
    with pytest.raises(CacheError, match="failed"):
        GraphCache(server.url, secret="right").unpack(file)
