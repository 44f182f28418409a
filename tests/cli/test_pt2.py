"""A .pt2 is read under the trust rules of a payload, and only --trust-pt2 runs its code."""

import collections
import enum
import io
import json
import os
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.export import Dim
from torch.export.pt2_archive._package import package_pt2
from torch.utils import _pytree as pytree

import graphpickle
from graphpickle import differences

MARK = "__import__('os').mkdir('ran')"
X = torch.arange(24.0).reshape(6, 4)


class Varied(nn.Module):
    """Dynamic and data-dependent sizes, a guard, a subgraph, tied weights, constants and nested inputs."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.shift = nn.Linear(4, 4), nn.Linear(4, 4), torch.arange(4.0)
        self.second.weight = self.first.weight
        self.register_buffer("scale", torch.full((4,), 2.0), persistent=False)

    def forward(self, batch, *, mode):
        x = self.second(self.first(batch["x"])) * self.scale + self.shift
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).reshape(x.shape[0] // 2, 8)
        return {"rows": x.nonzero(), mode: x.clamp(max=float("inf"))}


def archived(program):
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(scope="module")
def varied():
    shapes = {"batch": {"x": {0: Dim.DYNAMIC}}, "mode": None}
    return archived(torch.export.export(Varied(), ({"x": X},), {"mode": "sum"}, dynamic_shapes=shapes))


def rewrite(archive, ending, change, name="a.pt2"):
    """`change` gets the bytes of the record whose name has this ending."""
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(name, "w") as new:
        (record,) = [entry for entry in old.namelist() if entry.endswith(ending)]
        for entry in old.namelist():
            new.writestr(entry, change(old.read(entry)) if entry == record else old.read(entry))


def edit(archive, change, ending="models/model.json"):
    def changed(data):
        document = json.loads(data)
        change(document)
        return json.dumps(document)

    rewrite(archive, ending, changed)


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


class Marker:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("flags", [(), ("--trust-pt2",)])
def test_an_ordinary_file_needs_no_flag_and_reads_as_in_torch(cli, varied, flags):
    Path("a.pt2").write_bytes(varied)
    assert cli("convert", "a.pt2", "a.gpk", *flags) == (0, "", "")
    ours, torchs = graphpickle.load("a.gpk"), torch.export.load("a.pt2")
    assert differences(ours, torchs) == []
    arguments = {"batch": {"x": X.repeat(2, 1)}, "mode": "sum"}
    assert (
        differences(ours.module()(arguments["batch"], mode="sum"), torchs.module()(arguments["batch"], mode="sum"))
        == []
    )


def test_a_pickle_runs_only_with_trust_pt2(cli, varied):
    rewrite(varied, "sample_inputs/model.pt", lambda _: pickled((({"x": X},), {"mode": Marker()})))
    for command in ("convert", "compile"):
        assert f"--trust {os.mkdir.__module__}.mkdir" in cli(command, "a.pt2", "a.gpk").err
    assert not os.path.exists("ran")
    cli("convert", "a.pt2", "a.gpk", "--trust-pt2")
    assert os.path.exists("ran")


def graph(document):
    return document["graph_module"]["graph"]


def with_size(text):
    def change(document):
        graph(document)["tensor_values"]["batch_x"]["sizes"][0]["as_expr"]["expr_str"] = text

    return change


def with_output_node(**node):
    def change(document):
        signature = document["graph_module"]["module_call_graph"][0]["signature"]
        protocol, spec = json.loads(signature["out_spec"])
        signature["out_spec"] = json.dumps((protocol, spec | node))

    return change


def renaming_input(document):
    document.update(json.loads(json.dumps(document).replace('"batch_x"', json.dumps(f"x={MARK}"))))


HOSTILE = {
    "size": (with_size(MARK), "--trust-pt2"),
    "text in a size": (with_size(f"Add({MARK!r}, Integer(1))"), "--trust-pt2"),
    "text in a float": (with_size(f"Float({MARK!r}, precision=53)"), "--trust-pt2"),
    "huge size": (with_size("Pow(Integer(9), Integer(999999999))"), "max_exponent"),
    "counted symbol": (lambda d: d["range_constraints"].update(u99999999999={"min_val": 0, "max_val": 1}), "max_nodes"),
    "guard": (lambda document: document.update(guards_code=[MARK]), "--trust-pt2"),
    "input name": (renaming_input, "no identifier"),
    "target": (lambda document: graph(document)["nodes"][0].update(target="torch.os.mkdir"), "mkdir"),
    "operator": (lambda d: graph(d)["nodes"][0].update(target="torch.ops.aten.from_file.default"), "--trust torch.ops"),
    "class": (with_output_node(type="marking.Output"), "--trust marking.Output"),
    "enum": (
        with_output_node(context='[{"__enum__": true, "fqn": "marking:E", "name": "A"}, "b"]'),
        "--trust marking.E",
    ),
    "factory": (
        with_output_node(
            type="collections.defaultdict",
            context={"default_factory_module": "marking", "default_factory_name": "f", "dict_context": ["a", "b"]},
        ),
        "--trust marking.f",
    ),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_no_text_becomes_code(cli, varied, name, monkeypatch):
    Path("marking.py").write_text(MARK)
    monkeypatch.syspath_prepend(".")
    change, expected = HOSTILE[name]
    edit(varied, change)
    assert expected in cli("convert", "a.pt2", "a.gpk").error
    assert not os.path.exists("ran")


def test_metadata_neither_runs_nor_fetches_secrets(cli, varied, monkeypatch):
    monkeypatch.setenv("FX_GRAPH_SHOW_META", "1")
    monkeypatch.setenv("SECRET", "hunter2")
    metadata = {"stack_trace": f'"""\n{MARK}\n"""', "source_fn_stack": "env,torch.os.environ._data"}
    edit(varied, lambda document: [node["metadata"].update(metadata) for node in graph(document)["nodes"]])
    assert cli("convert", "a.pt2", "a.gpk").status == 0
    assert not os.path.exists("ran")
    assert "hunter2" not in str([node.meta for node in graphpickle.load("a.gpk").graph.nodes])


def test_pickled_weights_and_damaged_records(cli, varied):
    def pickle_a_weight(config):
        config["config"]["first.bias"].update(use_pickle=True, path_name="../sample_inputs/model.pt")

    def reach_outside(config):
        config["config"]["first.bias"]["tensor_meta"]["storage_offset"] = {"as_int": 1000}

    edit(varied, reach_outside, "weights_config.json")
    assert "reaches outside" in cli("convert", "a.pt2", "a.gpk").error
    edit(varied, pickle_a_weight, "weights_config.json")
    assert "cannot read a.pt2" in cli("convert", "a.pt2", "a.gpk").error
    rewrite(varied, "models/model.json", lambda data: data[:100])
    assert "JSONDecodeError" in cli("convert", "a.pt2", "a.gpk").error


CLASSES = """
import collections, dataclasses, torch
@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    mask: torch.Tensor = None
Output = collections.namedtuple("Output", "scores count")
torch.export.register_dataclass(Batch, serialized_type_name="shapes.Batch")
torch.utils._pytree._register_namedtuple(Output, serialized_type_name="any name")
class Model(torch.nn.Module):
    def forward(self, batch):
        return Output(batch.x.reshape(batch.x.shape[0] // 2, 8), batch.x.sum())
"""


@pytest.fixture
def with_classes(monkeypatch):
    """An archive, in a process that has forgotten the module of its classes."""

    def forget():
        if module := sys.modules.pop("shapes", None):
            for cls in (module.Batch, module.Output):
                pytree._deregister_pytree_node(cls)
        pytree.treespec_loads.cache_clear()

    Path("shapes.py").write_text(CLASSES)
    monkeypatch.syspath_prepend(os.getcwd())
    import shapes

    program = torch.export.export(shapes.Model(), (shapes.Batch(X),), dynamic_shapes=([{0: Dim.DYNAMIC}],))
    torch.export.save(program, "a.pt2")
    forget()
    yield
    forget()


def test_classes_need_trust(cli, with_classes):
    assert "--trust shapes.Batch" in (error := cli("convert", "a.pt2", "a.gpk").error) and "--plain-containers" in error
    assert "shapes" not in sys.modules
    assert cli("convert", "a.pt2", "a.gpk", "--trust", "shapes", "--plain-containers") == (0, "", "")
    assert graphpickle.load("a.gpk").module()(sys.modules["shapes"].Batch(X)).scores.shape == (3, 8)


def test_classes_can_become_plain(cli, with_classes):
    assert cli("convert", "a.pt2", "a.gpk", "--plain-containers") == (0, "", "")
    assert "shapes" not in sys.modules
    module = graphpickle.load("a.gpk").module()
    assert differences(module({"x": X}), (X.reshape(3, 8), X.sum())) == []
    with pytest.raises(AssertionError, match="Guard failed"):
        module({"x": X[:5]})


class Side(enum.Enum):
    LEFT = 1


class Keyed(nn.Module):
    def forward(self, x):
        return collections.defaultdict(list, a=x + 1), {Side.LEFT: x * 2}


def test_trusted_enums_and_listed_factories(cli):
    torch.export.save(torch.export.export(Keyed(), (X,)), "a.pt2")
    assert cli("convert", "a.pt2", "a.gpk", "--trust", __name__) == (0, "", "")
    assert differences(graphpickle.load("a.gpk", trusted=[Side]).module()(X), Keyed()(X)) == []


def test_every_program_is_converted_and_written_back(cli):
    programs = {
        "model": torch.export.export(nn.Linear(4, 4), (X,)),
        "prepare": torch.export.export(nn.Linear(4, 2), (X,)),
    }
    package_pt2("a.pt2", exported_programs=programs)
    for source, target in (("a.pt2", "b.pt2"), ("b.pt2", "a.gpk")):
        assert "['model', 'prepare']" in cli("convert", source, target).err
    loaded = graphpickle.load("a.gpk")
    assert all(torch.equal(loaded[name].module()(X), program.module()(X)) for name, program in programs.items())


def test_an_aotinductor_package_is_named(cli, varied):
    with zipfile.ZipFile("a.pt2", "w") as package:
        package.writestr("a/archive_format", "pt2")
        package.writestr("a/data/aotinductor/model/kernels.so", "")
    assert "is an AOTInductor package" in cli("convert", "a.pt2", "a.gpk").error
    Path("b.pt2").write_bytes(varied)
    with zipfile.ZipFile("b.pt2", "a") as package:
        package.writestr("archive/data/aotinductor/model/kernels.so", "")
    assert "AOTInductor models ['model'] of b.pt2 are left out" in cli("convert", "b.pt2", "a.gpk").err


def test_fake_weights_do_not_become_zeros(cli):
    with FakeTensorMode():
        model, x = nn.Linear(4, 4), torch.ones(2, 4)
    torch.export.save(torch.export.export(model, (x,)), "a.pt2")
    assert cli("convert", "a.pt2", "a.gpk") == (0, "", "")
    loaded = graphpickle.load("a.gpk")
    assert isinstance(loaded.state_dict["weight"], FakeTensor) and loaded.example_inputs[0][0].shape == (2, 4)


def test_the_flat_layout_of_older_versions(cli, varied):
    program = torch.export.load(io.BytesIO(varied))
    with zipfile.ZipFile(io.BytesIO(varied)) as new:
        document = new.read("archive/models/model.json")
    for weights, is_read in ((program.state_dict, True), ({"first.bias": Marker()}, False)):
        parts = {"state_dict": weights, "constants": program.constants, "example_inputs": program.example_inputs}
        with zipfile.ZipFile("a.pt2", "w") as old:
            old.writestr("serialized_exported_program.json", document)
            for part, value in parts.items():
                old.writestr(f"serialized_{part}.pt", pickled(value))
        assert (cli("convert", "a.pt2", "a.gpk").status == 0) == is_read
    assert differences(graphpickle.load("a.gpk"), program) == [] and not os.path.exists("ran")
