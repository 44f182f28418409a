"""What the paths of get_attr and call_module nodes may lead to."""

from typing import Any

import torch
from torch import fx, nn

from graphpickle._torch import modules

_MISSING = object()


def path_problem(module: nn.Module, graph: fx.Graph, harmless: set[int]) -> tuple[str, str] | None:
    """The first node whose path leads to nothing that the module declares, and why.

    `harmless` collects the id() of each value that has been looked at, so that a shared one is looked at once.
    """
    for op in ("get_attr", "call_module"):
        nodes = graph.find_nodes(op=op, sort=False)
        for path in dict.fromkeys([node.target for node in nodes]):
            found: Any = module
            for name in str(path).split("."):
                found = _member(found, name) if isinstance(found, nn.Module) else _MISSING
            if found is _MISSING:
                problem = f"the module declares no {path!r}"
            elif op == "get_attr" and not isinstance(found, torch.Tensor) and _opens_internals(found, harmless):
                problem = f"{path!r} is a {type(found).__name__}, through which a graph could run any code"
            else:
                continue
            return next(node.name for node in nodes if node.target == path), problem
    return None


def _opens_internals(value: object, seen: set[int]) -> bool:
    """Whether a listed method of the value evaluates text, or reads any attribute."""
    if id(value) in seen:  # had it done so, the search would have ended there
        return False
    seen.add(id(value))
    if isinstance(value, dict | list | tuple | set | frozenset):
        parts = (*value, *value.values()) if isinstance(value, dict) else value
        return any(_opens_internals(part, seen) for part in parts)
    return (
        type(value).__module__.startswith(modules.INTERNAL_MODULES)
        or isinstance(value, nn.ParameterDict | fx.Graph | fx.Node)
        or type(value).__name__ in ("GetAttrKey", "FakeTensorMode")
    )


def _member(module: nn.Module, name: str) -> Any:
    cls = type(module)
    if name.isdigit() or (name not in modules.GENERATED and not hasattr(cls, name)):
        return modules.member(module, name, _MISSING)
    # What a class defines is found before any child or tensor of that name.
    if name in modules.reserved_names(modules.declared_class(module)):
        return _MISSING
    found = modules.member(module, name, _MISSING)
    is_computed = found is _MISSING and (name in modules.parametrized_names(module) or _users_class_defines(cls, name))
    return None if is_computed else found


def _users_class_defines(cls: type, name: str) -> bool:
    return any(
        name in vars(base) for base in cls.__mro__ if base.__module__.partition(".")[0] not in ("torch", "builtins")
    )
