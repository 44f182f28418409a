"""put, get and the upkeep of a folder."""

import os
import pickle
import resource
import signal
import time

import pytest
import torch
from torch._subclasses import FakeTensor

from graphpickle.cache.graph_cache import GraphCache
from graphpickle.errors import CacheError, LimitError, UntrustedError, UsageError
from graphpickle.options import Options
from graphpickle.pickler import dump
from tests.support.processes import run_python


def graph(factor):
    return torch.fx.symbolic_trace(lambda x: x * factor)


def noise(seed):
    return torch.randint(256, (10_000,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def keys(cache):
    return [entry.key for entry in cache.entries()]


def outside_function(x):
    return x


def test_put_and_get(cache):
    assert cache.get("key") is None
    assert cache.get("key", default=7) == 7
    cache.put("key", graph(2))
    cache.put("key", graph(3))
    assert cache.get("key")(5) == 15
    stats = cache.stats()
    assert (stats.hits, stats.misses, stats.entries) == (1, 2, 1)


def test_get_takes_the_arguments_of_loads(cache):
    model = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    cache.put("whole", model)
    cache.put("bare", model, Options(tensors="external"))
    assert all(weight.is_meta for weight in cache.get("whole", device="meta").parameters())
    assert all(isinstance(weight, FakeTensor) for weight in cache.get("whole", fake=True).parameters())
    assert torch.equal(cache.get("bare", state_dict=model.state_dict())(torch.ones(2)), model(torch.ones(2)))


def test_a_refusal_is_not_damage(cache):
    calls = torch.fx.Graph()
    calls.output(calls.call_function(outside_function, (calls.placeholder("x"),)))
    cache.put("key", torch.fx.GraphModule({}, calls))
    with pytest.raises(UntrustedError):
        cache.get_or_create("key", lambda: None)
    with pytest.raises(LimitError):
        cache.get("key", limits={"max_nodes": 1})
    assert cache.get("key", trusted=[outside_function])(4) == 4


def test_graphs_are_keys_by_content(cache):
    cache.put(graph(2), "two")
    cache.put((graph(2), "lowered"), "two, lowered")
    assert [cache.get(key) for key in (graph(2), graph(3), (graph(2), "lowered"))] == ["two", None, "two, lowered"]


def test_keys_never_become_paths(cache, folder, tmp_path):
    odd = [
        "",
        ".",
        "../escape",
        str(tmp_path / "absolute"),
        "a\0b",
        "Key",
        "key",
        " key",
        "é😀" * 5000,
        "\udcff",
        "CON",
    ]
    for number, key in enumerate(odd):
        cache.put(key, number)
    assert [cache.get(key) for key in odd] == list(range(len(odd)))
    assert {path.parent for path in tmp_path.rglob("*")} == {tmp_path, folder}
    assert {entry.kind for entry in cache.entries()} == {"graph"}


def test_get_or_create_builds_once_and_applies_load_arguments(cache):
    built = []
    for _ in range(2):
        assert cache.get_or_create("none", lambda: built.append(1)) is None
        assert cache.get_or_create("tensor", lambda: torch.ones(2), device="meta").is_meta
    assert built == [1]
    assert cache.get("tensor").device.type == "cpu"


def test_a_build_that_fails_nests_or_cannot_be_saved(cache, warnings_logged):
    with pytest.raises(ZeroDivisionError):
        cache.get_or_create("key", lambda: 1 / 0)
    assert cache.get_or_create("key", lambda: cache.get_or_create("key", lambda: 1) + 1) == 2
    assert cache.get_or_create("lambda", lambda: lambda: 3)() == 3
    assert "not cached" in warnings_logged()[0]


def test_the_least_recently_used_goes_first(folder):
    cache = GraphCache(folder, max_bytes=35_000)
    for key in "abc":
        cache.put(key, noise(ord(key)))
    cache.get("a")
    cache.put("d", noise(0))
    assert keys(cache) == ["d", "a", "c"]
    assert cache.stats().bytes == sum(file.stat().st_size for file in folder.iterdir()) <= 35_000
    assert cache.prune(max_bytes=15_000) == 2
    assert keys(cache) == ["d"]


def test_an_entry_over_the_limit_evicts_only_its_own_old_value(folder, warnings_logged):
    cache = GraphCache(folder, max_bytes=5000)
    cache.put("small", 1)
    cache.put("key", "old")
    cache.put("key", noise(0))
    assert (cache.get("small"), cache.get("key")) == (1, None)
    assert "max_bytes" in warnings_logged()[0]


def test_any_damage_is_a_miss_and_is_replaced(cache, folder):
    cache.put("key", "old")
    [file] = folder.iterdir()
    whole = file.read_bytes()
    signature = range(24, 56)  # unused without a secret
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)) if at not in signature]
    for damaged in [*flipped, *(whole[:length] for length in range(len(whole))), whole + b"\0"]:
        file.write_bytes(damaged)
        assert cache.get("key") is None
        assert len(cache.entries()) == 1
    assert cache.get_or_create("key", lambda: "new") == cache.get("key") == "new"


