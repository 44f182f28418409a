"""Public names in the code of a graph.

`F.linear` and `torch._C._nn.linear` are one object, which FX prints by its private name. No change of target can help,
so the graph's code generator is given one more step.
"""

import re
import sys
from typing import Any

import torch
from torch import fx

from graphpickle._rewrites.torch_private.bindings import find_in_torch, private_mode_switches
from graphpickle._targets.names import name_of
from graphpickle._targets.table import Name
from graphpickle._torch.codegen import set_renaming

# FX hands over one statement at a time. Only the callee at its start is matched, so no argument can be touched.
_CALLEE = re.compile(r'(\w+(?: ?: (?:"[^"]*"|[^="]*))? = )(torch(?:\.\w+)+)\(')


def print_public_names(graph: fx.Graph) -> None:
    """Make the code of `graph` show public names from its next compilation on."""
    keep_mode_switches()
    set_renaming(graph, _with_public_callee)


def keep_mode_switches() -> None:
    """Tell dead-code elimination that switching a mode is a side effect, although nothing uses the result."""
    for switch in (torch.set_grad_enabled, *private_mode_switches()):
        fx.has_side_effect(switch)


def shown_name(target: Any) -> Name | None:
    """The stable name, from the outermost package of torch that offers the object, as people would write it."""
    name = name_of(target)
    if name is None or not name.module.startswith("torch."):
        return name
    parts = name.module.split(".")
    packages = [".".join(parts[:length]) for length in range(1, len(parts))]
    offering = (package for package in packages if vars(sys.modules[package]).get(name.path) is target)
    return Name(next(offering, name.module), name.path)


def _with_public_callee(statement: str) -> str:
    match = _CALLEE.match(statement)
    callee = find_in_torch(match[2]) if match else None
    name = None if callee is None else shown_name(callee)
    if match is None or name is None or find_in_torch(str(name)) is not callee:
        return statement
    return f"{match[1]}{name}{statement[match.end(2) :]}"
