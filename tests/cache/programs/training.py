"""A training loop with graph breaks in the entry, in a child, in a loop and at a disabled function."""

import copy
import sys

import torch
from torch import nn

backend = sys.argv[1]


@torch.compiler.disable
def note(notes, value):
    notes.append(float(value.detach()))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        x = self.linear(x)
        return x.tanh() if x.abs().sum() > 0 else x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.notes = nn.ModuleList([Block(), Block()]), []

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        note(self.notes, x.sum())
        return x * 2


def loss_of(model, x):
    output = model(x + 1)
    with torch.no_grad():
        torch._dynamo.graph_break()
        scale = output.abs().max()
    return (output / scale).square().mean()


def train(model, wrap):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    loss, step = wrap(loss_of), wrap(optimizer.step)
    for size in (2, 3, 4):
        loss(model, torch.arange(size * 4.0).view(size, 4) / 10).backward()
        step()
        optimizer.zero_grad()
    return model.state_dict(), model.notes


model = Model()  # Other weights in every run.
expected = train(copy.deepcopy(model), lambda function: function)
got = train(model, lambda function: torch.compile(function, backend=backend))
torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
print("graphs traced:", torch._dynamo.utils.counters["stats"]["unique_graphs"])
