"""Reloaded graphs through TVM's two importers, built for llvm and run."""

import json

import pytest
import torch
import torch.nn.functional as F
import torch.utils._pytree as pytree
from torch import fx, nn

import graphpickle
from tests.inputs.hard_graphs import Holder, via_dynamo
from tests.support.processes import run_python

pytestmark = pytest.mark.slow

tvm = pytest.importorskip("tvm")
relax = pytest.importorskip("tvm.relax")
frontend = pytest.importorskip("tvm.relax.frontend.torch")


class Convolutional(nn.Module):
    """Its parameters are registered out of alphabetical order."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4, eps=0.1)
        self.pool = nn.MaxPool2d(2)
        self.head = nn.Linear(4, 5)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = self.pool(F.relu(self.norm(self.stem(x))))
        return self.head(torch.flatten(F.adaptive_avg_pool2d(x, (1, 1)), 1))


class Attention(nn.Module):
    """TVM finds these functions by `__name__`, and reads some arguments by position and others by keyword."""

    def __init__(self):
        super().__init__()
        self.value = nn.Linear(4, 4)
        self.key = nn.Linear(4, 4, bias=False)
        self.norm = nn.LayerNorm(4)

    def forward(self, x):
        scores = F.softmax(x @ self.key(x).transpose(-1, -2) / 2, dim=-1)
        return torch.cat([F.gelu(self.norm(scores @ self.value(x))), x[:, 1:]], 1).sum(dim=1, keepdim=True)


MODELS = {"convolutional": (Convolutional, (2, 3, 6, 6)), "attention": (Attention, (2, 3, 4))}


def make(name):
    torch.manual_seed(0)
    cls, shape = MODELS[name]
    return cls().eval(), torch.randn(shape)


def reloaded(obj):
    return graphpickle.loads(graphpickle.dumps(obj))


def capture(importer, model, x):
    return fx.symbolic_trace(model) if importer == "fx" else torch.export.export(model, (x,))


def to_relax(captured, *inputs, **options):
    with torch.no_grad():
        if isinstance(captured, fx.GraphModule):
            return frontend.from_fx(captured, [(tuple(x.shape), "float32") for x in inputs], **options)
        return frontend.from_exported_program(captured, **options)


def imported_alike(captured, *inputs, **options):
    """What TVM makes of the reloaded graph, once that is seen to equal what it makes of the original."""
    module = to_relax(reloaded(captured), *inputs, **options)
    tvm.ir.assert_structural_equal(module, to_relax(captured, *inputs, **options))
    return module


def run(module, *inputs):
    # Without this pass TVM's batch norm uses the statistics of the batch.
    executable = tvm.compile(relax.transform.DecomposeOpsForInference()(module), target="llvm")
    arguments = [tvm.runtime.tensor(x.detach().numpy()) if isinstance(x, torch.Tensor) else x for x in inputs]
    result = relax.VirtualMachine(executable, tvm.cpu())["main"](*arguments)
    return [torch.from_numpy(x.numpy()) for x in ([result] if hasattr(result, "numpy") else result)]


@pytest.mark.parametrize("importer", ["fx", "export"])
@pytest.mark.parametrize("name", MODELS)
def test_a_reloaded_graph_builds_and_runs(name, importer):
    model, x = make(name)
    module = imported_alike(capture(importer, model, x), x)
    torch.testing.assert_close(run(module, x), [model(x)], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("importer", ["fx", "export"])
def test_parameters_as_inputs(importer):
    model, x = make("attention")
    module = imported_alike(capture(importer, model, x), x, keep_params_as_input=True)
    module, parameters = relax.frontend.detach_params(module)
    torch.testing.assert_close(run(module, x, *parameters["main"]), [model(x)], rtol=1e-4, atol=1e-5)


def test_parameters_come_sorted_by_name_in_every_process(tmp_path):
    model, _ = make("attention")
    graphpickle.dump(fx.symbolic_trace(model), tmp_path / "model.gpk")
    code = """
        import json, sys, graphpickle
        from tvm.relax.frontend import detach_params
        from tvm.relax.frontend.torch import from_fx

        module = from_fx(graphpickle.load(sys.argv[1]), [((2, 3, 4), "float32")], keep_params_as_input=True)
        print(json.dumps([parameter.numpy().tolist() for parameter in detach_params(module)[1]["main"]]))
    """
    expected = [parameter.tolist() for _, parameter in sorted(model.named_parameters())]
    assert expected != [parameter.tolist() for parameter in model.parameters()]
    for seed in ("1", "2"):
        printed = run_python(code, tmp_path / "model.gpk", env={"PYTHONHASHSEED": seed})
        assert json.loads(printed.splitlines()[-1]) == expected


def test_a_normalized_dynamo_capture():
    def function(x, weight):
        return F.gelu(F.linear(F.pad(x, (1, 0)), weight))

    gm, args = via_dynamo(function, torch.randn(2, 3), torch.randn(5, 4))
    module = imported_alike(graphpickle.normalize(gm), *args)
    torch.testing.assert_close(run(module, *args), [function(*args)], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_decomposed_max_pool(rank):
    pool = getattr(nn, f"MaxPool{rank}d")(3, stride=2, padding=1)
    x = torch.randn(1, 2, *[5] * rank)
    program = torch.export.export(pool, (x,)).run_decompositions()
    assert any("_with_indices" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(run(imported_alike(program, x), x), [pool(x)], rtol=0, atol=0)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_max_pool_indices_are_true_after_reloading(rank):
    pool = Holder(lambda m, x: m.pool(x), pool=getattr(nn, f"MaxPool{rank}d")(2, return_indices=True))
    x = torch.randn(1, 2, *[4] * rank)
    program = torch.export.export(pool, (x,)).run_decompositions()
    values, indices = pool(x)
    assert indices.any()
    torch.testing.assert_close(pytree.tree_leaves(reloaded(program).module()(x)), [values, indices], rtol=0, atol=0)
    # TVM does not compute the indices, so only its values are compared.
    torch.testing.assert_close(run(imported_alike(program, x), x)[0], values, rtol=0, atol=0)
