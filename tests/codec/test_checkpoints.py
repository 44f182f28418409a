"""`state_dict=` and `--weights` as a safetensors file, an index of shards, or a folder."""

import json
import shutil
import sys

import pytest
import torch
from torch import nn

import graphpickle
from graphpickle import MissingFileError, Options, StateDictError, UsageError
from graphpickle.cli.main import main

safetensors = pytest.importorskip("safetensors.torch")

INDEX = "model.safetensors.index.json"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def model():
    return torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)))


@pytest.fixture
def bare(model):
    return graphpickle.dumps(model, Options(tensors="external"))


@pytest.fixture
def folder(model, tmp_path):
    """The last shard holds only what the model has no place for."""
    (folder := tmp_path / "my model").mkdir()
    state, weight_map = {**model.state_dict(), "2.extra": torch.ones(1)}, {}
    for number in range(3):
        shard = {key: value for key, value in state.items() if key.startswith(str(number))}
        safetensors.save_file(shard, folder / (name := f"model-0000{number + 1}-of-00003.safetensors"))
        weight_map |= dict.fromkeys(shard, name)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text("{}")
    return folder


def assert_has_weights(loaded, model):
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_every_way_to_name_the_weights(model, bare, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    safetensors.save_file(model.state_dict(), single := tmp_path / "weights.safetensors")
    for place in (single, tmp_path, folder, folder / INDEX, "~/my model/", folder.as_uri()):
        assert_has_weights(graphpickle.loads(bare, state_dict=place), model)
    monkeypatch.chdir(folder)
    assert_has_weights(graphpickle.loads(bare, state_dict=INDEX), model)
    (folder / INDEX).unlink()
    assert_has_weights(graphpickle.loads(bare, state_dict="."), model)


def test_a_folder_behind_a_url(model, bare, folder):
    files = pytest.importorskip("fsspec").filesystem("memory")
    files.put(str(folder), "/checkpoint", recursive=True)
    try:
        for url in ("memory://checkpoint", f"memory://checkpoint/{INDEX}"):
            assert_has_weights(graphpickle.loads(bare, state_dict=url), model)
    finally:
        files.rm("/checkpoint", recursive=True)


@pytest.mark.slow
def test_a_folder_that_transformers_wrote(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=9, tie_word_embeddings=True, use_cache=False, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[1, 2, 3]])
    model.save_pretrained(tmp_path, max_shard_size=600)
    assert (tmp_path / INDEX).exists()
    bare = graphpickle.dumps(torch.export.export(model, (ids,)), Options(tensors="external"))
    torch.testing.assert_close(graphpickle.loads(bare, state_dict=tmp_path).module()(ids).logits, model(ids).logits)


def test_only_needed_shards_are_opened_and_none_stays_mapped(model, bare, folder):
    (folder / "model-00003-of-00003.safetensors").unlink()
    loaded = graphpickle.loads(bare, state_dict=folder)
    for shard in folder.glob("*.safetensors"):
        with shard.open("r+b") as file:
            file.write(bytes(shard.stat().st_size))
    assert_has_weights(loaded, model)


def write_index(folder, shard):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"0.weight": shard}}))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (shutil.rmtree, MissingFileError, "my model"),
        (lambda f: (f / "model-00002-of-00003.safetensors").unlink(), MissingFileError, "00002-of"),
        (
            lambda f: (f / "model-00001-of-00003.safetensors").write_text("cut"),
            StateDictError,
            "00001.* as safetensors",
        ),
        (lambda f: (f / "model-00001-of-00003.safetensors").write_text(LFS), StateDictError, "00001.*git lfs pull"),
        (lambda f: (f / "model-00001-of-00003.safetensors").write_text(""), StateDictError, "00001.*it is empty"),
        (lambda f: (f / INDEX).write_text("[1"), StateDictError, "not an index.*not valid JSON.*line 1 column 3"),
        (lambda f: (f / INDEX).write_bytes(b"\xff\x01\x02"), StateDictError, "not valid JSON"),
        (lambda f: (f / INDEX).write_text(""), StateDictError, "it is empty"),
        (lambda f: (f / INDEX).write_text(LFS), StateDictError, "Git LFS pointer.*git lfs pull"),
        (lambda f: (f / INDEX).write_text("{}"), StateDictError, "has no weight_map"),
        (lambda f: (f / INDEX).write_text('{"weight_map": {}}'), StateDictError, "weight_map is empty"),
        (lambda f: write_index(f, 1), StateDictError, "does not map keys to the names of files"),
        (lambda f: write_index(f, "../other.safetensors"), StateDictError, "outside its folder"),
        (lambda f: write_index(f, "model-00001-of-00003.safetensors"), StateDictError, "'1.weight' is missing"),
        (lambda f: (f / "model.safetensors").touch(), StateDictError, "several sets"),
        (lambda f: [path.unlink() for path in f.glob("model*")], StateDictError, "no safetensors file"),
    ],
)
def test_what_is_wrong_is_named(bare, folder, spoil, error, message):
    spoil(folder)
    with pytest.raises(error, match=message):
        graphpickle.loads(bare, state_dict=folder)


def test_a_payload_with_weights_and_a_missing_extra(model, bare, folder, monkeypatch):
    with pytest.raises(UsageError, match="external"):
        graphpickle.loads(graphpickle.dumps(model), state_dict=folder)
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(graphpickle.GraphPickleError, match=r"graphpickle\[safetensors\]"):
        graphpickle.loads(bare, state_dict=folder)


def test_the_command_takes_a_folder_and_overwrites_none_of_it(model, bare, folder, tmp_path, capsys):
    (source := tmp_path / "bare.gpk").write_bytes(bare)
    assert main(["convert", str(source), str(tmp_path / "whole.gpk"), "--weights", str(folder)]) == 0
    assert "2.extra" in capsys.readouterr().err
    assert_has_weights(graphpickle.load(tmp_path / "whole.gpk"), model)
    shard = folder / "model-00001-of-00003.safetensors"
    assert main(["convert", str(source), str(shard), "--weights", str(folder)]) == 2
    assert "would destroy" in capsys.readouterr().err
