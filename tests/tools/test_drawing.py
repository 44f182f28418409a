import shutil
from typing import NamedTuple
from xml.etree import ElementTree

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp

import graphpickle
from benchmarks import workloads
from graphpickle._format.payload import read_payload
from graphpickle._format.sources import Source
from graphpickle.tools.drawing.picture import draw
from graphpickle.tools.summary.graphs import Contents
from graphpickle.tools.summary.text import printable
from tests.cli import models

pytest.importorskip("graphviz")
pytestmark = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not installed")

SVG = "{http://www.w3.org/2000/svg}"


class Picture(NamedTuple):
    boxes: list[str]
    groups: list[str]
    edges: list[tuple[str, str, str]]  # the first lines of two boxes, and the label between them


def saved_graph(value):
    data = graphpickle.dumps(value, graphpickle.Options(tensors="fake"))
    return Contents(read_payload(Source(data), graphpickle.Limits(), meta=True).tables).graphs()[0]


def picture(value, **settings):
    """What the SVG shows."""
    found = {"node": {}, "cluster": {}, "edge": {}, "graph": {}}
    for part in ElementTree.fromstring(draw(saved_graph(value), "svg", **settings)).iter(f"{SVG}g"):
        lines = [text.text.strip() for text in part.findall(f"{SVG}text")]
        found[part.get("class")][part.find(f"{SVG}title").text] = "\n".join(lines)
    titles = {name: text.partition("\n")[0] for name, text in found["node"].items()}
    edges = [(*map(titles.get, ends.split("->")), label) for ends, label in found["edge"].items()]
    return Picture(list(found["node"].values()), list(found["cluster"].values()), edges)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 4)

    def forward(self, x):
        return self.act(x + self.down(self.act(self.up(x.view(x.size(0), -1)))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(8), Block(8), Block(8), Block(6))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.blocks(x))


def traced(model, x):
    gm = fx.symbolic_trace(model)
    ShapeProp(gm).propagate(x)
    return gm


def exported(model, x):
    return torch.export.export(model, (x,))


def compiled(model, x):
    seen = []
    torch.compiler.reset()
    torch.compile(model, backend=lambda gm, _: seen.append(gm) or gm, fullgraph=True)(x)
    return seen[0]


@pytest.mark.parametrize("capture", [traced, exported, compiled])
def test_every_capture_folds_alike(capture):
    captured = capture(Net(), torch.ones(3, 4))
    shallow = picture(captured, depth=1)
    assert shallow.groups == [] and len(shallow.boxes) == 4
    assert {("blocks", "head", "[3, 4]"), ("head", "output", "[3, 2]")} < set(shallow.edges)

    middle = picture(captured, depth=2)
    assert middle.groups == ["blocks (Sequential)"]
    assert "blocks.0 to blocks.2\n3 x Block, 6 nodes each" in middle.boxes
    assert ("blocks.0 to blocks.2", "blocks.3", "[3, 4]") in middle.edges

    deep = picture(captured, depth=3)
    assert sorted(deep.groups) == ["blocks (Sequential)", "blocks.0 (Block)", "blocks.3 (Block)"]
    assert {("up", "act", "[3, 8]"), ("up", "act", "[3, 6]")} < set(deep.edges)
    assert deep.boxes.count("act\nReLU") == 4  # one box for each call, or the picture would have cycles
    assert picture(captured) == deep == picture(captured, depth=50)


def test_depth_zero_and_everything():
    program = exported(Net(), torch.ones(3, 4))
    assert sorted(picture(program, depth=0).boxes) == ["graph, 25 nodes", "output", "x"]
    assert len(picture(program, everything=True).boxes) == len(program.graph.nodes)


def test_children_are_grouped_by_their_paths_where_there_is_no_metadata():
    gm = fx.symbolic_trace(Net())
    for node in gm.graph.nodes:
        node.meta.clear()
    assert sorted(picture(gm).groups) == ["blocks", "blocks.0", "blocks.3"]


def test_a_subgraph_is_named_where_it_is_called():
    class Choosing(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (x,))

    drawn = picture(exported(Choosing(), torch.ones(2)))
    assert "higher_order.cond\nroot.true_graph_0\nroot.false_graph_0" in drawn.boxes
    assert ("aten.gt.Scalar", "higher_order.cond", "bool[]") in drawn.edges


@pytest.mark.slow
@pytest.mark.parametrize("capture", [traced, exported, compiled])
def test_resnet_50_fits_a_page(capture):
    torchvision = pytest.importorskip("torchvision")
    with torch.device("meta"):
        model, x = torchvision.models.resnet50().eval(), torch.ones(1, 3, 224, 224)
    drawn = picture(capture(model, x))
    assert len(drawn.boxes) == 17 and len(drawn.groups) == 4
    assert ("layer3.1 to layer3.5", "layer4.0", "[1, 1024, 14, 14]") in drawn.edges


def llama_program(layers):
    ids = torch.randint(0, 64, (1, 9))
    return torch.export.export(workloads.Llama(layers), (ids,), dynamic_shapes=({1: torch.export.Dim.AUTO},))


@pytest.mark.slow
@pytest.mark.parametrize("build", [workloads.llama_dynamo, llama_program])
def test_a_llama_shows_one_layer_and_folds_the_rest(build):
    pytest.importorskip("transformers")
    torch.compiler.reset()
    drawn = picture(build(3))
    assert len(drawn.boxes) <= 48 and "layers.0 (LlamaDecoderLayer)" in drawn.groups
    assert any(box.startswith("layers.1 to layers.2\n2 x LlamaDecoderLayer") for box in drawn.boxes)
    (label,) = [label for *ends, label in drawn.edges if ends == ["input_layernorm", "self_attn"]]
    assert label.startswith("[1, s") and label.endswith(", 16]")


@pytest.mark.parametrize(
    "text",
    [models.HOSTILE, "<b>x</b>", "<<i>x</i>>", 'a"]; evil [x="', "end\\", '\\"', "\\G\\l", "&#1;&x;", "\0\ud800模"],
)
def test_text_stays_text(text):
    graph = fx.Graph()
    node = graph.call_function(torch.relu, (graph.placeholder("x"),))
    other = graph.call_function(torch.relu, (node,))
    node.meta["nn_module_stack"] = {"outer": (text, ""), "inner": (text, text)}
    other.meta["nn_module_stack"] = {"outer": (text, "")}
    graph.output(other)
    drawn, shown = picture(graph), printable(text)
    assert drawn.groups == [shown]
    assert sorted(drawn.boxes) == sorted(["x", f"{shown}\n{shown}", "relu", "output"])


def test_a_graph_too_large_to_lay_out_is_refused():
    graph = saved_graph(workloads.chain(2500)[0])
    with pytest.raises(graphpickle.ConversionError, match="2,500 boxes"):
        draw(graph, "svg")
    assert draw(graph, "dot").count(b"->") > 2500
