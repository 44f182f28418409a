"""Payloads behind URLs: a web server and an S3 server on this machine, and fsspec's memory."""

import errno
import http.server
import logging
import re
import socket
import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch

import graphpickle
from graphpickle import DamagedPayloadError, FileError, MissingFileError, Options, UsageError
from graphpickle._format import urls
from graphpickle._format.redaction import hide_secrets, without_secrets
from graphpickle.cli.main import main
from tests.cache.servers import S3

fsspec = pytest.importorskip("fsspec")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        body = self.answer()
        self.server.sent.append(len(body))
        self.wfile.write(body)

    def do_POST(self):
        self.rfile.readline()
        self.send_error(int(self.path[1:4]) if self.path[1:4].isdigit() else 405)

    def answer(self):
        body, status = (self.server.data, 200) if self.path.startswith("/model.gpk") else (b"", 404)
        status = int(self.path[1:4]) if self.path[1:4].isdigit() else status
        if status == 200 and self.server.has_ranges and "Range" in self.headers:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            body, status = body[first : last + 1], 206
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(1500, 1001), torch.nn.ReLU()))


@pytest.fixture
def web(model):
    pytest.importorskip("aiohttp")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.data, server.sent, server.has_ranges = graphpickle.dumps(model), [], True
        server.url = f"http://127.0.0.1:{server.server_port}/model.gpk"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_looking_fetches_no_weights(web, capsys):
    assert graphpickle.inspect(web.url) == graphpickle.inspect(web.data)
    assert graphpickle.load(web.url, fake=True).get_parameter("0.weight").shape == (1001, 1500)
    assert graphpickle.untrusted_names(web.url) == []
    assert main(["inspect", web.url]) == 0
    assert sum(web.sent) < 10_000 < len(web.data) // 400


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_load_fetches_each_byte_about_once_in_few_requests(web, model, monkeypatch, has_ranges):
    monkeypatch.setattr(urls, "_BLOCK_BYTES", 3_000_001)
    web.has_ranges = has_ranges
    assert graphpickle.differences(graphpickle.load(f" {web.url.replace('http', 'HTTP')}\n", mmap=True), model) == []
    assert sum(web.sent) < len(web.data) + 2000 and len(web.sent) < 15


def test_faults_are_named_and_secrets_are_not(web):
    with pytest.raises(MissingFileError, match="other") as caught:
        graphpickle.load(web.url.replace("model", "other") + "?signature=secret")
    assert "secret" not in str(caught.value)
    with pytest.raises(FileError, match="cannot write"):
        graphpickle.dump(1, web.url)
    web.data = web.data[:4000] + b"x" + web.data[4001:]
    with pytest.raises(DamagedPayloadError):
        graphpickle.load(web.url)
    assert main(["verify", web.url]) == 1


