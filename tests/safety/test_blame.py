"""A sound payload is never called invalid for what went wrong around it."""

import errno

import pytest
import torch
from torch import fx, nn

import graphpickle as gp
from graphpickle._codec.graphs import metadata
from graphpickle._format import compression

ERRORS = {error.__name__: error for error in (MemoryError, RuntimeError, KeyError, TypeError, AttributeError, OSError)}


class Licence:
    def __init__(self, error):
        self.error = error

    def __setstate__(self, state):
        raise ERRORS[state["error"]]("expired")


class LicensedLayer(nn.Module):
    __setstate__ = Licence.__setstate__

    def __init__(self, error):
        super().__init__()
        self.error = error


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("kind", [Licence, LicensedLayer])
@pytest.mark.parametrize("name", ERRORS)
def test_the_error_of_a_users_class_passes_through(tmp_path, kind, name):
    gp.dump(kind(name), tmp_path / "a.gpk")
    with pytest.raises(ERRORS[name], match="expired") as raised:
        gp.load(tmp_path / "a.gpk", trusted=[kind])
    assert type(raised.value) is ERRORS[name]


def test_the_error_of_a_progress_callback_is_not_the_files(tmp_path):
    gp.dump(torch.ones(2), tmp_path / "a.gpk")
    error = OSError(errno.EIO, "the terminal is gone")
    with pytest.raises(OSError) as raised:
        gp.load(tmp_path / "a.gpk", progress=failing(error))
    assert raised.value is error


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (compression, "decompress", MemoryError()),
        (metadata.provenance, "make_source", MemoryError()),
        (torch, "sparse_coo_tensor", RuntimeError("DefaultCPUAllocator: can't allocate memory")),
    ],
)
def test_running_out_of_memory(monkeypatch, owner, name, error):
    module = fx.symbolic_trace(lambda x: -x)
    node = next(iter(module.graph.nodes))
    node.meta["from_node"] = [fx.traceback.NodeSource(node)]
    payload = gp.dumps((module, torch.eye(2).to_sparse()))
    monkeypatch.setattr(owner, name, failing(error))
    with pytest.raises(type(error)) as raised:
        gp.loads(payload)
    assert raised.value is error


def test_a_private_api_that_has_moved(monkeypatch):
    layer = nn.utils.parametrize.register_parametrization(nn.Linear(2, 2), "weight", nn.Tanh())
    payload = gp.dumps(layer)
    monkeypatch.delattr(nn.utils.parametrize, "_inject_new_class")
    with pytest.raises(gp.TorchVersionError, match=r"torch \d.*_inject_new_class.*Upgrade graphpickle"):
        gp.loads(payload)
