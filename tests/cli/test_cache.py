import json
import time
from pathlib import Path

import pytest
import torch

from graphpickle import GraphCache, Options
from tests.cache.servers import Redis
from tests.cache.stores.test_trust import hits_of_a_run
from tests.cli import models


@pytest.fixture
def cache():
    cache = GraphCache()
    cache.put("expired", 1, ttl=0.001)
    cache.put("large", torch.ones(50_000), Options(compress_weights=False))
    cache.put(models.HOSTILE, models.mlp())
    time.sleep(0.002)
    return cache


def test_list(cli, cache):
    assert [entry["key"] for entry in json.loads(cli("cache", "list", "--json").out)] == [
        models.HOSTILE,
        "large",
        "expired",
    ]
    title, _, *rows = cli("cache", "list", cache.location).out.splitlines()
    assert title == f"{cache.location}: 3 entries"
    assert len(rows) == 3 and all(map(str.isprintable, rows)) and "200." in rows[1]


def test_stats(cli, cache):
    stats = json.loads(cli("cache", "stats", "--json").out)
    assert (stats["entries"], stats["expired"], stats["bytes"]) == (3, 1, cache.stats().bytes)
    assert cli("cache", "stats").out.splitlines()[2].split()[:4] == ["local", "graph", "3", "1"]


@pytest.mark.parametrize("size", ["100000", "100,000", " 100 KB ", "0.1mb", "100KiB", "100k"])
def test_prune_removes_the_expired_and_then_the_least_recently_used(cli, cache, size):
    assert cli("cache", "prune").out == f"Removed 1 entry from {cache.location}.\n"
    assert cli("cache", "prune", "--max-bytes", size).out.startswith("Removed 1 entry")
    assert [entry.key for entry in cache.entries()] == [models.HOSTILE]


@pytest.mark.parametrize("size", ["1,5GB", "-1", "lots", ""])
def test_a_doubtful_size_removes_nothing(cli, cache, size):
    assert "is not a size" in cli("cache", "prune", f"--max-bytes={size}").error
    assert len(cache.entries()) == 3


def test_clear_leaves_other_files(cli, cache):
    Path(cache.location, "notes.txt").write_text("mine")
    assert cli("cache", "clear").out.startswith("Removed 3 entries")
    assert cache.entries() == [] and Path(cache.location, "notes.txt").exists()


def test_a_mistyped_location_is_neither_made_nor_the_default(cli, cache):
    assert "no cache folder 'typo'" in cli("cache", "list", "typo").error
    assert "is empty" in cli("cache", "clear", "").error
    assert not Path("typo").exists() and len(cache.entries()) == 3


@pytest.mark.slow
def test_a_shared_store(cli, tmp_path):
    server = Redis(tmp_path)
    server.start()
    try:
        GraphCache(server.url).put("key", 1)
        listing = cli("cache", "list", server.url).out
        assert "local" in listing and "shared" in listing and "w0rd" not in listing
        assert cli("cache", "clear", server.url, "--local-only").status == 0
        assert [kind["store"] for kind in json.loads(cli("cache", "stats", server.url, "--json").out)["kinds"]] == [
            "shared"
        ]
        assert cli("cache", "clear", server.url).status == 0 and server.contents() == {}
    finally:
        server.stop()
    assert "w0rd" not in cli("cache", "list", server.url).error


def test_pack_and_unpack(cli, cache):
    assert cli("cache", "pack", "warm pack").out == f"Packed 2 entries from {cache.location} into warm pack.\n"
    for place in (["new/folder"], ["--cache", "other"]):
        assert cli("cache", "unpack", "warm pack", *place).out.startswith("Unpacked 2 entries")
        assert torch.equal(GraphCache(place[-1]).get("large"), torch.ones(50_000))
    assert "named twice" in cli("cache", "unpack", "warm pack", "one", "--cache", "two").error
    assert "no cache folder" in cli("cache", "pack", "warm pack", "typo").error
    Path("warm pack").write_bytes(Path("warm pack").read_bytes()[:-1])
    assert "is damaged" in cli("cache", "unpack", "warm pack").error


def test_unpack_says_what_it_left_out(cli):
    hits_of_a_run()
    assert "owner key" in cli("cache", "pack", "warm.pack").err
    result = cli("cache", "unpack", "warm.pack", "target")
    assert result.out.startswith("Unpacked 0 entries") and "left out" in result.err and "--trust" in result.err
    assert cli("cache", "unpack", "warm.pack", "target", "--trust").err == ""
    assert hits_of_a_run("target") == 1


def test_a_pack_on_standard_output_is_all_that_is_there(cli, cache, start):
    Path("warm.pack").write_bytes(start("cache", "pack", "/dev/stdout").communicate()[0])
    assert cli("cache", "unpack", "warm.pack", "target").out.startswith("Unpacked 2 entries")
