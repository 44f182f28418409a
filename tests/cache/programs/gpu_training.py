"""A training step with attention and a compiled optimizer. It prints the most memory that a step has used."""

import copy

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16, bias=False)

    def forward(self, x):
        hidden = self.project(x).sin()
        return nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True).square().mean()


def train(model, wrap):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loss, step = wrap(model), wrap(optimizer.step)
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss(X).backward()
        step()
        optimizer.zero_grad()
    return model.state_dict(), torch.cuda.max_memory_allocated() - before


X, model = torch.randn(2, 2, 32, 16, device="cuda"), Model().cuda()
expected, _ = train(copy.deepcopy(model), lambda function: function)
got, memory = train(model, torch.compile)
torch.testing.assert_close(got, expected, atol=2e-3, rtol=2e-3)
print("memory:", memory)
