import tracemalloc
from pathlib import Path

import pytest
import torch

import graphpickle
from graphpickle import Options
from graphpickle._format import documents
from graphpickle._format.container import Container, EncodedChunk, checksum, write_container
from graphpickle._format.sources import Source
from tests.cli import models


@pytest.mark.parametrize("compress", [True, False])
def test_a_change_anywhere_is_found(cli, compress):
    gm = models.mlp(width=3000)
    gm.meta["data"] = torch.arange(100.0)
    data = graphpickle.dumps(gm, Options(compress_weights=compress))
    positions = sorted({*range(0, 1500, 37), *range(0, len(data), 1999), *range(len(data) - 200, len(data), 7)})
    for position in positions:
        Path(f"{position}.gpk").write_bytes(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
    status, out, err = cli("verify", *(f"{position}.gpk" for position in positions))
    assert (status, out, err.count("is damaged")) == (1, "", len(positions))


def test_each_file_is_reported_and_the_worst_decides(cli):
    graphpickle.dump(models.calling_double(), "good.gpk")
    Path("cut.gpk").write_bytes(Path("good.gpk").read_bytes()[:-5])
    torch.save({}, "other.pt")
    assert cli("verify", "good.gpk") == (0, "good.gpk: ok\n", "")
    status, out, err = cli("verify", "cut.gpk", "other.pt", "good.gpk")
    assert (status, out) == (1, "good.gpk: ok\n")
    cut, other = err.splitlines()
    assert "cut.gpk" in cut and "truncated" in cut and "torch.save file" in other
    assert cli("verify", "absent.gpk", "cut.gpk", "good.gpk")[:2] == (2, "good.gpk: ok\n")


def rewritten(value, chunks, **structure):
    """A payload whose checksums hold, whatever it says."""
    container = Container(Source(graphpickle.dumps(value)))
    frames = {kind: container.frame(kind, graphpickle.Limits()) for kind in container.frames}
    frames["structure"] = documents.pack({**documents.unpack(frames["structure"]), **structure})
    with open("a.gpk", "wb") as file:
        write_container(file.write, "2", frames, 3, [EncodedChunk(1, [part], checksum(part)) for part in chunks])


@pytest.mark.parametrize(
    ("value", "chunks", "structure"),
    [([1], [], {"root": 99}), (torch.zeros(20_000), [b"not zstd"], {}), (torch.zeros(9), [], {}), (1, [b"stray"], {})],
)
def test_good_checksums_are_not_enough(cli, value, chunks, structure):
    rewritten(value, chunks, **structure)
    status, _, err = cli("verify", "a.gpk")
    assert status == 1 and "is invalid" in err


@pytest.mark.slow
@pytest.mark.parametrize("command", [("verify", "a.gpk"), ("convert", "a.gpk", "b.gpk")])
def test_memory_does_not_grow_with_the_weights(cli, command):
    graphpickle.dump(torch.zeros(200 << 20, dtype=torch.uint8), "a.gpk")
    tracemalloc.start()
    try:
        assert cli(*command).status == 0
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
