"""Payloads behind URLs: a web server and an S3 server on this machine, and fsspec's memory."""

import http.server
import re
import sys
import threading

import pytest
import torch

import graphpickle
from graphpickle import DamagedPayloadError, FileError, MissingFileError, UsageError
from graphpickle._format import urls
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

    def answer(self):
        body, status = (self.server.data, 200) if self.path.startswith("/model.gpk") else (b"", 404)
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
