"""A model behind HTTP, for uvicorn. Run as a script, it warms the cache."""

import json

import torch
from torch import nn


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x, *, scale, shift):
        return (self.linear(x).tanh() * scale + shift).sum(-1)


model = Scorer().eval()
compiled = torch.compile(model, dynamic=True, options={"cpp.dynamic_threads": True})


@torch.no_grad()
def error_for(rows):
    x, settings = torch.randn(rows, 64), {name: 2 for name in {"scale", "shift"}}  # Their order follows the hash seed.
    return (compiled(x, **settings) - model(x, **settings)).abs().max().item()


async def app(scope, receive, send):
    body = json.dumps(error_for(int(scope["path"][1:]))).encode()
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": body})


if __name__ == "__main__":
    assert error_for(5) < 1e-3
