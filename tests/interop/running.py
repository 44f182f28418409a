"""Running generated source, and comparing what two modules do."""

import torch
import torch.utils._pytree as pytree

from graphpickle import to_source
from tests.inputs.hard_graphs import copy_inputs


def instantiate(source, state_dict, *arguments):
    namespace = {"__name__": "generated"}
    exec(compile(source, "generated.py", "exec"), namespace)
    module = namespace["GraphModule"](*arguments)
    module.load_state_dict(state_dict)
    return module


def behaviour(module, args):
    """The outputs' structure, and every value that a call yields or changes, gradients included."""
    args = copy_inputs(args)
    torch.manual_seed(1)
    outputs, structure = pytree.tree_flatten(module(*args))
    learned = dict(sorted(module.named_parameters()))
    sources = [x for x in (*pytree.tree_leaves(args), *learned.values()) if getattr(x, "requires_grad", False)]
    losses = [x.sum() for x in outputs if getattr(x, "requires_grad", False)]
    gradients = torch.autograd.grad(losses, sources, allow_unused=True) if losses and sources else ()
    return str(structure), {"outputs": outputs, "inputs": pytree.tree_leaves(args), "gradients": gradients}


def assert_same_behaviour(actual, expected, args, tolerance=0):
    (structure, values), (expected_structure, expected_values) = behaviour(actual, args), behaviour(expected, args)
    assert structure == expected_structure
    torch.testing.assert_close(values, expected_values, rtol=tolerance, atol=tolerance, equal_nan=True)


def checked_source(gm, *args):
    """The source of a module, once it has been seen to behave like the module."""
    source = to_source(gm)
    assert_same_behaviour(instantiate(source, gm.state_dict()), gm, args)
    return source
