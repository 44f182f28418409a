"""Paths, files and buffers; and that no fault loses data."""

import errno
import gzip
import io
import os
import signal
import stat
import subprocess
import sys
import tarfile
import tempfile
import threading
import types

import pytest
import torch

import graphpickle as gp
from tests.support.processes import python_environment, run_python

RAW = gp.Options(compress_weights=False)


@pytest.mark.parametrize("name", ["~/a.gpk", "~/with space/模型 é.gpk", "~/" + "n" * 250, "~/-x*?.GPK"])
def test_paths(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "with space").mkdir()
    gp.GraphPickler.dump([1], name)
    assert gp.GraphPickler.load(name) == gp.load(tmp_path / name[2:]) == [1]


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, lambda data: memoryview(b"ab" + data)[2:]])
def test_buffers_are_not_kept(wrap):
    data = wrap(gp.dumps(torch.ones(1 << 14), RAW))
    loaded = gp.loads(data)
    if isinstance(data, bytearray):
        data.clear()
    assert loaded.add_(1).sum() == 1 << 15


@pytest.mark.parametrize("opener", [open, gzip.open, lambda path, mode: open(path, mode, buffering=0)])  # noqa: SIM115
@pytest.mark.parametrize("mmap", [False, True])
def test_open_files_from_their_current_position(opener, mmap, tmp_path):
    tensor = torch.randn(1 << 19)
    with opener(tmp_path / "file", "wb") as file:
        file.write(b"abc")
        gp.dump(tensor, file, RAW)
    with opener(tmp_path / "file", "rb") as file:
        file.read(3)
        loaded = gp.load(file, mmap=mmap)
    assert torch.equal(loaded, tensor) and loaded.data_ptr() % 4 == 0


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=gp.dump, args=(torch.ones(1 << 18), tmp_path / "pipe", RAW))
    writer.start()
    assert gp.load(tmp_path / "pipe").sum() == 1 << 18
    writer.join()
    assert (tmp_path / "pipe").is_fifo()


def test_mistakes_are_named(tmp_path):
    mistakes = {
        "use load": lambda: gp.loads("model.gpk"),
        "use loads": lambda: gp.load(gp.dumps(1)),
        "text mode": lambda: gp.dump(1, io.StringIO()),
        "object comes first": lambda: gp.dump("model.gpk", [1]),
        "folder exists": lambda: gp.dump(1, tmp_path / "absent" / "a.gpk"),
        "Check the path": lambda: gp.load(tmp_path / "absent.gpk"),
        "not a folder": lambda: gp.dump(1, tmp_path),
        "not a path": lambda: gp.dump(1, ""),
        "graphpickle.Options": lambda: gp.dumps(1, {"tensors": "fake"}),
        "one of 'real'": lambda: gp.Options(tensors="none"),
        "zstd level": lambda: gp.Options(compression_level=99),
        "FakeTensorMode": lambda: gp.loads(gp.dumps(1), "cpu"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(gp.GraphPickleError, match=f"(?i){message}"):
            mistake()
    assert gp.Options(tensors=" Fake ").tensors == "fake"
    assert os.listdir(tmp_path) == []


def test_permissions_follow_the_umask_and_links_are_followed(tmp_path):
    previous = os.umask(0o027)
    try:
        gp.dump(1, tmp_path / "a")
    finally:
        os.umask(previous)
    (tmp_path / "link").symlink_to("a")
    gp.dump(2, tmp_path / "link")
    assert (gp.load(tmp_path / "a"), stat.S_IMODE((tmp_path / "a").stat().st_mode)) == (2, 0o640)


def test_data_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    steps, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(
        os, "fsync", lambda fd: (steps.append("folder" if stat.S_ISDIR(os.fstat(fd).st_mode) else "file"), fsync(fd))
    )
    monkeypatch.setattr(os, "replace", lambda *paths: (steps.append("rename"), replace(*paths)))
    gp.dump(1, tmp_path / "a")
    assert steps == ["file", "rename", "folder"]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failure_leaves_the_old_file_and_nothing_else(error, tmp_path):
    def fail(done, total):
        raise error

    gp.dump("old", tmp_path / "a")
    with pytest.raises(error):
        gp.dump(torch.ones(1 << 22), tmp_path / "a", progress=fail)
    with pytest.raises(error):
        gp.loads(gp.dumps(torch.ones(1 << 22)), progress=fail)
    assert (os.listdir(tmp_path), gp.load(tmp_path / "a")) == (["a"], "old")


@pytest.mark.parametrize("looks", [1, 2, 3, 4])
def test_another_process_may_remove_the_old_file_at_any_time(looks, tmp_path, monkeypatch):
    path, real_stat, seen, visible = tmp_path / "a.gpk", os.stat, [], []
    gp.dump("old", path)
    old = path.read_bytes()

    def stat_then_remove(name, **options):
        status = real_stat(name, **options)
        if str(name) == str(path):
            seen.append(name)
            if len(seen) == looks:
                os.unlink(name)
        return status

    def look(*_):
        visible.extend(file.read_bytes() for file in tmp_path.iterdir() if file == path)

    monkeypatch.setattr(os, "stat", stat_then_remove)
    gp.dump(torch.ones(4), path, progress=look)
    monkeypatch.undo()
    assert seen and set(visible) <= {old}
    assert torch.equal(gp.load(path), torch.ones(4))


@pytest.mark.slow
def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path):
    gp.dump("old", tmp_path / "a")
    run_python(
        """
        import resource, sys, torch, graphpickle as gp

        weights = torch.randn(1 << 22)
        gp.dumps(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))  # the kernel then refuses to write more
        try:
            gp.dump(weights, sys.argv[1])
        except gp.FileError:
            sys.exit(0)
        sys.exit(1)
        """,
        tmp_path / "a",
    )
    assert (os.listdir(tmp_path), gp.load(tmp_path / "a")) == (["a"], "old")
    if os.path.exists("/dev/full"):
        with (
            open("/dev/full", "wb", buffering=0) as full,
            pytest.raises(gp.FileError, match="Free some space") as raised,
        ):
            gp.dump(torch.ones(9), full)
        assert raised.value.errno == errno.ENOSPC


@pytest.mark.slow
def test_a_kill_leaves_the_old_file(tmp_path):
    gp.dump("old", tmp_path / "a")
    code = (
        "import os, sys, torch, graphpickle as gp\n"
        "def die_halfway(done, total): done > total / 2 and os.kill(os.getpid(), 9)\n"
        "gp.dump(torch.randn(1 << 23), sys.argv[1], progress=die_halfway)"
    )
    killed = subprocess.run([sys.executable, "-c", code, tmp_path / "a"], env=python_environment())
    assert killed.returncode == -signal.SIGKILL
    assert gp.load(tmp_path / "a") == "old"


def test_mapped_weights_are_private_and_outlive_their_file(tmp_path):
    path, tensors = tmp_path / "a", [torch.ones(3), torch.ones(1 << 19), torch.ones(5, dtype=torch.float64)]
    gp.dump(tensors, path, RAW)
    before = path.read_bytes()
    mapped = gp.load(path, mmap=True)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in mapped)
    if sys.platform == "linux":
        with open("/proc/self/maps") as maps:
            assert str(path) in maps.read()
    mapped[1][0] = 5
    assert path.read_bytes() == before
    gp.dump(mapped, path)
    assert gp.differences(mapped, gp.load(path, mmap=True)) == []
    assert mapped[1].sum() == (1 << 19) + 4


