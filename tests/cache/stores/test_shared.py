"""Fleets, against a real redis-server and a real S3-compatible server."""

import pickle
import signal
import time
import traceback

import pytest
import torch

from graphpickle.cache.entry import pack_entry, read_header
from graphpickle.cache.graph_cache import GraphCache
from graphpickle.cache.stores import shared
from graphpickle.errors import CacheError
from tests.cache.servers import PASSWORD, S3_SECRET, Redis
from tests.cache.stores.test_trust import Trap

X = torch.arange(4.0)


def double(x):
    return x * 2


def test_machines_share_entries_and_keep_a_local_copy(machine, server, warnings_logged):
    machine().put("graph", (torch.fx.symbolic_trace(double), X))
    second = machine()
    graph, x = second.get("graph")
    assert torch.equal(graph(x), X * 2)
    assert [entry.key for entry in second.entries(local_only=True)] == ["graph"]
    server.empty()
    assert second.get("graph") is None
    assert machine().get("graph") is None
    assert warnings_logged() == []


def test_entries_expire_everywhere(machine, server):
    first = machine(ttl=3)
    first.put("brief", 1)
    second = machine()
    assert second.get("brief") == 1
    first.put("lasting", 2, ttl=600)
    time.sleep(max(0, min(entry.expires for entry in second.entries()) - time.time()) + 0.1)
    assert [cache.get("brief") for cache in (first, second, machine())] == [None] * 3
    if isinstance(server, Redis):
        assert len(server.contents()) == 1
    first.prune()
    assert len(server.contents()) == 1
    assert machine().get("lasting") == 2


def test_a_damaged_entry_is_replaced(machine, server):
    machine().put("key", "old")
    [(name, data)] = server.contents().items()
    server.store(name, data[:-3])
    assert machine().get_or_create("key", lambda: "new") == "new"
    assert machine().get("key") == "new"


def test_listing_and_clearing_leave_other_data_alone(machine, server):
    server.store_foreign()
    cache = machine()
    cache.put("key", 1)
    assert [(entry.key, entry.shared) for entry in cache.entries()] == [("key", False), ("key", True)]
    assert cache.clear(local_only=True) == 1
    assert cache.get("key") == 1
    assert cache.clear() == 1
    assert cache.get("key") is None
    assert list(server.contents().values()) == [b"data"]


def test_compiled_code_travels_only_with_a_secret(machine, server, warnings_logged):
    machine().compile(double, backend="eager")(X)
    assert server.contents() == {}
    assert len(warnings_logged()) == 1 and "GRAPHPICKLE_CACHE_SECRET" in warnings_logged()[0]
    for secret, hits in [("right", 0), ("right", 1), ("wrong", 0), (None, 0)]:
        cache = machine(secret=secret)
        assert torch.equal(cache.compile(double, backend="eager")(X), X * 2)
        assert cache.stats().hits == hits


def test_a_forged_entry_is_never_unpickled(machine, server, tmp_path):
    import zstandard

    machine(secret="right").compile(double, backend="eager")(X)
    trap = zstandard.compress(pickle.dumps(Trap(tmp_path / "sprung")))
    for key, data in server.contents().items():
        entry = read_header(key.removesuffix(".entry")[-64:], data)
        if entry.kind == "compiled":
            server.store(key, pack_entry(entry.name, entry.kind, entry.key, trap, None, b"a guess"))
    for secret in (None, "right"):
        cache = machine(secret=secret)
        assert torch.equal(cache.compile(double, backend="eager")(X), X * 2)
        assert cache.stats().hits == 0
    assert not (tmp_path / "sprung").exists()


def test_exports_travel_without_a_secret(machine):
    machine().export(torch.nn.Linear(4, 2), (X,))
    cache, model = machine(), torch.nn.Linear(4, 2)
    assert torch.equal(cache.export(model, (X,)).module()(X), model(X))
    assert cache.stats().hits == 1


def test_a_frozen_server_costs_one_wait_and_is_tried_again(machine, server, warnings_logged, monkeypatch):
    monkeypatch.setattr(shared, "FIRST_PAUSE_SECONDS", 600)
    cache = machine(timeout=2)
    server.process.send_signal(signal.SIGSTOP)
    try:
        assert [cache.get_or_create(f"key {n}", lambda n=n: n) for n in range(20)] == list(range(20))
        assert cache.get("key 3") == 3
        with pytest.raises(CacheError, match="failed"):
            cache.clear()
    finally:
        server.process.send_signal(signal.SIGCONT)
    [warning] = warnings_logged()
    assert "no answer in 2 s" in warning
    machine().put("from elsewhere", "here")
    assert cache.get("from elsewhere") is None
    monotonic = time.monotonic
    monkeypatch.setattr(shared, "time", type("Later", (), {"monotonic": lambda: monotonic() + 600}))
    assert cache.get("from elsewhere") == "here"
    assert machine().get("key 0") == 0


def test_a_server_that_is_down_at_first(tmp_path, warnings_logged, monkeypatch):
    monkeypatch.setattr(shared, "FIRST_PAUSE_SECONDS", 0)
    server = Redis(tmp_path)
    cache = GraphCache(server.url)
    cache.put("early", 1)
    assert cache.get("early") == 1
    assert "ConnectionError" in warnings_logged()[0]
    server.start()
    try:
        cache.put("late", 2)
        assert len(server.contents()) == 2
    finally:
        server.stop()


def test_credentials_stay_out_of_messages(server, tmp_path, caplog):
    if isinstance(server, Redis):
        url, options = server.url.replace("w0rd", "w0rd-wrong"), None
    else:
        url, options = server.url, {**server.options, "secret": S3_SECRET + "-wrong"}
    cache = GraphCache(url, storage_options=options, secret="hmac-secret", timeout=60)
    cache.put("key", 1)
    with pytest.raises(CacheError) as raised:
        cache.entries()
    shown = [caplog.text, repr(cache), repr(cache.stats()), *traceback.format_exception(raised.value)]
    shown += [str(path) for path in tmp_path.rglob("*")]
    assert "failed" in caplog.text
    assert not any(secret in text for text in shown for secret in ("w0rd", PASSWORD, S3_SECRET, "hmac-secret"))
