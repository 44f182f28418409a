import os
import stat
from pathlib import Path

import pytest
import torch
from torch import fx, nn

import graphpickle
from graphpickle import Options, differences
from tests.cli import models
from tests.cli.models import IDS

safetensors = pytest.importorskip("safetensors.torch")


def program(seed=0):
    torch.manual_seed(seed)
    return torch.export.export(models.Tied(), (IDS,), dynamic_shapes=({1: torch.export.Dim("length", max=99)},))


def test_compression_changes_as_a_save_would_and_needs_no_trust(cli):
    torch.manual_seed(0)
    saved = models.calling_double(), models.annotated(), torch.randn(700_000), [torch.randn(7000) for _ in range(50)]
    graphpickle.dump(saved, "a.gpk")
    assert cli("convert", "a.gpk", "raw.gpk", "--no-compress", "--level", "9") == (0, "", "")
    assert Path("raw.gpk").read_bytes() == graphpickle.dumps(
        saved, Options(compress_weights=False, compression_level=9)
    )
    os.chmod("raw.gpk", 0o600)
    assert cli("convert", "raw.gpk", "raw.gpk", "--compress").status == 0
    assert Path("raw.gpk").read_bytes() == Path("a.gpk").read_bytes()
    assert stat.S_IMODE(os.stat("raw.gpk").st_mode) == 0o600


@pytest.mark.parametrize("flags", [(), ("--device", "cpu")])
def test_damage_is_not_copied_and_the_old_output_stays(cli, flags):
    data = bytearray(graphpickle.dumps(torch.ones(1_000_000), Options(compress_weights=False)))
    data[-100_000] ^= 1
    Path("a.gpk").write_bytes(data)
    Path("b.gpk").write_bytes(b"old")
    assert "a.gpk: the payload is damaged" in cli("convert", "a.gpk", "b.gpk", *flags).error
    assert sorted(os.listdir()) == ["a.gpk", "b.gpk"] and Path("b.gpk").read_bytes() == b"old"


def test_device(cli):
    graphpickle.dump(models.tied(), "a.gpk")
    assert cli("convert", "a.gpk", "b.gpk", "--device", " CUDA:1 ", "--fake").status == 0
    assert {(weights.device, weights.data) for weights in graphpickle.inspect("b.gpk").weights} == {("cuda:1", "fake")}
    assert cli("convert", "a.gpk", "a.gpk", "--device", "cpu") == (0, "", "")
    assert differences(graphpickle.load("a.gpk"), models.tied()) == []


@pytest.mark.slow
def test_an_npu_is_not_needed_for_shapes(start):
    graphpickle.dump(models.tied(), "a.gpk")
    process = start("convert", "a.gpk", "b.gpk", "--device", "cpu=npu", "--fake")  # torch cannot forget a device
    err = process.communicate()[1]
    assert process.returncode == 0, err
    assert {weights.device for weights in graphpickle.inspect("b.gpk").weights} == {"npu:0"}


def test_a_payload_without_weights_stays_so(cli):
    graphpickle.dump(models.tied(), "a.gpk", Options(tensors="external"))
    assert cli("convert", "a.gpk", "b.gpk", "--device", "cpu") == (0, "", "")
    assert Path("b.gpk").read_bytes() == Path("a.gpk").read_bytes()


@pytest.mark.parametrize(
    "flags",
    [
        ("--drop-weights",),
        ("--tensors", " FAKE "),
        ("--device", "meta"),
        ("--device", "cpu=meta"),
        ("--to", "safetensors"),
        ("--to", "ff"),
        ("--weights", "w.safetensors"),
    ],
)
def test_the_only_copy_of_the_weights_is_never_replaced(cli, flags):
    graphpickle.dump(models.mlp(), "a.gpk")
    safetensors.save_file(models.mlp(1).state_dict(), "w.safetensors")
    os.symlink("a.gpk", "link.gpk")
    assert "would destroy" in cli("convert", "a.gpk", "link.gpk", *flags).error
    assert differences(graphpickle.load("a.gpk"), models.mlp()) == []


def test_metadata_that_lacks_trust_is_reported_and_never_lost_in_place(cli):
    graphpickle.dump(models.annotated(), "a.gpk")
    before = Path("a.gpk").read_bytes()
    status, _, err = cli("convert", "a.gpk", "b.gpk", "--device", "cpu")
    assert status == 0 and "warning: metadata was left out" in err and "--trust tests.cli.models.Note" in err
    assert "not replaced" in cli("convert", "a.gpk", "a.gpk", "--device", "cpu").error
    assert Path("a.gpk").read_bytes() == before
    assert cli("convert", "a.gpk", "a.gpk", "--device", "cpu", "--trust", "tests.cli.models") == (0, "", "")
    assert differences(graphpickle.load("a.gpk", trusted=[models.Note]), models.annotated()) == []


