"""ExportedPrograms as a whole, and their .module()."""

import io

import pytest
import torch
from torch import nn
from torch.export import Dim

import graphpickle as gp
from tests.inputs.hard_graphs import Holder, Moments
from tests.support.round_trips import round_trip


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(3, 3), nn.Linear(3, 3)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("table", torch.randn(3), persistent=False)
        self.offset = torch.randn(3)

    def forward(self, batch, scale, *, mode):
        self.calls += 1
        with torch.no_grad():
            shift = batch["y"].mean()
        with torch.autocast("cpu"):
            low = self.embed(batch["x"])
        x = self.head(low + self.table + self.offset + shift) * scale
        return {"moments": Moments(x[1:].mean(0), x.nonzero().sum()), "mode": mode}


def inputs(rows=4):
    return ({"x": torch.ones(rows, 3), "y": torch.ones(2 * rows)}, 2), {"mode": "fast"}


@pytest.fixture(scope="module", params=[False, True], ids=["non-strict", "strict"])
def program(request):
    rows = Dim("rows", min=3, max=50)
    shapes = {"batch": {"x": {0: rows}, "y": {0: 2 * rows}}, "scale": None, "mode": None}
    return torch.export.export(Model(), *inputs(), dynamic_shapes=shapes, strict=request.param)


def run(module, rows=7):
    args, kwargs = inputs(rows)
    return module(*args, **kwargs)


def test_a_program_works_after_loading(program):
    loaded = round_trip(program)
    assert str(loaded) == str(program)
    assert loaded.state_dict["head.weight"] is loaded.state_dict["embed.weight"]
    assert gp.differences(run(program.module()), run(loaded.module())) == []
    lowered, expected = loaded.run_decompositions(), program.run_decompositions()
    assert gp.node_kinds(lowered) == gp.node_kinds(expected)
    assert lowered._guards_code == expected._guards_code
    assert gp.differences(run(expected.module()), run(round_trip(lowered).module())) == []


def test_torch_saves_and_unflattens_a_loaded_program():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(), torch.randn(4, 3)
    program = torch.export.export(
        model, (x,), dynamic_shapes=({0: Dim.DYNAMIC},), preserve_module_call_signature=("0",)
    )
    loaded, file = round_trip(program), io.BytesIO()
    torch.export.save(loaded, file)
    for module in (torch.export.load(io.BytesIO(file.getvalue())).module(), torch.export.unflatten(loaded)):
        assert torch.equal(module(x[:3]), model(x[:3]))


@pytest.mark.parametrize("meta", [True, False])
@pytest.mark.parametrize("route", ["program", "module", "module without guards"])
def test_inputs_are_still_checked(program, route, meta):
    saved = program if route == "program" else program.module(check_guards=route == "module")
    if meta:
        round_trip(saved)
    loaded = gp.loads(gp.dumps(saved), meta=meta)
    module = loaded.module() if route == "program" else loaded
    assert run(module)["mode"] == "fast"
    with pytest.raises((AssertionError, RuntimeError), match="50"):
        run(module, rows=51)
    with pytest.raises(NotImplementedError):
        module.train()


def test_guards_that_only_the_shape_env_knew():
    model = Holder(lambda m, x: x.view(-1, 4) if x.shape[0] % 4 == 0 else x)
    program = torch.export.export(model, (torch.ones(8),), dynamic_shapes=({0: Dim.AUTO},))
    loaded = round_trip(program)
    for module in (loaded.module(), loaded.run_decompositions().module(), round_trip(program.module())):
        assert module(torch.ones(12)).shape == (3, 4)
        with pytest.raises(AssertionError, match="Guard failed"):
            module(torch.ones(9))


def test_dynamo_traces_a_loaded_module():
    module = round_trip(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)).module())
    torch._dynamo.reset()
    assert torch.equal(torch.compile(module, backend="eager", fullgraph=True)(torch.ones(2)), module(torch.ones(2)))


def test_external_weights_are_the_callers_own(program):
    payload = gp.dumps(program, gp.Options(tensors="external"))
    model = Model()
    loaded = gp.loads(payload, state_dict=model.state_dict(keep_vars=True))
    assert loaded.state_dict["embed.weight"] is model.embed.weight
    assert torch.equal(loaded.constants["table"], program.constants["table"])


class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if x.sum().int().item() > 0 and x.shape[0] == 3 else x


def test_a_draft_needs_no_trust_and_keeps_its_report(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_DTRACE", str(tmp_path))
    x = torch.ones(3)
    program = torch.export.draft_export(Branching(), (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    loaded = gp.loads(gp.dumps(program))
    assert torch.equal(loaded.module()(x), x * 2)
    assert not loaded._report.successful() and str(loaded._report) == str(program._report)
