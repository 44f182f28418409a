"""Sizes, offsets and references are checked before torch sees them, and limits before anything is allocated."""

import dataclasses

import pytest
import torch
from torch import fx

import graphpickle as gp
from graphpickle._format.tables import SymbolicNumber
from graphpickle._format.validate.symbols import ATOMS
from tests.inputs.hard_graphs import CASES
from tests.support.payloads import documents_of, sealed, tables_of, with_entry_replaced, with_tables_changed


@pytest.mark.parametrize("limit", [field.name for field in dataclasses.fields(gp.Limits) if "ratio" not in field.name])
def test_each_limit_is_named_when_it_is_passed(limit):
    payload = gp.dumps(CASES["symint_floor_division"]())
    gp.loads(payload)
    for limits in (gp.Limits(**{limit: 1}), {limit: 1}):
        with pytest.raises(gp.LimitError, match=limit) as raised:
            gp.loads(payload, limits=limits)
        assert raised.value.limit == limit


def test_a_frame_that_compresses_absurdly_well():
    payload = gp.dumps(bytes(1 << 27))
    unpadded = sealed(payload, documents_of(payload))
    with pytest.raises(gp.LimitError, match="max_compression_ratio"):
        gp.loads(unpadded)
    assert len(gp.loads(unpadded, limits={"max_compression_ratio": 100_000})) == 1 << 27
    assert len(gp.loads(payload)) == 1 << 27


def test_defaults_sit_well_above_real_use():
    assert gp.Limits().max_nodes >= 10 * 1_000_000
    assert gp.Limits().max_tensor_bytes >= 10 * 70e9 * 4


@pytest.mark.parametrize("limits", [{"nodes": 1}, {"max_nodes": -1}, {"max_nodes": "9"}, 7])
def test_bad_limits(limits):
    with pytest.raises(gp.UsageError):
        gp.loads(gp.dumps(1), limits=limits)


def doubling(tables):
    for _ in range(60):
        tables.values.append(("tuple", len(tables.values) - 1, len(tables.values) - 1))
    tables.values.append(("set", len(tables.values) - 1))


def nesting(tables):
    tables.values += [("tuple", index) for index in range(len(tables.values) - 1, 100_000)]


def expression(*entries):
    def change(tables):
        tables.expressions += [("symbol", "s0", ()), ("symbol", "s1", ()), ("Add", 0, 1), ("integer", "9"), *entries]

    return change


@pytest.mark.parametrize(
    ("change", "limit"),
    [
        (doubling, "max_values"),
        (nesting, "max_depth"),
        (expression(("integer", "ffffffff"), ("Pow", 3, 4)), "max_exponent"),
        (expression(("Pow", 3, 3), ("Pow", 3, 4)), "max_exponent"),
        (expression(("Pow", 2, 3), ("Pow", 4, 3), ("Pow", 5, 3)), "max_exponent"),
        (expression(*[("Add", index, index) for index in range(3, 40)]), "max_expression_size"),
        (expression(("Mul", *[2] * 30)), "max_expression_size"),
    ],
)
def test_small_payloads_that_stand_for_huge_values(change, limit):
    with pytest.raises(gp.LimitError, match=limit):
        gp.loads(with_tables_changed(gp.dumps((1,)), change))


def layout(**fields):
    def change(tables):
        tables.layouts[0] = tables.layouts[0]._replace(**fields)

    return change


def storage(**fields):
    def change(tables):
        tables.storage_kinds[0] = tables.storage_kinds[0]._replace(**fields)

    return change


