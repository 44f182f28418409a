"""Example inputs and metadata carry only their own elements."""

import numpy as np
import pytest
import torch
from torch import nn

import graphpickle as gp
from tests.support.round_trips import holding, round_trip

pytestmark = pytest.mark.filterwarnings("error::graphpickle.GraphPickleWarning")

RECORDS = torch.arange(1.0, 40_001.0).reshape(10_000, 4)
SLICES = {
    "first rows": (RECORDS[:2],),
    "later rows": (RECORDS[7000:7002],),
    "every other row": (RECORDS[10:20:2],),
    "a column": (RECORDS[:50, 1],),
    "transposed": (RECORDS[5:9].t(),),
    "expanded": (RECORDS[9].expand(3, 4),),
    "nothing": (RECORDS[5:5],),
    "overlapping": (RECORDS[3:6], RECORDS[5:8, 1:]),
    "far apart": (RECORDS[:2], RECORDS[-2:]),
    "two dtypes": (RECORDS.view(torch.uint8)[4, 4:8], RECORDS[90]),
}


def numbers_held(payload, tensors):
    assert len(payload) < 10_000
    return {number for t in tensors for number in torch.empty(0).set_(t.untyped_storage()).tolist()} - {0.0}


def numbers_shown(tensors):
    return {number for t in tensors for number in t.contiguous().view(torch.float32).flatten().tolist()}


@pytest.mark.parametrize("name", SLICES)
def test_example_inputs(name):
    program = torch.export.export(nn.ReLU(), (torch.ones(1),))
    program._example_inputs = SLICES[name], {}
    examples, _ = round_trip(program).example_inputs
    assert numbers_held(gp.dumps(program, gp.Options(compress_weights=False)), examples) == numbers_shown(SLICES[name])


@pytest.mark.parametrize("name", SLICES)
def test_metadata(name):
    gm = holding()
    gm.meta["seen"] = next(iter(gm.graph.nodes)).meta["seen"] = SLICES[name]
    payload = gp.dumps(gm, gp.Options(compress_weights=False))
    assert numbers_held(payload, round_trip(gm).meta["seen"]) == numbers_shown(SLICES[name])


@pytest.mark.parametrize("tensors", ["real", "external"])
def test_an_exported_slice_also_beside_its_program(tensors):
    x, model = RECORDS[100:102], nn.Linear(4, 2)
    payload = gp.dumps((x, torch.export.export(model, (x,))), gp.Options(tensors=tensors))
    loaded, program = gp.loads(payload, state_dict=model.state_dict() if tensors == "external" else None)
    assert loaded is program.example_inputs[0][0] and loaded.untyped_storage().nbytes() == x.nbytes
    assert torch.equal(program.module()(loaded), model(x))


def test_overlapping_examples_still_overlap():
    gm = holding()
    gm.meta["seen"] = SLICES["overlapping"]
    first, second = gp.loads(gp.dumps(gm)).meta["seen"]
    first[2] = -1
    assert second[0].tolist() == [-1] * 3 and second[1].tolist() == RECORDS[6, 1:].tolist()


def test_arrays_and_quantized_tensors_in_metadata():
    gm, noise = holding(), torch.rand(10_000, 4)
    gm.meta["seen"] = np.array(noise.tolist())[5:9:2], torch.quantize_per_tensor(noise, 0.01, 0, torch.quint8)[7:9]
    assert len(gp.dumps(gm)) < 2000
    round_trip(gm)


def test_a_storage_that_the_graph_holds_stays_whole_with_a_warning():
    gm = holding(row=RECORDS[0])
    gm.meta["seen"] = gm.row, RECORDS[1]
    with pytest.warns(gp.GraphPickleWarning, match=r"159,968 bytes.*clone"):
        loaded = gp.loads(gp.dumps(gm))
    assert torch.equal(loaded.row.as_strided((10_000, 4), (4, 1)), RECORDS)
    with pytest.warns(gp.GraphPickleWarning, match="clone"):
        gp.dumps((holding(), (RECORDS[:2],)))