class Pipe(io.RawIOBase):
    """It gives a few bytes at a time, and cannot seek."""

    def __init__(self, data):
        self.inner = io.BytesIO(data)

    def read(self, size=-1):
        return self.inner.read(7)


class SeeksButOnlyReads(Pipe):
    def seekable(self):
        return True

    def seek(self, *arguments):
        return self.inner.seek(*arguments)

    def read(self, size=-1):
        return self.inner.read(min(size, 7))


class ReadsAll:
    def __init__(self, data):
        self.data = data

    def read(self):
        return self.data


class NeedsASize(ReadsAll):
    def read(self, size):
        part, self.data = self.data[:size], self.data[size:]
        return part


def flipped(data):
    return bytes(byte ^ 1 for byte in data)


class DecodingBuffer(io.BytesIO):
    def read(self, size=-1):
        return flipped(super().read(size))


def archive_member(data, mode):
    archive, member = io.BytesIO(), tarfile.TarInfo("a.gpk")
    member.size = len(data)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(member, io.BytesIO(data))
    archive.seek(0)
    tar = tarfile.open(fileobj=archive, mode=mode)  # noqa: SIM115
    return tar.extractfile(tar.next())


@pytest.mark.parametrize(
    "opened",
    [
        Pipe,
        SeeksButOnlyReads,
        ReadsAll,
        NeedsASize,
        lambda data: types.SimpleNamespace(read=lambda: data),
        lambda data: DecodingBuffer(flipped(data)),
        lambda data: gzip.GzipFile(fileobj=NeedsASize(gzip.compress(data)), mode="rb"),
        lambda data: archive_member(data, "r"),
        lambda data: archive_member(data, "r|"),
    ],
)
def test_anything_that_can_read(opened):
    saved = {"weights": torch.arange(50.0)}
    assert gp.differences(saved, gp.load(opened(gp.dumps(saved)))) == []
    assert gp.inspect(opened(gp.dumps(saved))).weights[0].bytes == 200


def test_without_the_calls_that_only_posix_has(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "preadv")
    saved = torch.randn(1 << 20)
    gp.dump(saved, tmp_path / "a.gpk")
    assert torch.equal(gp.load(tmp_path / "a.gpk"), saved)


def test_a_wrapper_of_a_real_file_is_read_through_its_own_method(tmp_path):
    class Subclass(io.BufferedReader):
        def read(self, size=-1):
            return flipped(super().read(size))

    (tmp_path / "a").write_bytes(flipped(gp.dumps([1])))
    with Subclass(io.FileIO(tmp_path / "a")) as file:
        assert gp.load(file) == [1]
    with io.FileIO(tmp_path / "a") as raw:
        assert gp.load(types.SimpleNamespace(raw=raw, read=lambda size: flipped(raw.read(size)))) == [1]


def test_a_named_temporary_file_can_be_mapped():
    with tempfile.NamedTemporaryFile() as file:
        gp.dump(torch.ones(1000), file, RAW)
        file.seek(0)
        assert not gp.load(file, mmap=True).untyped_storage().resizable()


def test_a_file_that_has_no_data_yet_is_not_called_damaged():
    parts = [None, gp.dumps([1])[:10]]
    with pytest.raises(gp.UsageError, match="non-blocking"):
        gp.load(types.SimpleNamespace(read=lambda size: parts.pop()))


@pytest.mark.parametrize("name", ["run#1.gpk", "what?.gpk", "models/a.gpk"])
def test_a_file_url_names_the_whole_path(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / name).write_bytes(gp.dumps(name))
    for url in (f"file://{name}", f"file://{tmp_path}/{name}", f"file://localhost{tmp_path}/{name}"):
        assert gp.load(url) == name
