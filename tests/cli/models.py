"""Small models for the tests of the command line."""

import dataclasses

import torch
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp

HOSTILE = "\x1b]0;title\x07\x1b[2J[bold red]x[/]\u202e\r\n<script>&amp;\\N:smile:"


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.head = nn.Linear(4, 10)
        self.head.weight = self.embed.weight
        self.turned = nn.Parameter(torch.randn(4, 4).t())
        self.register_buffer("scale", torch.tensor([1.5, 2.5, 3.5, 4.5]), persistent=False)

    def forward(self, ids):
        return self.head(self.embed(ids) @ self.turned * self.scale)


IDS = torch.tensor([[1, 2, 3], [4, 5, 6]])


def tied(seed=0):
    torch.manual_seed(seed)
    gm = fx.symbolic_trace(Tied())
    gm.register_buffer("scale", gm.scale, persistent=False)  # tracing forgets that in torch 2.11
    return gm


def mlp(seed=0, width=8):
    torch.manual_seed(seed)
    gm = fx.symbolic_trace(nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 2)))
    ShapeProp(gm).propagate(torch.ones(3, 4))
    return gm


def double(x):
    return x * 2


def calling_double():
    graph = fx.Graph()
    graph.output(graph.call_function(double, (graph.placeholder("x"),)))
    return fx.GraphModule(nn.Module(), graph)


@dataclasses.dataclass
class Note:
    text: str


def annotated(text="a"):
    """Its metadata needs trust, and its structure does not."""
    gm = mlp()
    next(iter(gm.graph.nodes)).meta["note"] = Note(text)
    return gm


def hostile():
    graph = fx.Graph()
    node = graph.call_function(torch.relu, (graph.placeholder("x"),))
    node.meta["nn_module_stack"] = {"key": (HOSTILE, HOSTILE)}
    node.meta["val"] = HOSTILE
    graph.output((node, HOSTILE))
    return {HOSTILE: fx.GraphModule(nn.Module(), graph)}
