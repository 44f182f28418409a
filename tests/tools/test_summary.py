import collections
import dataclasses
import io
import json

import pytest
import torch
from torch import fx, nn

import graphpickle
from graphpickle import Options, dumps, inspect
from tests.cli import models
from tests.inputs.hard_graphs import CASES
from tests.support.processes import run_python


def types(values):
    return [(value.name, value.role, value.type) for value in values]


def test_a_traced_module():
    data = dumps(models.mlp())
    summary = inspect(data)
    assert (summary.format_version, summary.bytes, summary.root) == (1, len(data), "GraphModule")
    assert (summary.graphpickle_version, summary.torch_version) == (graphpickle.__version__, torch.__version__)
    (graph,) = summary.graphs
    assert (graph.path, graph.nodes) == ("root", 5)
    assert [(value.dtype, value.shape) for value in graph.inputs + graph.outputs] == [
        ("float32", (3, 4)),
        ("float32", (3, 2)),
    ]
    assert [(name.rpartition(".")[2], count) for name, count in summary.operators.items()] == [
        ("Linear", 2),
        ("ReLU", 1),
    ]
    assert [dataclasses.astuple(weights) for weights in summary.weights] == [("float32", "cpu", "stored", 4, 58 * 4)]
    assert [frame.name for frame in summary.frames] == ["structure", "metadata", "tensor data"]
    assert 0 < len(data) - sum(frame.stored_bytes for frame in summary.frames) < 400
    assert "float32[3, 4]" in str(summary)
    with pytest.raises(dataclasses.FrozenInstanceError):
        summary.root = ""


def test_bytes_paths_and_files_agree(tmp_path):
    path = tmp_path / "a.gpk"
    graphpickle.dump(models.tied(), path)
    data = path.read_bytes()
    assert (
        inspect(data) == inspect(path) == inspect(str(path)) == inspect(memoryview(data)) == inspect(io.BytesIO(data))
    )
    assert "shape not recorded" in str(inspect(data))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)
        self.register_buffer("shift", torch.ones(2))

    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (self.linear(x) + self.shift,))
        return {"longer": torch.cat([y, y, y[:1]]), "count": 3}


def test_a_program_with_symbols_and_subgraphs():
    shapes = ({0: torch.export.Dim("batch", min=3, max=64)},)
    program = torch.export.export(Branching(), (torch.ones(5, 4),), dynamic_shapes=shapes)
    summary = inspect(dumps(program))
    main, *branches = summary.graphs
    symbol = main.inputs[-1].shape[0]
    assert summary.root == "ExportedProgram" and summary.symbols[symbol] == ("3", "64")
    assert [value.role for value in main.inputs] == ["parameter", "parameter", "buffer", "input"]
    assert [value.type for value in main.outputs] == [f"float32[2*{symbol} + 1, 2]", "3"]
    assert [branch.path for branch in branches] == ["root.true_graph_0", "root.false_graph_0"]
    assert summary.operators["torch.ops.aten.sin.default"] == summary.operators["torch.ops.higher_order.cond"] == 1
    assert types(inspect(dumps(program.graph_module)).graphs[0].inputs) == types(main.inputs)
    assert "2 parameters, 1 buffer" in str(summary)


def test_weights_by_dtype_device_and_kind_of_data():
    base = torch.ones(10)
    saved = [base, base[2:], torch.ones(3, dtype=torch.bfloat16), torch.ones(100, device="meta")]
    assert [dataclasses.astuple(weights) for weights in inspect(dumps(saved)).weights] == [
        ("float32", "meta", "meta", 1, 400),
        ("float32", "cpu", "stored", 2, 40),
        ("bfloat16", "cpu", "stored", 1, 6),
    ]
    for tensors, expected in (("external", {"external": 264, "stored": 16}), ("fake", {"fake": 280})):
        summary = inspect(dumps(models.tied(), Options(tensors=tensors)))
        assert {weights.data: weights.bytes for weights in summary.weights} == expected


