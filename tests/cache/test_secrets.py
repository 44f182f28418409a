"""Text that is no constant of the source reaches no entry, pack, log or error in the clear."""

import dataclasses
import os
import re

import pytest
import torch
import zstandard
from torch import nn

from graphpickle import CacheMissError, GraphCache
from graphpickle._compiler import support

X = torch.arange(1.0, 5.0)


@torch.compiler.disable
def send(*values):
    return values


def from_the_environment(x, request):
    y = x + 1
    return y * 2, send(os.environ["SECRETS_TOKEN"])[0]


def from_a_request(x, request):
    return x + 1, "Bearer " + request["token"]


def as_a_dict_key(x, request):
    [(key, inner)] = request["by token"].items()
    return x * inner[key[::-1]], key


def as_a_variables_name(x, request):
    return x * len(os.environ[request["token"]]), request["token"]


@torch.library.custom_op("secrets_tests::tagged", mutates_args=())
def tagged(x: torch.Tensor, tag: str) -> torch.Tensor:
    return x + len(tag)


tagged.register_fake(lambda x, tag: torch.empty_like(x))


def in_the_graph(x, request):
    return tagged(x, request["token"]), request["token"]


def from_a_file(x, request):
    with open(request["path"]) as file:
        return x + 1, file.read()


class Calling(nn.Module):
    def __init__(self, function, request):
        super().__init__()
        self.function, self.request = function, request
        self.heads = nn.ModuleDict({request["token"]: nn.Tanh()})

    def forward(self, x):
        return self.function(self.heads[self.request["token"]](x), self.request)


def readable(data):
    """The bytes, and all that can be decompressed from them, at any depth."""
    found = [data]
    for frame in re.finditer(re.escape(zstandard.FRAME_HEADER), data):
        try:
            inner = zstandard.ZstdDecompressor().decompressobj().decompress(data[frame.start() :])
        except zstandard.ZstdError:
            continue
        found += [readable(inner)] if inner else []
    return b"".join(found)


ROUTES = [from_the_environment, from_a_request, as_a_dict_key, as_a_variables_name, in_the_graph]


@pytest.mark.parametrize(
    ("way", "function"), [*(("compile", f) for f in ROUTES), *(("export", f) for f in (*ROUTES[1:], from_a_file))]
)
def test_a_token(way, function, folder, tmp_path, monkeypatch, caplog):
    tokens, errors = [f"t{os.urandom(9).hex()}" for _ in range(2)], []

    def call(token, **settings):
        for name in ("SECRETS_TOKEN", token):
            monkeypatch.setenv(name, token)
        (path := tmp_path / token).write_text(token)
        request = {"token": token, "by token": {token: {token[::-1]: torch.ones(4)}}, "path": str(path)}
        cache, model = GraphCache(folder, **settings), Calling(function, request)
        torch.compiler.reset()
        fast = cache.compile(model, backend="aot_eager") if way == "compile" else cache.export(model, (X,)).module()
        result, text = fast(X)
        assert torch.equal(result, model(X)[0]) and text.endswith(token)
        return cache

    call(tokens[0])
    assert call(tokens[0], on_miss="raise").stats().hits
    with pytest.raises(CacheMissError) as caught:
        call(tokens[1], on_miss="raise")
    errors.append(str(caught.value))
    call(tokens[1]).pack(tmp_path / "pack")
    stored = readable((tmp_path / "pack").read_bytes()).decode(errors="replace")
    assert "Calling" in stored  # The search itself works.
    for text in (stored, caplog.text, *errors):
        assert not any(form in text for token in tokens for form in (token, token[::-1]))


def test_an_option_of_a_backend(folder, caplog):
    def backend(graph, inputs, options):
        return graph

    tokens = [os.urandom(8).hex() for _ in range(2)]
    for token in tokens:
        GraphCache(folder).compile(torch.sin, backend=backend, options={"key": token})(X)
    stored = b"".join(readable(file.read_bytes()) for file in folder.rglob("*.entry")).decode(errors="replace")
    assert "argument options" in caplog.text and not any(token in stored + caplog.text for token in tokens)


class Heads(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.add_module(name, torch.nn.Tanh())

    def forward(self, x):
        return next(self.children())(x)


def as_a_childs_name(cache, token, x):
    cache.export(Heads(token), (x,))


def as_a_fields_name(cache, token, x):
    def incremented(row):
        return dataclasses.replace(row, **{name: value + 1 for name, value in vars(row).items()})

    cache.compile(incremented, backend="eager")(dataclasses.make_dataclass("Row", [token])(x))


def as_a_key_that_names_a_module(cache, token, x):
    cache.compile(lambda table: sum(table.values()), backend="eager")({f"{token}@math.example.org": x})


@pytest.mark.parametrize("use", [as_a_childs_name, as_a_fields_name, as_a_key_that_names_a_module])
def test_a_name_that_comes_from_data(use, folder, caplog):
    if use is as_a_fields_name and not support.is_at_least("2.13"):
        pytest.skip("this Dynamo makes no graph of it")
    token = f"t{os.urandom(8).hex()}"
    for size in (2, 1):
        use(GraphCache(folder), token, torch.ones(size))
    stored = b"".join(readable(path.read_bytes()) for path in folder.rglob("*") if path.is_file())
    assert stored and token.encode() not in stored
    assert "miss" in caplog.text and token not in caplog.text
