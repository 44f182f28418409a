"""docs/format.md is enough to read a payload: this reader follows it, and uses nothing of the package."""

import itertools
import re
import struct

import msgpack
import numpy as np
import pytest
import zstandard
from xxhash import xxh3_64_intdigest

import graphpickle as gp
from graphpickle._format import schema
from graphpickle._format.validate import symbols as validate_symbols
from tests.frozen.cases import FOLDER
from tests.support.processes import REPOSITORY


def aligned(offset):
    return -(-offset // 64) * 64


def column(data):
    count = len(data) // 4
    zigzags = [int.from_bytes(data[index::count], "little") for index in range(count)]
    return list(itertools.accumulate(z // 2 if z % 2 == 0 else -(z // 2) - 1 for z in zigzags))


def decoded(codec, stored, length):
    if codec < 2:
        return zstandard.decompress(stored) if codec else stored
    count, planes, start = length // (2 if codec == 2 else 4), [], 16
    sizes = struct.unpack_from("<IIII", stored)
    for size, full in zip(sizes, (count // 2 if sizes[3] else count, count, length - 2 * count, sizes[3]), strict=True):
        plane = stored[start : (start := start + size)]
        planes.append(np.frombuffer(plane if size == full else zstandard.decompress(plane), np.uint8))
    exponent, rest = (plane.astype("<u2") for plane in planes[:2])
    if len(window := planes[3]):
        k = len(window) // 5
        exponent = np.concatenate([exponent & 15, exponent >> 4]) + window[0]
        exponent[window[1 : 1 + 4 * k].view("<u4")] = window[1 + 4 * k :]
    high = (rest & 0x80) << 8 | exponent << 7 | rest & 0x7F
    return (high if codec == 2 else np.stack([planes[2].view("<u2"), high], 1)).tobytes()


def read(data):
    """The structure document, and the bytes of each chunk as a function of its length."""
    magic, version, length, checksum = struct.unpack_from("<8sIIQ", data)
    assert (magic, version, checksum) == (
        b"\x89GPK\r\n\x1a\n",
        1,
        xxh3_64_intdigest(data[:16] + data[24 : 24 + length]),
    )
    offset, frames = 24 + length, {}
    for kind, size, _, _ in msgpack.unpackb(data[24:offset])["frames"]:
        frames[kind] = msgpack.unpackb(zstandard.decompress(data[offset : (offset := offset + size)]))
    data_length, count, _, footer_checksum, end = struct.unpack("<QQQQ8s", data[-40:])
    assert (footer_checksum, end) == (xxh3_64_intdigest(data[-40:-16], seed=checksum), b"\x89GPK end")
    offset, chunks = aligned(offset), []
    for size, codec, _ in struct.iter_unpack("<IBQ", data[offset + data_length : -40]):
        chunks.append((codec, data[offset : offset + size]))
        offset += aligned(size)
    assert len(chunks) == count
    return frames["structure"], iter(chunks)


@pytest.mark.parametrize("name", ["large_tensors", "raw"])
def test_storages(name):
    document, chunks = read((FOLDER / f"{name}.gpk").read_bytes())
    sizes = [document["storage_kinds"][kind][2] for kind in column(document["storages"])]
    storages = []
    for size in sizes:  # in these payloads, a small storage comes last and alone
        lengths = (
            [min(1 << 20, size - start) for start in range(0, size, 1 << 20)] if size >= 1 << 15 else [aligned(size)]
        )
        storages.append(b"".join(decoded(*next(chunks), length) for length in lengths)[:size])
    assert storages == [bytes(tensor.untyped_storage().tolist()) for tensor in gp.load(FOLDER / f"{name}.gpk")]


def test_nodes():
    document, _ = read((FOLDER / "inplace_operators.gpk").read_bytes())
    ((names, calls, inputs, _, _),) = document["graphs"]
    distances, nodes = iter(column(inputs)), []
    for position, (name, call) in enumerate(zip(names, column(calls), strict=True)):
        op, *_, arity = document["calls"][call][:6]
        nodes.append((name, op, [names[position - next(distances)] for _ in range(arity)]))
    gm, _ = gp.load(FOLDER / "inplace_operators.gpk")
    assert nodes == [(node.name, node.op, [used.name for used in node.all_input_nodes]) for node in gm.graph.nodes]


def test_every_tag_and_fact_is_described():
    described = set(re.findall(r"`(\w+)`", (REPOSITORY / "docs/format.md").read_text()))
    assert {*schema.LITERAL_TAGS, *schema.COMPOSITE_TAGS, *validate_symbols.FACTS} - described == set()
