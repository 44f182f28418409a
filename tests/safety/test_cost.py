"""What a save writes, a load opens. What would cost far more than its size is refused before the work is done."""

import collections
import functools
import itertools
import random
import struct
import tracemalloc

import numpy as np
import pytest
import torch
import zstandard
from torch import fx, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import graphpickle as gp
from graphpickle._format import budget, documents
from graphpickle._format.container import PADDING, STRUCTURE, Container
from graphpickle._format.sources import Source
from graphpickle._format.tables import Layout, NodeMetadata, StorageKind, SymbolicNumber
from graphpickle.cli.main import main
from tests.support.payloads import documents_of, sealed, with_tables_changed
from tests.support.round_trips import holding


def doubled(kind, levels=80):
    return functools.reduce(lambda inner, _: kind([inner, inner]), range(levels), "leaf")


@pytest.mark.parametrize("value", [np.eye(1024), bytes(8 << 20), "a" * (8 << 20), [None] * 500_000], ids=type)
def test_a_value_that_compresses_well_opens(value):
    assert gp.differences(value, gp.loads(gp.dumps(holding(held=value))).held) == []


def test_one_dict_shared_many_times_opens():
    labels = {str(number): f"label{number}" for number in range(30_000)}
    loaded = gp.loads(gp.dumps([{"labels": labels, "number": number} for number in range(1000)]))
    assert loaded[0]["labels"] == labels and loaded[0]["labels"] is loaded[-1]["labels"]


@pytest.mark.parametrize("kind", [tuple, list])
@pytest.mark.parametrize("tensors", ["real", "external"])
def test_sharing_at_every_level_is_linear(kind, tensors):
    module = holding(held=doubled(kind))
    module.meta["held"] = module.held
    payload = gp.dumps((module, module.held), gp.Options(tensors=tensors))
    _, loaded = gp.loads(payload)
    for _ in range(79):
        assert loaded[0] is loaded[1]
        loaded = loaded[0]
    assert loaded == kind(["leaf", "leaf"]) and gp.inspect(payload).graphs[0].path == "root[0]"


def test_a_chain_of_symbols_is_saved_from_its_first():
    env = ShapeEnv()
    sizes = [env.create_unbacked_symint() for _ in range(300)]
    for smaller, larger in itertools.pairwise(sizes):
        torch._check(smaller <= larger)
    assert len(gp.loads(gp.dumps(sizes[0])).node.shape_env.var_to_range) == 300