@pytest.mark.parametrize("build", [models.tied, program])
def test_weights_go_to_safetensors_and_come_back_tied(cli, build):
    original = build()
    graphpickle.dump(original, "a.gpk")
    assert cli("convert", "a.gpk", "W.SafeTensors") == (0, "", "")
    assert cli("convert", "a.gpk", "graph.gpk", "--drop-weights") == (0, "", "")
    models.Tied().load_state_dict(safetensors.load_file("W.SafeTensors"))
    assert cli("convert", "graph.gpk", "graph.gpk", "--weights", "W.SafeTensors") == (0, "", "")
    assert differences(graphpickle.load("graph.gpk"), original) == []
    assert sorted(os.listdir()) == ["W.SafeTensors", "a.gpk", "graph.gpk"]


def test_other_weights_replace_a_payloads_own(cli):
    graphpickle.dump(models.tied(0), "a.gpk")
    state = {key: value.contiguous() for key, value in models.tied(1).state_dict().items() if key != "head.weight"}
    safetensors.save_file({**state, "stray": torch.ones(1)}, "w.safetensors")
    status, _, err = cli("convert", "a.gpk", "b.gpk", "--weights", "w.safetensors")
    assert status == 0 and "'stray'" in err
    assert differences(graphpickle.load("b.gpk"), models.tied(1)) == []


def test_a_state_dict_alone_goes_both_ways(cli):
    state = {"a": torch.arange(6.0).reshape(2, 3).bfloat16(), "b": torch.tensor(True), "c": torch.empty(0)}
    safetensors.save_file(state, "w.safetensors")
    assert cli("convert", "w.safetensors", "w.gpk").status == cli("convert", "w.gpk", "x.safetensors").status == 0
    torch.testing.assert_close(safetensors.load_file("x.safetensors"), state, rtol=0, atol=0)


def test_a_program_goes_to_pt2_and_back(cli):
    original = program()
    graphpickle.dump(original, "a.gpk")
    assert cli("convert", "a.gpk", "a b.PT2") == (0, "", "")
    with open("a b.PT2", "rb") as file:
        assert torch.equal(torch.export.load(file).module()(IDS), original.module()(IDS))
    assert cli("convert", "a b.PT2", "b.gpk") == (0, "", "")
    longer = IDS.repeat(1, 3)
    assert torch.equal(graphpickle.load("b.gpk").module()(longer), original.module()(longer))


def test_a_pt2_under_another_name_is_not_trusted(cli):
    torch.export.save(program(), "a.pt2", extra_files={"notes": "kept?"})
    assert "extra files ['notes']" in cli("convert", "a.pt2", "b.gpk", "--device", "cpu").err
    os.rename("a.pt2", "a.gpk")
    assert "it is a .pt2 archive" in cli("convert", "a.gpk", "c.gpk", "--drop-weights").error


def captured_by_dynamo():
    seen = []

    def backend(gm, _):
        return lambda *inputs: seen.append((gm, inputs)) or gm(*inputs)

    torch.compile(lambda x: x.sin() * x.shape[0], backend=backend, dynamic=True)(torch.ones(4))
    gm, inputs = seen[0]
    return gm, tuple(torch.ones(9) if isinstance(value, torch.Tensor) else 9 for value in inputs)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ((models.tied(), (IDS,)), (IDS,)),
        lambda: (models.mlp(), (torch.randn(3, 4),)),
        lambda: (program().module(), (IDS.repeat(1, 2),)),
        captured_by_dynamo,
    ],
    ids=["examples", "shapes", "module of a program", "dynamo"],
)
def test_a_graph_module_is_exported_with_the_inputs_that_it_records(cli, build):
    saved, inputs = build()
    graphpickle.dump(saved, "a.gpk")
    status, _, err = cli("convert", "a.gpk", "a.pt2")
    assert status == 0 and "traced again" in err, err
    gm = saved[0] if isinstance(saved, tuple) else saved
    torch.testing.assert_close(torch.export.load("a.pt2").module()(*inputs), gm(*inputs), rtol=0, atol=0)