def test_tensors_that_are_not_plain():
    quantized = torch.quantize_per_tensor(torch.ones(2, 3), 0.1, 0, torch.qint8)
    summary = inspect(dumps((quantized, torch.eye(4, dtype=torch.float64).to_sparse())))
    assert summary.root == "(qint8[2, 3], float64[4, 4])"
    assert {weights.dtype for weights in summary.weights} == {"qint8", "float64", "int64"}


def test_names_that_need_care():
    library = torch.library.Library("summary_test", "FRAGMENT")
    library.define("twice(Tensor x) -> Tensor")
    graph = fx.Graph()
    x = graph.placeholder("x")
    for target in (models.double, torch.ops.summary_test.twice.default, torch.ops.aten._shape_as_tensor.default):
        x = graph.call_function(target, (x,))
    graph.call_function(torch._C._set_grad_enabled, (True,))
    graph.output(x)
    gm = fx.GraphModule(nn.Module(), graph)
    summary = inspect(dumps(gm))
    assert list(summary.untrusted_names) == graphpickle.untrusted_names(dumps(gm)) == ["tests.cli.models.double"]
    assert summary.custom_operators == ("torch.ops.summary_test.twice.default",)
    assert summary.private_names == ("torch._C._set_grad_enabled", "torch.ops.aten._shape_as_tensor.default")
    assert list(summary.unstable_names) == graphpickle.unstable_targets(gm)
    assert len(summary.graphs) == 1 and sum(summary.operators.values()) == 4


@pytest.mark.parametrize("name", CASES)
def test_hard_graphs_are_counted_as_their_objects_are(name):
    gm, _ = CASES[name]()
    summary = inspect(dumps(gm))
    graphs = {f"root.{path}".rstrip("."): m.graph for path, m in gm.named_modules() if isinstance(m, fx.GraphModule)}
    assert {graph.path: graph.nodes for graph in summary.graphs} == {path: len(g.nodes) for path, g in graphs.items()}
    kinds = [kind for graph in graphs.values() for kind in graphpickle.node_kinds(graph)]
    functions = collections.Counter(target for op, target in kinds if op == "call_function")
    assert functions.items() <= summary.operators.items()
    assert json.loads(json.dumps(summary.to_dict())) == summary.to_dict()
    assert str(summary).replace("\n", "").isprintable()


def test_graphs_are_found_in_containers():
    inner = nn.ModuleDict({"part": models.mlp()})
    summary = inspect(dumps({"a": [1, models.mlp().graph], 2: inner, "again": inner}))
    assert [graph.path for graph in summary.graphs] == ["root['a'][1]", "root[2].part"]


def test_the_text_is_short_however_wide_the_graph():
    graph = fx.Graph()
    graph.output([graph.placeholder(f"x{index}") for index in range(3000)])
    summary = inspect(dumps(graph))
    assert len(summary.graphs[0].inputs) == 3000
    assert len(str(summary).splitlines()) < 60 and "And 2,984 more inputs." in str(summary)


def test_no_tensor_data_is_read():
    class Counting(io.BytesIO):
        count = 0

        def readinto(self, out):
            self.count += len(out)
            return super().readinto(out)

    file = Counting(dumps(torch.ones(2_000_000), Options(compress_weights=False)))
    assert inspect(file).weights[0].bytes == 8_000_000
    assert 0 < file.count < 2000


def test_torch_is_not_imported(tmp_path):
    graphpickle.dump(models.annotated(), tmp_path / "a.gpk")
    code = "import sys, graphpickle; str(graphpickle.inspect(sys.argv[1])); print('torch' in sys.modules)"
    assert run_python(code, tmp_path / "a.gpk") == "False\n"


def test_bad_input():
    with pytest.raises(graphpickle.ForeignPayloadError):
        inspect(b"nonsense")
    with pytest.raises(graphpickle.DamagedPayloadError):
        inspect(dumps(models.mlp())[:-1])
    with pytest.raises(graphpickle.LimitError):
        inspect(dumps(models.mlp()), limits={"max_nodes": 1})
    with pytest.raises(graphpickle.UsageError):
        inspect(models.mlp())
