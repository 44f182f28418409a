"""Public names in the code of a graph.

`F.linear` and `torch._C._nn.linear` are one object, which FX prints by its private name. No change of target can help,
so the graph's code generator is given one more step.
"""

import re
from collections.abc import Callable

import torch
from torch import fx

from graphpickle._targets.names import name_of
from graphpickle._torch.rewrite_bindings import find_in_torch

Transformer = Callable[[list[str]], list[str]]

# FX hands over one statement at a time. Only the callee at its start is matched, so no argument can be touched.
_CALLEE = re.compile(r'(\w+(?: ?: (?:"[^"]*"|[^="]*))? = )(torch(?:\.\w+)+)\(')


def print_public_names(graph: fx.Graph) -> None:
    """Make the code of `graph` show public names from its next compilation on."""
    keep_mode_switches()
    graph.on_generate_code(_after)


def keep_mode_switches() -> None:
    """Tell dead-code elimination what it knows of the private call only: switching grad mode is a side effect."""
    fx.has_side_effect(torch.set_grad_enabled)


def with_public_names(statements: list[str]) -> list[str]:
    """The step itself. It has no state, so a payload need only record that a graph has it."""
    return [_with_public_callee(statement) for statement in statements]


def _after(earlier: Transformer | None) -> Transformer:
    if earlier is None or earlier is with_public_names:
        return with_public_names
    return lambda statements: with_public_names(earlier(statements))


def _with_public_callee(statement: str) -> str:
    match = _CALLEE.match(statement)
    callee = find_in_torch(match[2]) if match else None
    name = None if callee is None else name_of(callee)
    if match is None or name is None or find_in_torch(str(name)) is not callee:
        return statement
    return f"{match[1]}{name}{statement[match.end(2) :]}"