@pytest.mark.parametrize(
    "change",
    [
        *(layout(shape=(3, 3)), layout(stride=(4, 1)), layout(offset=1), layout(offset=-1), layout(stride=(3,))),
        *(layout(dtype="float64"), layout(dtype="qint8"), layout(shape=(2**62, 2**62)), layout(shape=(2.0, 3))),
        *(storage(nbytes=23), storage(nbytes=1 << 40), storage(device="cpu:-1"), storage(source="elsewhere")),
        lambda tables: tables.tensor_storages.__setitem__(0, 1),
        lambda tables: tables.tensor_bases.__setitem__(0, 1),
    ],
)
def test_a_tensor_lies_inside_data_that_the_file_holds(change):
    with pytest.raises(gp.InvalidPayloadError) as raised:
        gp.loads(with_tables_changed(gp.dumps(torch.ones(2, 3)), change))
    assert "cannot be used" not in str(raised.value)  # our own check found it, and not torch's


@pytest.mark.parametrize("distance", [0, -1, 2, 1000])
def test_a_node_uses_only_earlier_nodes(distance):
    def change(tables):
        tables.graphs[0].inputs[0] = distance

    with pytest.raises(gp.InvalidPayloadError, match="not defined before"):
        gp.loads(with_tables_changed(gp.dumps(fx.symbolic_trace(lambda x: -x)), change))


@pytest.mark.parametrize("atom", ATOMS)
def test_a_symbolic_size_is_an_integer(atom):
    def change(tables):
        tables.expressions.append(("atom", atom))
        tables.symbolic_numbers.append(SymbolicNumber("int", 0, None))
        storage(source="fake", nbytes=-1)(tables)

    with pytest.raises(gp.InvalidPayloadError):
        gp.loads(with_tables_changed(gp.dumps(torch.ones(0)), change))


@pytest.mark.parametrize(
    ("expressions", "problem"),
    [
        ([("integer", "3"), ("FloorDiv", 0, 0)], "a symbolic size is not an integer"),
        ([("Not",)], "has no operands"),
        ([("atom", "true"), ("integer", "3"), ("Mul", 0, 1)], "a symbolic expression is malformed"),
        ([("symbol", "s0", ()), ("atom", "false"), ("Add", 0, 1)], "an operand of Add is no number"),
    ],
)
def test_a_symbolic_size_that_cannot_be_worked_out(expressions, problem):
    def change(tables):
        tables.expressions += expressions
        tables.symbolic_numbers.append(SymbolicNumber("int", len(expressions) - 1, None))
        storage(source="fake", nbytes=-1)(tables)

    with pytest.raises(gp.InvalidPayloadError, match=problem):
        gp.loads(with_tables_changed(gp.dumps(torch.ones(0)), change))


def test_sparse_indices_are_checked():
    with torch.sparse.check_sparse_tensor_invariants(False):
        coo = torch.sparse_coo_tensor([[0, 7]], [1.0, 2.0], (8,))
        csr = torch.sparse_csr_tensor([0, 1], [7], [1.0], (1, 8))
    for tensor in (coo, csr):
        with pytest.raises(gp.InvalidPayloadError):
            gp.loads(with_entry_replaced(gp.dumps(tensor), ("const", 8), ("const", 2)))


@pytest.mark.parametrize(
    "tensor",
    [
        lambda: torch.quantize_per_tensor(torch.ones(7), 0.5, 0, torch.qint8),
        lambda: torch.nested.nested_tensor([torch.ones(7), torch.ones(2)]),
    ],
    ids=["quantized", "nested"],
)
def test_views_that_are_described_by_values_are_checked_too(tensor):
    with pytest.raises(gp.InvalidPayloadError, match="reaches outside"):
        gp.loads(with_entry_replaced(gp.dumps(tensor()), ("const", 7), ("const", 700)))


def test_packed_weights_are_checked_before_they_are_unpacked():
    gm, _ = CASES["quantized_modules"]()
    payload = gp.dumps(gm)
    index = next(i for i, found in enumerate(tables_of(payload).layouts) if found.dtype == "int16")

    def zero_groups(tables):  # every setting becomes the last one, which is 0
        tables.layouts[index] = tables.layouts[index]._replace(stride=(0,), offset=10)

    with pytest.raises(gp.InvalidPayloadError, match="malformed"):
        gp.loads(with_tables_changed(payload, zero_groups))