def test_prune_and_clear_touch_only_the_caches_files(cache, folder):
    (folder / "notes.txt").write_text("mine")
    cache.put("expired", 1, ttl=0.01)
    cache.put("kept", 2)
    (folder / f"{'0' * 64}.entry").write_bytes(b"damaged")
    for name, age in [(".gpk-aa.tmp", 3600), (".gpk-bb.tmp", 0)]:
        (folder / name).touch()
        os.utime(folder / name, (time.time() - age,) * 2)
    time.sleep(0.02)
    assert cache.get("expired") is None
    assert cache.prune() == 2
    assert keys(cache) == ["kept"]
    assert [file.name for file in folder.glob(".gpk*")] == [".gpk-bb.tmp"]
    assert cache.clear() == 1
    assert [file.name for file in folder.iterdir()] == ["notes.txt"]


def test_a_failed_write_or_a_vanished_folder_does_not_stop_the_job(cache, folder, warnings_logged):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    value = noise(0)

    def build():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        return value

    try:
        assert cache.get_or_create("key", build) is value
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "cannot write" in warnings_logged()[0]
    folder.rmdir()
    assert (cache.get("key"), cache.entries(), cache.clear()) == (None, [], 0)
    cache.put("key", 1)
    assert cache.get("key") == 1


def test_locations(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for spelling in ["my cache", "~/my cache", " ~/my cache/ ", tmp_path / "my cache", f"file://{tmp_path}/my%20cache"]:
        assert GraphCache(spelling).location == str(tmp_path / "my cache")
    assert GraphCache().location == str(tmp_path / "user cache" / "graphpickle")
    monkeypatch.setenv("GRAPHPICKLE_CACHE", "~/other")
    assert GraphCache().location == str(tmp_path / "other")


@pytest.mark.parametrize("path", ["{}/run#1", "{}/what?", "localhost{}/run", "relative/run", "~/run", "{}/a%23b"])
def test_a_file_url_is_the_same_folder_as_for_dump(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    url = "file://" + path.format(tmp_path)
    location = GraphCache(url).location
    dump(1, f"{url}/file.gpk")
    assert os.listdir(location) == ["file.gpk"]


@pytest.mark.parametrize("layers", ["simplecache::", "FileCache::simplecache::"])
@pytest.mark.parametrize("url", ["memory://user:hidden@graphs", "file:///graphs"])
def test_a_chain_of_fsspec_layers_is_not_taken_for_a_folder(layers, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=f"Leave out '{layers}'") as caught:
        GraphCache(layers + url)
    assert "hidden" not in str(caught.value)
    assert not list(tmp_path.glob("*::*"))


@pytest.mark.parametrize(
    "arguments",
    [
        {"location": ""},
        {"location": 3},
        {"max_bytes": -1},
        {"max_bytes": "1GB"},
        {"ttl": 0},
        {"timeout": float("nan")},
        {"secret": ""},
        {"local": "elsewhere"},
    ],
    ids=str,
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(UsageError, match=next(iter(arguments))):
        GraphCache(**arguments)


def test_a_cache_can_be_sent_to_a_worker(folder):
    cache = GraphCache(folder, secret="right")
    pickle.loads(pickle.dumps(cache)).put("key", 1)
    assert cache.get("key") == 1


def test_a_file_is_no_location(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(CacheError, match="cache folder"):
        GraphCache(tmp_path / "file")


def test_upkeep_needs_no_torch(cache, folder):
    cache.put("key", 1)
    code = """
        import sys
        from graphpickle.cache.graph_cache import GraphCache
        cache = GraphCache(sys.argv[1])
        print(cache.stats().entries, cache.entries()[0].key, cache.prune(), cache.clear(), "torch" in sys.modules)
    """
    assert run_python(code, folder).split() == ["1", "key", "0", "1", "False"]