BARE = graphpickle.dumps(torch.nn.Linear(1, 1), Options(tensors="external"))
CALLS = {
    "load": lambda place: graphpickle.load(place("m.gpk")),
    "inspect": lambda place: graphpickle.inspect(place("m.gpk")),
    "dump": lambda place: graphpickle.dump(1, place("m.gpk")),
    "shard": lambda place: graphpickle.loads(BARE, state_dict=place("m.safetensors")),
    "index": lambda place: graphpickle.loads(BARE, state_dict=place("m.safetensors.index.json")),
    "folder": lambda place: graphpickle.loads(BARE, state_dict=place("folder")),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@each_call
@pytest.mark.parametrize(
    ("status", "number", "cause"),
    [(404, errno.ENOENT, "404|no such file"), (401, errno.EACCES, "401 Unauthorized"), (503, None, "503 Service")],
)
def test_only_a_404_is_a_missing_file(web, call, status, number, cause):
    with pytest.raises(FileError, match=cause) as caught:
        call(lambda name: web.url.replace("model.gpk", f"{status}/{name}"))
    assert (isinstance(caught.value, FileNotFoundError), caught.value.errno) == (status == 404, number)


@each_call
@pytest.mark.parametrize("layer", ["", "simplecache::"])
@pytest.mark.parametrize(("listens", "number"), [(False, errno.ECONNREFUSED), (True, errno.ETIMEDOUT)])
def test_a_dead_server_and_a_silent_one(call, layer, listens, number, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(urls, "_SILENCE_SECONDS", 0.05)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        with pytest.raises(FileError, match="timed out" if listens else "refused") as caught:
            call(lambda name: f"{layer}http://127.0.0.1:{server.getsockname()[1]}/{name}")
    assert (type(caught.value), caught.value.errno) == (FileError, number)


@pytest.mark.slow
@each_call
def test_a_silent_object_store(call, monkeypatch):
    pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(urls, "_ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as server:
        options = {"endpoint_url": f"http://127.0.0.1:{server.getsockname()[1]}", "key": "dummy", "secret": "dummy"}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        with pytest.raises(FileError, match="timed out"):
            call(lambda name: f"s3://bucket/{name}")


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("https://me:SECRET@host/a.gpk?sig=SECRET", "https://host/a.gpk"),
        ("https://me:SE@CRET@host:80/a.gpk", "https://host:80/a.gpk"),
        ("https://me:SE/CRET@host/a.gpk", "https://host/a.gpk"),
        ("https://host?to=a@b&sig=SECRET", "https://"),
        ("https://host:80/a.gpk?to=a@b&sig=SECRET", "https://host:80/a.gpk"),
        ("zip://a.gpk::https://me:SECRET@host/a.zip", "zip://a.gpk::https://host/a.zip"),
        ("redis://:SECRET@[::1]:6379/0", "redis://[::1]:6379/0"),
        ("https:/me:SECRET@host/a.gpk", "https:/host/a.gpk"),
        *((same, same) for same in ("hf://models/a@main/b.gpk", "http://h:80/a@b", "file:///a?b.gpk", "a:b@c?.gpk")),
    ],
)
def test_what_is_shown_of_a_location(location, shown):
    assert without_secrets(location) == shown
    assert hide_secrets(f"cannot read '{location}': no") == f"cannot read '{shown}': no"


@each_call
@pytest.mark.parametrize(
    "form",
    [
        "http://me:SECRET@{host}/404/{name}?sig=SECRET",
        "http://me:SECRET@{host}/401/{name}?sig=SECRET%2F1",
        "simplecache::http://me:SECRET@{host}/503/{name}?sig=SECRET",
        "http://me:SECRET@{host}:no-port/{name}",
    ],
)
def test_no_error_chain_or_log_holds_a_secret(web, call, form, caplog):
    caplog.set_level(logging.DEBUG)
    host = f"127.0.0.1:{web.server_port}"
    for kind in (str, Path):
        try:
            call(lambda name, kind=kind: kind(form.format(host=host, name=name)))
        except graphpickle.GraphPickleError as error:
            assert error.__context__ is None and error.__cause__ is None
            assert "SECRET" not in "".join(traceback.format_exception(error)) + repr(vars(error))
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize("password", ["SECRET", "SECRET SECRET'"])
@pytest.mark.parametrize(
    "command",
    [
        "verify GOOD BAD",
        "inspect BAD",
        "inspect GOOD BAD",
        "inspect --limit=BAD a.gpk",
        "BAD",
        "diff GOOD bare.gpk",
        "source BAD",
        "draw GOOD -o BAD",
        "compile BAD out.gpk",
        "convert GOOD GOOD --fake",
        "convert GOOD BAD",
        "convert bare.gpk out.gpk --weights BAD",
        "convert GOOD out.gpk --device BAD",
    ],
)
def test_no_command_shows_a_secret(web, command, password, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHPICKLE_DEBUG", "1")
    web.data = graphpickle.dumps(torch.nn.Linear(1, 1))
    Path("bare.gpk").write_bytes(BARE)
    good = web.url.replace("//", f"//me:{password}@") + "?sig=SECRET"
    bad = good.replace("model", "401/model")
    assert main([word.replace("GOOD", good).replace("BAD", bad) for word in command.split()])
    assert "secret" not in "".join(capsys.readouterr()).lower()


def test_a_missing_extra_is_named(monkeypatch):
    with pytest.raises(UsageError, match="not a scheme"):
        graphpickle.load("nonsense://a/b")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(UsageError, match=r"graphpickle\[s3\]"):
        graphpickle.dump(1, "s3://bucket/key")
    with pytest.raises(UsageError, match=r"graphpickle\[urls\]"):
        graphpickle.load("memory://key")


def test_a_failed_save_replaces_nothing(model, tmp_path):
    def stop(*_):
        raise KeyboardInterrupt

    for url in ("memory://saves/model.gpk", (tmp_path / "a b.gpk").as_uri()):
        graphpickle.dump("old", url)
        with pytest.raises(KeyboardInterrupt):
            graphpickle.dump(model, url, progress=stop)
        assert graphpickle.load(url) == "old"
    assert graphpickle.load(tmp_path / "a b.gpk") == "old"
    fsspec.filesystem("memory").rm("/saves", recursive=True)


@pytest.mark.parametrize("layers", ["simplecache::", "filecache::", "simplecache::filecache::"])
def test_a_save_through_a_caching_layer_replaces_its_copy(layers):
    url = f"{layers}memory://layered/model.gpk"
    for value in ("old", "new", "longer than both"):
        graphpickle.dump(value, url)
        assert graphpickle.load(url) == graphpickle.load("memory://layered/model.gpk") == value
    fsspec.filesystem("memory").rm("/layered", recursive=True)


def test_s3(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with S3(tmp_path) as server:
        monkeypatch.setitem(fsspec.config.conf, "s3", server.options)
        first, second = f"{server.url}/first.gpk", f"{server.url}/second.gpk"
        graphpickle.dump("replaced", first)
        assert graphpickle.load(first) == "replaced"
        graphpickle.dump(model, first)
        assert main(["convert", first, second, "--drop-weights"]) == 0
        assert main(["convert", first, f"{server.url}/model.safetensors"]) == 0
        assert graphpickle.differences(graphpickle.load(second, state_dict=server.url), model) == []
        assert main(["convert", first, first, "--fake"]) == 2
        assert "would destroy" in capsys.readouterr().err
        with pytest.raises(MissingFileError):
            graphpickle.inspect(f"{server.url}/third.gpk")
