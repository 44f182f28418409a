"""Pickles and native code are read only from those who may run code here anyway."""

import errno
import logging
import os
import pathlib
import pickle
import shutil
import stat
import traceback

import pytest
import torch
import zstandard

from graphpickle.cache.entry import pack_entry
from graphpickle.cache.graph_cache import GraphCache
from graphpickle.cache.keys.manifests import Key
from graphpickle.cache.stores.folder import Folder
from graphpickle.errors import CacheMissError, GraphPickleError
from tests.cache.servers import free_ports

X = torch.arange(4.0)


class Trap:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def triple(x):
    return x * 3


def hits_of_a_run(*location, **arguments):
    cache = GraphCache(*location, **arguments)
    assert torch.equal(cache.compile(triple, backend="eager")(X), X * 3)
    return cache.stats().hits


def test_the_default_folder_is_private(tmp_path):
    assert [hits_of_a_run(), hits_of_a_run()] == [0, 1]
    assert stat.S_IMODE((tmp_path / "user cache" / "graphpickle").stat().st_mode) == 0o700


@pytest.mark.parametrize("mode", [0o777, 0o770])
def test_a_folder_that_others_can_write_needs_a_secret(mode, folder, warnings_logged, monkeypatch):
    hits_of_a_run(folder)
    folder.chmod(mode)
    assert hits_of_a_run(folder) == 0
    [warning] = warnings_logged()
    assert "not a private folder" in warning
    assert hits_of_a_run(folder, secret="shared") == 0
    monkeypatch.setenv("GRAPHPICKLE_CACHE_SECRET", "shared\n")
    assert hits_of_a_run(folder) == 1


def test_the_folder_of_another_user_is_not_private(folder, monkeypatch):
    hits_of_a_run(folder)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert hits_of_a_run(folder) == 0


def test_entries_copied_into_a_private_folder_are_not_the_owners(folder, tmp_path):
    hits_of_a_run(tmp_path / "theirs")
    GraphCache(folder)
    for file in (tmp_path / "theirs").glob("*.entry"):
        shutil.copy(file, folder)
    assert hits_of_a_run(folder) == 0


@pytest.mark.parametrize(("signed_with", "sprung"), [(None, False), (b"wrong", False), (b"right", True)])
def test_the_signature_is_checked_before_unpickling(signed_with, sprung, folder, tmp_path, monkeypatch):
    keys, seal = {}, Key.seal  # An entry is encrypted with its key, which whoever has the program can work out.
    monkeypatch.setattr(Key, "seal", lambda key, body: seal(keys.setdefault(key.name, key), body))
    hits_of_a_run(folder, secret="right")
    entries = [entry for entry in GraphCache(folder).entries() if entry.kind == "compiled"]
    trap = zstandard.compress(pickle.dumps(Trap(tmp_path / "sprung")))
    for entry in entries:
        forged = pack_entry(entry.name, "compiled", "", keys[entry.name].seal(trap), None, signed_with)
        (folder / f"{entry.name}.entry").write_bytes(forged)
    assert [hits_of_a_run(folder, secret="right") for _ in range(2)] == [0, 1]
    assert (tmp_path / "sprung").exists() == sprung


def test_a_signed_entry_is_valid_under_its_own_key_only(folder):
    cache = GraphCache(folder, secret="right")
    cache.put("a", 1)
    cache.put("b", 2)
    files = {entry.key: folder / f"{entry.name}.entry" for entry in cache.entries()}
    shutil.copy(files["a"], files["b"])
    assert (cache.get("a"), cache.get("b")) == (1, None)
    assert GraphCache(folder, secret="other").get("a") is None


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@127.0.0.1:port/0",
        "redis://user:hunter2/x@127.0.0.1:1/0",
        "redis://:hunter2#x@127.0.0.1:1/0",
        "redis://127.0.0.1:port/0?password=hunter2",
        "nosuchscheme://user:hunter2@127.0.0.1/x",
        "nosuchscheme://127.0.0.1/x?sig=a@hunter2",
        "redis://user:hunter2/0",
        "redis:/:hunter2@127.0.0.1:1/0",
        "redis//:hunter2@127.0.0.1:1/0",
        "user:hunter2@127.0.0.1:1",
        "'redis://:hunter2@127.0.0.1:1/0'",
        pathlib.Path("redis://:hunter2@127.0.0.1:1/0"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(GraphPickleError) as raised:
        GraphCache(url)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_a_url_is_no_local_folder():
    with pytest.raises(GraphPickleError, match="local= is a URL"):
        GraphCache("redis://127.0.0.1:1", local="redis://:hunter2@127.0.0.1:1")


@pytest.mark.parametrize(
    "url", ["http://user:hunter2@{}/x", "http://hunter2@{}/x", "http://{}/x?sig=hunter2", "http://{}/x?a=1&b=hunter2"]
)
def test_a_failing_server_is_reported_without_its_secrets(url, caplog, tmp_path):
    pytest.importorskip("aiohttp")
    caplog.set_level(logging.DEBUG)
    cache = GraphCache(url.format(f"127.0.0.1:{free_ports(1)[0]}"))
    cache.put("key", 1)
    with pytest.raises(GraphPickleError) as raised:
        cache.clear(), cache.unpack(url.format("127.0.0.1:1"))
    shown = [caplog.text, repr(cache), repr(cache.stats()), *traceback.format_exception(raised.value)]
    assert "hunter2" not in str([*shown, *tmp_path.rglob("*")])


def test_a_key_is_never_logged_and_a_url_in_it_is_stored_without_secrets(cache, folder, caplog):
    key = "weights of https://user:hunter2@host/model?signature=hunter3"
    with pytest.raises(CacheMissError) as raised:
        GraphCache(folder, on_miss="raise").get_or_create(key, lambda: 1)
    cache.get_or_create(key, lambda: lambda: "cannot be saved")
    assert cache.get_or_create(key, lambda: 1) == cache.get(key) == 1
    [entry] = cache.entries()
    assert entry.key == "weights of https://host/model"
    assert b"hunter" not in b"".join(file.read_bytes() for file in folder.iterdir())
    assert "weights of" not in caplog.text + str(raised.value) and entry.name[:12] in str(raised.value)


def test_a_full_disk_is_not_blamed_on_the_folders_owner(folder, monkeypatch, warnings_logged):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Folder, "_new_key", full)
    assert hits_of_a_run(folder) == 0
    [warning] = warnings_logged()
    assert "No space left" in warning and "private" not in warning


def test_explanations_do_not_show_strings(folder, caplog):
    for token in ("token-one", "token-two"):
        cache = GraphCache(folder)
        cache.compile(lambda x, token=token: x * len(token), backend="eager")(X)
    assert "__defaults__" in cache.explain_miss()[0]
    assert "token-" not in caplog.text + str(cache.explain_miss())


def test_no_folder_is_private_where_there_are_no_user_ids(folder, monkeypatch):
    hits_of_a_run(folder)
    monkeypatch.delattr(os, "geteuid")
    assert [hits_of_a_run(folder, secret=secret) for secret in (None, "right", "right")] == [0, 0, 1]