def test_a_costly_payload_is_padded_and_stays_so(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_ALLOWANCE", 10_000_000)
    path = tmp_path / "a.gpk"
    gp.dump(bytes(1 << 20), path)
    assert main(["convert", str(path), str(path), "--level", "9"]) == 0
    container = Container(Source(path.read_bytes()))
    assert zstandard.decompress(container.stored_frame(PADDING)) == bytes(container.frames[PADDING].length)
    assert gp.load(path) == bytes(1 << 20)


def test_a_save_refuses_what_no_load_would_open():
    chain = [[]]
    for _ in range(200):
        chain.append([chain[-1]])
    with pytest.raises(gp.UnsupportedValueError, match=r"max_depth.*Flatten"):
        gp.dumps(chain)
    assert gp.debug_dumps(chain) == "root"


@pytest.mark.parametrize("kind", [set, frozenset, dict, collections.OrderedDict, collections.defaultdict])
def test_a_save_refuses_keys_that_a_load_would_take_for_an_attack(kind):
    keys = list(itertools.product((-1, -2), repeat=8))  # hash(-1) == hash(-2)
    make = getattr(kind, "fromkeys", kind)
    assert gp.loads(gp.dumps(make(keys[:200]))) == make(keys[:200])
    with pytest.raises(gp.UnsupportedValueError, match="same hash"):
        gp.dumps(make(keys))


def frame_of(count, item):
    """A structure frame with an array of `count` such items, and noise that lets it pass for ordinary data."""
    noise = documents.pack(random.Random(0).randbytes(20_000))
    frame = b"\x82\xa1p" + noise + b"\xa6values\xdd" + struct.pack(">I", count) + item * count
    payload = gp.dumps(1)
    return sealed(payload, {**documents_of(payload), STRUCTURE: frame})


def repeating(value, tag, count, *, reached=True):
    def change(tables):
        first = len(tables.values)
        tables.values += [next(row for row in tables.values if row[0] == tag)] * count
        if reached:
            tables.values.append(("list", tables.root, *range(first, first + count)))
            tables.root = first + count
        tables.end_structure()

    return with_tables_changed(gp.dumps(value), change)


def modules_with_one_large_state(tables):
    layer = next(row for row in tables.values if row[0] == "module")
    tables.values.append(("fixed_dict", *(part for number in range(20_000) for part in (f"a{number}", None))))
    attributes = len(tables.values) - 1
    for shell in range(attributes + 1, attributes + 4000, 2):
        tables.values += layer, ("module_state", shell, None, attributes)
    tables.values.append(("list", tables.root, *range(attributes + 1, attributes + 4000, 2)))
    tables.root = len(tables.values) - 1
    tables.end_structure()


def many_metadata_columns(tables):
    keys, nodes = tuple(f"k{number}" for number in range(4000)), len(tables.graphs[0].names)
    tables.node_metadata = [NodeMetadata([keys], [0] * nodes, dict.fromkeys(keys, [0] * nodes))]


def chain_of(length):
    graph = fx.Graph()
    graph.output(
        functools.reduce(lambda x, _: graph.call_function(torch.neg, (x,)), range(length), graph.placeholder("x"))
    )
    return graph


def fake_tensor_of_a_product(factors, *, reinterpreted):
    """Its size has 2**factors terms, and a sign that sympy cannot tell without them."""

    def change(tables):
        rows = tables.expressions
        rows.append(("integer", "-1"))
        for number in range(factors):
            first = len(rows)
            rows += [("symbol", f"s{2 * number + side}", (("integer", True), ("positive", True))) for side in (0, 1)]
            rows += ("Mul", 0, first + 1), ("Add", first, first + 2)
        rows.append(("Mul", *range(4, len(rows), 4)))
        tables.symbolic_numbers.append(SymbolicNumber("int", len(rows) - 1, None))
        tables.storage_kinds, tables.storages = [StorageKind("fake", "cpu", -1, "uint8")], [0]
        tables.layouts = [Layout(dtype, (-1,), (1,), 0, 0) for dtype in ("uint8", "int8" if reinterpreted else "uint8")]
        tables.tensor_layouts, tables.tensor_storages, tables.tensor_bases = [0, 1], [0, 0], [0, 1]
        tables.root = -2
        tables.end_structure()

    return with_tables_changed(gp.dumps(None), change)


def unreached_weights(tables):
    tables.root = None


def packed_layer():
    return torch.ao.nn.quantized.dynamic.Linear(1024, 1024)


COSTLY = {
    "empty maps": lambda: frame_of(5_000_000, b"\x80"),
    "nested arrays": lambda: frame_of(200_000, b"\x91" * 20 + b"\x90"),
    "short strings": lambda: frame_of(4_000_000, b"\xa2ab"),
    "generators": lambda: repeating(torch.Generator(), "generator", 60_000),
    "copies of an array": lambda: repeating(np.zeros(1 << 17), "numpy_array", 1000),
    "copies of packed weights": lambda: repeating(packed_layer(), "script_object", 1000),
    "copies of a state": lambda: with_tables_changed(gp.dumps(nn.ReLU()), modules_with_one_large_state),
    "metadata columns": lambda: with_tables_changed(gp.dumps(chain_of(2000)), many_metadata_columns),
    "a size to multiply out": lambda: fake_tensor_of_a_product(12, reinterpreted=True),
    "weights that are not returned": lambda: with_tables_changed(
        gp.dumps(torch.zeros(300 << 20, dtype=torch.uint8)), unreached_weights
    ),
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_small_payload_that_would_cost_much_is_refused(name):
    payload = COSTLY[name]()
    assert len(payload) < 1_000_000
    with pytest.raises(gp.LimitError):
        gp.loads(payload)


def test_a_symbolic_size_is_not_evaluated(monkeypatch):
    payload, mode = fake_tensor_of_a_product(12, reinterpreted=False), FakeTensorMode(shape_env=ShapeEnv())
    monkeypatch.setattr(mode.shape_env, "_maybe_evaluate_static", lambda *_, **__: pytest.fail("it was evaluated"))
    assert len(gp.loads(payload, mode).shape[0].node.expr.args) == 12


@pytest.mark.slow
def test_arrays_that_never_end_are_not_allocated():
    payload = gp.dumps(1)
    frame = (b"\xdd" + struct.pack(">I", 100_000)) * 500 + bytes(100_000)
    payload = sealed(payload, {**documents_of(payload), STRUCTURE: frame})
    tracemalloc.start()
    try:
        with pytest.raises(gp.InvalidPayloadError, match="msgpack"):
            gp.loads(payload)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


class Counted:
    made = 0

    def __new__(cls):
        cls.made += 1
        return super().__new__(cls)


@pytest.mark.parametrize(("build", "tag"), [(Counted, "new"), (nn.ReLU, "module"), (torch.Generator, "generator")])
def test_what_the_root_does_not_reach_is_not_built(build, tag):
    payload = repeating(build(), tag, 10, reached=False)
    before = Counted.made
    with pytest.raises(gp.InvalidPayloadError, match="belongs to nothing"):
        gp.loads(payload, trusted=[Counted])
    assert Counted.made == before


def test_a_name_that_the_root_does_not_reach_is_not_imported():
    def change(tables):
        tables.values.append(("name", "a_package_that_is_absent", "run"))
        tables.end_structure()

    payload = with_tables_changed(gp.dumps(7), change)
    assert gp.untrusted_names(payload) == [] and gp.loads(payload) == 7


def test_the_count_of_tokens_follows_msgpack():
    items = [None, True, 1, -1, -100, 200, 70_000, 1 << 40, 0.5, "", "ab", "a" * 40, "a" * 300, b"\x90" * 70_000]
    items += [[0] * 20, [0] * 70_000, dict.fromkeys("abcdefghijklmnopq"), {}]

    def cost(data):
        return documents._cost_of_tokens(data, 1 << 60)

    # Had it lost its place in one item, it would misread the next.
    packed = list(map(documents.pack, items))
    assert cost(b"".join(packed)) == sum(map(cost, packed))
    assert cost(documents.pack(b"\x90" * 1000)) == cost(documents.pack(bytes(1000)))
