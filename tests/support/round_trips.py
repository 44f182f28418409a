"""What it means for a saved object to come back the same."""

import warnings

import torch
from torch.utils import _pytree as pytree

import graphpickle as gp
from tests.inputs.hard_graphs import copy_inputs

TRUSTED = ["tests"]


def round_trip(obj, options=None, **load_arguments):
    """Load what was saved, and check that it differs in nothing, saves to the same bytes, and warns of nothing."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", gp.MetadataWarning)
        payload = gp.dumps(obj, options)
        loaded = gp.loads(payload, **load_arguments)
        assert gp.differences(obj, loaded) == []
        assert gp.dumps(loaded, options) == payload
    if isinstance(obj, torch.fx.GraphModule):
        assert loaded.code == obj.code
        assert raw_kinds(loaded) == raw_kinds(obj)
    return loaded


def raw_kinds(gm):
    return [(node.op, str(node.target)) for node in gm.graph.nodes]


def behaviour(gm, args):
    """Outputs, inputs and buffers after the call, and gradients: one object, so that their aliasing is compared too."""
    args = copy_inputs(args)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        outputs = gm(*args)
    leaves = [t for t in (*pytree.tree_leaves(args), *gm.parameters()) if torch.is_tensor(t) and t.requires_grad]
    losses = [t.real.sum() for t in pytree.tree_leaves(outputs) if torch.is_tensor(t) and t.requires_grad]
    gradients = torch.autograd.grad(sum(losses), leaves, allow_unused=True) if losses and leaves else ()
    return outputs, args, list(gm.buffers()), gradients


def assert_runs_the_same(gm, args, **load_arguments):
    loaded = round_trip(gm, **load_arguments)
    assert gp.differences(behaviour(gm, args), behaviour(loaded, args)) == []
    return loaded


def holding(**attributes):
    """A GraphModule that returns its input, and has these attributes."""
    gm = torch.fx.symbolic_trace(lambda x: x)
    for name, value in attributes.items():
        setattr(gm, name, value)
    return gm


def returning(constant):
    """A GraphModule whose output node holds this constant."""
    graph = torch.fx.Graph()
    graph.output(constant)
    return torch.fx.GraphModule({}, graph)
