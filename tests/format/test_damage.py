"""Damaged and foreign bytes are named for what they are."""

import io
import pickle
import re

import pytest
import torch
from torch import fx, nn

import graphpickle as gp
from graphpickle._format import container


@pytest.fixture(scope="module", params=[True, False], ids=["compressed", "raw"])
def payload(request):
    return gp.dumps(fx.symbolic_trace(nn.Sequential(nn.Linear(3, 2))), gp.Options(compress_weights=request.param))


@pytest.mark.parametrize("meta", [True, False])
def test_every_flipped_bit_is_found_and_its_part_named(payload, meta):
    parts = set()
    for bit in range(8 * len(payload)):
        damaged = bytearray(payload)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(gp.DamagedPayloadError) as raised:
            gp.loads(damaged, meta=meta)
        parts.add(re.search("header|structure frame|metadata frame|index|tensor data|footer", str(raised.value))[0])
    assert len(parts) == 6


def test_every_truncation_is_found(payload):
    for length in range(1, len(payload)):
        with pytest.raises(gp.DamagedPayloadError, match="truncated"):
            gp.loads(payload[:length], fake=length % 2 == 0)


@pytest.mark.parametrize("extra", [b"\0", b"\n", b"garbage" * 99, None])
def test_trailing_bytes_are_found(payload, extra):
    with pytest.raises(gp.DamagedPayloadError, match=r"trailing bytes|extra bytes"):
        gp.loads(payload + (extra or payload))


def test_a_flipped_bit_in_large_weights_is_found():
    for options in (gp.Options(), gp.Options(compress_weights=False)):
        damaged = bytearray(gp.dumps(torch.randn(3 << 20), options))
        damaged[len(damaged) // 2] ^= 1
        with pytest.raises(gp.DamagedPayloadError, match="tensor data at byte"):
            gp.loads(damaged)
        assert gp.loads(damaged, fake=True).shape == (3 << 20,)  # no weight is read


def written(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


FOREIGN = {
    "torch.save": lambda: written(lambda file: torch.save(torch.ones(1), file)),
    "torch.save file": lambda: written(lambda file: torch.save(1, file, _use_new_zipfile_serialization=False)),
    ".pt2": lambda: written(lambda file: torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(1),)), file)),
    "safetensors": lambda: pytest.importorskip("safetensors.torch").save({"w": torch.ones(1)}),
    "is a pickle": lambda: pickle.dumps([1]),
    "like a pickle": lambda: pickle.dumps([1], 0),
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "empty": bytes,
    "starts with b'<html>": lambda: b"<html>Not found</html>",
}


@pytest.mark.parametrize("name", FOREIGN)
def test_foreign_files_are_named(name, tmp_path):
    (tmp_path / "file").write_bytes(FOREIGN[name]())
    for load in (gp.load, gp.inspect, gp.untrusted_names, lambda path: gp.loads(path.read_bytes())):
        with pytest.raises(gp.ForeignPayloadError, match=re.escape(name)):
            load(tmp_path / "file")


def test_a_newer_format_says_which_version_is_needed(monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(container, "FORMAT_VERSION", 9)
        newer.setattr(container, "__version__", "7.1.0")
        payload = gp.dumps(1)
    with pytest.raises(gp.FormatVersionError, match=r"format version 9.*graphpickle 7\.1\.0 or later"):
        gp.loads(payload)


def test_an_unknown_required_feature_is_named(monkeypatch):
    pack = container.documents.pack
    with monkeypatch.context() as newer:
        newer.setattr(
            container.documents, "pack", lambda d: pack({**d, "features": ["holograms"]} if "features" in d else d)
        )
        payload = gp.dumps(1)
    with pytest.raises(gp.FormatVersionError, match="holograms"):
        gp.loads(payload)
