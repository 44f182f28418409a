"""What release 0.1 `put` under graphs as keys. Its entries are in tests/frozen/cache, and are never written again.

They were made with that release first on PYTHONPATH, by `python tests/cache/stores/first_release.py FOLDER`.
"""

import sys

import torch

import graphpickle as gp

X = torch.arange(4.0)


def checkpoint(first=1.0, second=2.0):
    """Two layers of one shape, whose values are multiples of these numbers."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    with torch.no_grad():
        for layer, scale in zip(model, (first, second), strict=True):
            layer.weight.copy_(torch.arange(16.0).view(4, 4) * scale)
            layer.bias.fill_(scale)
    return torch.fx.symbolic_trace(model)


def doubled(x):
    return x * 2


def main(folder):
    cache, graph = gp.GraphCache(folder), checkpoint()
    cache.put(graph, graph)
    cache.put((graph, "lowered"), gp.normalize(graph))
    cache.put((graph, "with an input"), (graph, X))
    cache.put((graph, "state"), graph.state_dict())
    cache.put((graph, "external"), graph, gp.Options(tensors="external"))
    cache.put((graph, "note"), "no weights")
    cache.put((graph, "halved"), checkpoint().half())
    cache.put((graph, "bytes"), graph.get_parameter("0.weight").detach().numpy().tobytes())
    cache.put(torch.fx.symbolic_trace(doubled), X)


if __name__ == "__main__":
    main(sys.argv[1])
