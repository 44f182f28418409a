"""The local folder follows the server while that answers, and loses nothing that was written while it was away."""

import contextlib
import itertools
import time

import pytest
import torch

from graphpickle.cache.graph_cache import GraphCache
from graphpickle.cache.stores import shared
from graphpickle.cache.stores.servers.redis import RedisServer
from tests.cache.stores.test_servers import as_user
from tests.cache.test_packs import X, branching


@pytest.fixture
def start(redis_server, tmp_path):
    """Opens the cache as a new process on the machine of this name would."""
    return lambda name, url=redis_server.url, **arguments: GraphCache(url, local=tmp_path / name, **arguments)


@pytest.fixture
def outage(monkeypatch):
    monkeypatch.setattr(shared, "FIRST_PAUSE_SECONDS", 0)

    def unreachable(*_, **__):
        raise ConnectionError

    @contextlib.contextmanager
    def outage():
        with monkeypatch.context() as patch:
            patch.setattr(RedisServer, "_call_once", unreachable)
            yield

    return outage


def test_an_overwritten_or_cleared_key_is_never_served_from_the_folder(machine):
    first, second = machine(), machine()
    for number, writer in enumerate([first, second, second, first]):
        writer.put("key", number)
        assert first.get("key") == second.get("key") == second.get_or_create("key", list) == number
    machine().clear()
    assert first.get("key") is second.get("key") is None
    assert first.entries() == second.entries() == []


def test_a_current_copy_is_not_downloaded_again(start, redis_server):
    start("writer").put("key", 1)
    assert [start(name).get("key") for name in ("writer", "reader", "reader")] == [1] * 3
    assert redis_server.client.info("commandstats")["cmdstat_get"]["calls"] == 1


def test_a_value_that_overwrote_a_key_and_expired_leaves_a_miss(machine):
    reader = machine()
    reader.put("key", "old")
    machine().put("key", "new", ttl=0.001)
    time.sleep(0.01)
    assert reader.get("key") is None


def test_an_outage_serves_the_last_known_state(start, outage):
    writer, reader = start("writer"), start("reader")
    writer.put("cleared", 1)
    assert reader.get("cleared") == 1
    writer.clear()
    writer.put("kept", 2)
    assert [reader.get("cleared"), reader.get("kept")] == [None, 2]
    with outage():
        assert [reader.get("cleared"), reader.get("kept")] == [None, 2]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("asked_for", ["new", "overwritten", "another key"])
def test_what_was_put_during_an_outage_reaches_the_server(restarts, asked_for, start, outage):
    start("other").put("overwritten", "before")
    cache = start("cut off")
    with outage():
        cache.put("new", "during")
        cache.put("overwritten", "during")
    cache = start("cut off") if restarts else cache
    cache.get(asked_for)
    assert [each.get(key) for each in (start("other"), cache) for key in ("new", "overwritten")] == ["during"] * 4
    start("other").clear()
    assert start("cut off").get("new") is None


def test_a_late_write_does_not_undo_a_later_one(start, outage):
    cache = start("cut off")
    with outage():
        cache.put("key", "earlier")
    start("other").put("key", "later")
    assert cache.get("key") == start("third").get("key") == "later"


def test_a_slow_clock_does_not_lose_a_write(start, outage, monkeypatch):
    start("other").put("key", "before")
    cache, earlier = start("cut off"), time.time() - 3600
    assert cache.get("key") == "before"
    with outage(), monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: earlier)
        cache.put("key", "during")
    assert cache.get("key") == start("other").get("key") == "during"


def test_a_refused_write_is_served_until_the_key_is_overwritten(start, redis_server):
    url = as_user(redis_server, "+@read")
    start("writer").put("key", "first")
    start("reader", url).put("key", "refused")
    assert start("reader", url).get("key") == "refused"
    start("writer").put("key", "last")
    assert start("reader", url).get("key") == "last"


def test_an_entry_that_the_server_never_had_is_kept(start, tmp_path):
    """Release 0.1 left such entries behind after an outage, with no note of that."""
    GraphCache(tmp_path / "machine").put("key", 1)
    assert start("machine").get("key") == 1


def test_an_unsent_entry_goes_to_no_other_server(start, outage, redis_server):
    with outage():
        start("machine").put("key", 1)
    start("machine", redis_server.url.removesuffix("0") + "1").get("another key")
    assert redis_server.client.info("keyspace") == {}


def test_eviction_and_clearing_leave_no_notes(start, outage, tmp_path):
    cache = start("machine", max_bytes=1000)
    for number, state in itertools.product(range(5), (outage, contextlib.nullcontext)):
        with state():
            cache.put(f"{number} {state}", number)
    cache.clear()
    assert list((tmp_path / "machine").iterdir()) == []


@pytest.mark.parametrize("restarts", [False, True])
def test_manifests_are_merged_after_an_outage(restarts, start, outage):
    def call(cache, x):
        torch.compiler.reset()
        assert torch.equal(cache.compile(branching, backend="eager", dynamic=False)(x), branching(x))

    call(start("first", secret="right"), X)
    cache = start("cut off", secret="right")
    with outage():
        call(cache, X[None])
    (start("cut off", secret="right") if restarts else cache).get("anything")
    for x in (X, X[None]):
        call(start(f"new {x.dim()}", secret="right", on_miss="raise"), x)