def test_flexflow(cli):
    graphpickle.dump(models.mlp(), "a.gpk", Options(tensors="external"))
    assert cli("convert", "a.gpk", "a.ff") == (0, "", "")
    assert Path("a.ff").read_text() == graphpickle.to_flexflow(models.mlp())
    graphpickle.dump(fx.symbolic_trace(nn.Sequential(nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect"))), "b.gpk")
    assert "--inexact" in cli("convert", "b.gpk", "b.ff").error
    status, _, err = cli("convert", "b.gpk", "b.ff", "--inexact")
    assert status == 0 and "warning" in err and "CONV2D" in Path("b.ff").read_text()
    graphpickle.dump(fx.symbolic_trace(nn.Sequential(*[nn.Softshrink() for _ in range(20)])), "c.gpk")
    assert "and 17 more" in cli("convert", "c.gpk", "c.ff").error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("real.gpk out.onnx", "does not say which format"),
        ("real.gpk absent/out.gpk", "its folder exists"),
        ("real.gpk out.gpk --level 99", "--level 99 is no zstd level"),
        ("real.gpk out.gpk --device gpu", "'gpu' is not a type of device"),
        ("real.gpk out.gpk --device cuda:99", "Pass --device cpu to run it here, or --fake"),
        ("real.gpk out.pt2 --level 0", "does not apply"),
        ("real.gpk out.safetensors --drop-weights", "does not apply"),
        ("real.gpk out.gpk --weights w.safetensors --fake", "Pass one of them"),
        ("real.gpk out.gpk --weights w.safetensors", "--weights does not fit the payload: 'turned' is missing"),
        ("real.gpk out.gpk --weights junk.pt2", "cannot be read as safetensors"),
        ("real.gpk out.gpk --weights absent.safetensors", "No such file"),
        ("real.gpk w.safetensors --weights w.safetensors", "would destroy"),
        ("real.gpk out.pt2", "no example inputs"),
        ("unexportable.gpk out.pt2", "torch.export cannot capture this GraphModule"),
        ("unexportable.gpk out.safetensors", "no state_dict"),
        ("external.gpk out.safetensors", "Pass --weights"),
        ("external.gpk out.gpk --tensors real", "Pass --weights"),
        ("fake.gpk out.safetensors", "has no data"),
        ("fake.gpk out.gpk --weights w.safetensors", "cannot take any"),
        ("meta.gpk out.gpk --weights w.safetensors", "cannot take any"),
        ("sparse.gpk out.safetensors", "'s' is not one"),
        ("sparse.gpk out.ff", "holds 0 GraphModules"),
        ("w.safetensors out.pt2", "holds no graph"),
        ("junk.pt2 out.gpk", "not a whole .pt2"),
        ("saved.pt2 out.gpk", "saved.pt2 is another kind of zip file"),
        ("a.ff out.gpk", "cannot be read back"),
    ],
)
def test_refusals_name_their_cause_and_write_nothing(cli, arguments, cause):
    for tensors in ("real", "external", "fake"):
        graphpickle.dump(models.tied(), f"{tensors}.gpk", Options(tensors=tensors))
    graphpickle.dump(models.tied().to("meta"), "meta.gpk")
    graphpickle.dump({"s": torch.eye(2).to_sparse()}, "sparse.gpk")
    graphpickle.dump((fx.symbolic_trace(lambda x: x @ x), (torch.ones(2, 3),)), "unexportable.gpk")
    safetensors.save_file({"other": torch.ones(1)}, "w.safetensors")
    torch.save({}, "saved.pt2")
    Path("junk.pt2").write_text("junk")
    before = sorted(os.listdir())
    assert cause in cli("convert", *arguments.split()).error
    assert sorted(os.listdir()) == before


def test_a_graph_module_keeps_the_bounds_of_its_sizes(cli):
    graphpickle.dump(program().module(), "a.gpk")
    assert cli("convert", "a.gpk", "a.pt2").status == 0
    assert [bounds.upper for bounds in torch.export.load("a.pt2").range_constraints.values()] == [99]


def test_the_weights_of_another_model_get_a_short_error(cli):
    layers = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(40)))
    graphpickle.dump(torch.fx.symbolic_trace(layers), "a.gpk", Options(tensors="external"))
    safetensors.save_file({"other": torch.ones(2)}, "w.safetensors")
    status, _, err = cli("convert", "a.gpk", "b.gpk", "--weights", "w.safetensors")
    assert status and "'0.weight' is missing" in err and "Pass the weights" in err and len(err) < 300
