"""What a write costs and evicts, in folders large and small, with other clocks, owners and releases about."""

import errno
import os
import random
import time

import pytest

from graphpickle.cache.entry import entry_name
from graphpickle.cache.graph_cache import GraphCache
from graphpickle.cache.stores import folder as folders
from graphpickle.cache.stores.folder import Folder
from graphpickle.errors import CacheError
from tests.support.processes import run_python

SIZE = 100
SMALL_AND_LARGE = [10, 300]


@pytest.fixture(autouse=True)
def without_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def name(number):
    return entry_name(str(number))


def fill(path, numbers, modified=1e9):
    """As a release that keeps no ledger does. The first is the least recently used."""
    path.mkdir(exist_ok=True)
    for position, number in enumerate(numbers):
        (path / f"{name(number)}.entry").write_bytes(bytes(SIZE))
        os.utime(path / f"{name(number)}.entry", (modified + position,) * 2)


def sizes(path):
    return {file.stem: file.stat().st_size for file in path.glob("*.entry")}


def test_a_write_looks_at_as_few_files_in_a_large_folder_as_in_a_small_one(tmp_path, monkeypatch):
    looked_at, scandir = [], os.scandir

    def counting(path):
        files = list(scandir(path))
        looked_at.extend(files)
        return files

    for count in (200, 2000):
        path = tmp_path / str(count)
        fill(path, range(count))
        Folder(path, count * SIZE).write(name("first"), bytes(SIZE))
        looked_at.clear()
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", counting)
            for number in range(600):
                Folder(path, count * SIZE).write(name(f"new {number}"), bytes(SIZE))
        assert 0 < len(looked_at) < 600 * 9
        assert len(sizes(path)) == count


@pytest.mark.parametrize("count", SMALL_AND_LARGE)
def test_eviction_follows_a_model(count, folder):
    dice, model, limit = random.Random(count), {}, count * SIZE
    for step in range(5 * count):
        store, key = Folder(folder, limit), name(dice.randrange(2 * count))
        action = dice.random()
        if action < 0.3:
            assert (store.read(key) is not None) == (key in model)
            if key in model:
                model[key] = model.pop(key)
        elif action < 0.31:
            store.delete(key)
            model.pop(key, None)
        else:
            model.pop(key, None)
            model[key] = dice.randrange(1, 2 * SIZE)
            store.write(key, bytes(model[key]))
            while sum(model.values()) > limit:
                del model[next(iter(model))]
        if step % 10 == 0:
            assert sizes(folder) == model


@pytest.mark.parametrize("count", SMALL_AND_LARGE)
@pytest.mark.parametrize("whose_clock", ["a peer's runs ahead", "ours was set back"])
def test_entries_from_the_future_go_before_new_ones(count, whose_clock, folder, monkeypatch):
    now, time_ns = time.time(), time.time_ns
    fill(folder, range(count), modified=now + 3600)
    if whose_clock == "ours was set back":
        monkeypatch.setattr(time, "time_ns", lambda: time_ns() - 10**12)
    store, new = Folder(folder, count * SIZE), [f"new {number}" for number in range(count - 1)]
    for key in new:
        store.write(name(key), bytes(SIZE))
    assert set(sizes(folder)) == set(map(name, [count - 1, *new]))


@pytest.mark.parametrize("count", SMALL_AND_LARGE)
def test_entries_that_cannot_be_removed_are_passed_over(count, folder, monkeypatch):
    fill(folder, range(count))
    theirs, unlink = {name(number) for number in range(0, count, 2)}, os.unlink

    def as_in_a_sticky_folder(path, missing_ok=False):
        if path.stem in theirs:
            raise PermissionError(errno.EPERM, "not yours")
        if path.exists() or not missing_ok:
            unlink(path)

    monkeypatch.setattr(type(folder), "unlink", as_in_a_sticky_folder)
    for number in range(5):
        Folder(folder, count * SIZE).write(name(f"new {number}"), bytes(SIZE))
    gone = {name(number) for number in range(count)} - set(sizes(folder))
    assert gone == {name(number) for number in (1, 3, 5, 7, 9)} and len(sizes(folder)) == count
    with pytest.raises(CacheError, match="permissions"):
        GraphCache(folder).prune(0)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_two_users_share_a_sticky_folder(folder):
    code = """
        import os
        from pathlib import Path
        from graphpickle.cache.stores.folder import Folder

        os.fsync = lambda descriptor: None
        os.chroot(".")  # The folders above are closed to these users.
        for user, numbers in [(1001, range(200)), (1002, range(200, 300)), (1001, range(300, 400))]:
            os.seteuid(user)
            for number in numbers:
                Folder(Path("/"), 250 * 100).write(f"{number:064x}", bytes(100))
            os.seteuid(0)
    """
    folder.mkdir()
    folder.chmod(0o1777)
    run_python(code, cwd=folder)
    assert sorted(int(key, 16) for key in sizes(folder)) == [*range(100, 200), *range(250, 400)]


def test_what_another_release_adds_and_removes_is_found(folder):
    fill(folder, range(300))
    store = Folder(folder, 400 * SIZE)
    store.write(name("first"), bytes(SIZE))
    fill(folder, range(300, 600), modified=1.1e9)
    for number in range(300 // 8 + 1):
        store.write(name(f"new {number}"), bytes(SIZE))
    assert len(sizes(folder)) == 400
    for file in sorted(folder.glob("*.entry"), key=os.path.getmtime)[:200]:
        file.unlink()
    for number in range(200):
        store.write(name(f"newer {number}"), bytes(SIZE))
    assert len(sizes(folder)) == 400


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-7], lambda data: b"\xff" * len(data)])
def test_a_damaged_ledger_is_made_anew(damage, folder):
    fill(folder, range(300))
    store, ledger = Folder(folder, 300 * SIZE), folder / "entries.ledger"
    store.write(name("first"), bytes(SIZE))
    ledger.write_bytes(damage(ledger.read_bytes()))
    store.write(name("second"), bytes(SIZE))
    assert set(sizes(folder)) == set(map(name, [*range(2, 300), "first", "second"]))
    assert GraphCache(folder).clear() == 300 and list(folder.iterdir()) == []


def test_a_folder_that_refuses_writes_costs_one_warning(cache, monkeypatch, warnings_logged):
    def read_only(path):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    cache.put("old", 1)
    monkeypatch.setattr(folders, "atomic_write", read_only)
    assert [cache.get_or_create(key, lambda: 2) for key in ("new", "newer", "old")] == [2, 2, 1]
    assert len(warnings_logged()) == 1
