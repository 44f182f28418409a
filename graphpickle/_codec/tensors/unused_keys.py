"""The keys of `state_dict=` that name none of a payload's weights.

Most belong to no part of the saved graph, and are ignored. But the payload may hold such a key's value in another
form, and ignoring the key would then leave the old value in use.
"""

import fnmatch
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import torch

from graphpickle._format import schema
from graphpickle._format.schema import Operand
from graphpickle._format.tables import Tables
from graphpickle._torch.tensors import is_fake
from graphpickle.errors import Argument, Phrase, StateDictError

Read = Callable[[Collection[str]], Mapping[str, object]]
"""Gives the values of some keys, which for a checkpoint in a file is work."""

Duplicates = Mapping[str, tuple[int, object]]
"""By key: the operand of the tensor that the payload holds under that name, and the value that the caller gave."""


def is_traced_constant(key: str) -> bool:
    """Tracing turns a tensor that the code computes into a buffer of this name, which no checkpoint has."""
    return key.rpartition(".")[2].startswith("_tensor_constant")


def check_unused_keys(tables: Tables, given: Iterable[str], read: Read, ignored: Collection[str]) -> Duplicates:
    """Refuses keys that tracing may have folded. Returns those that require_same_values has to compare."""
    weights = dict(tables.externals or ())
    given = {key for key in given if isinstance(key, str)}
    unused = sorted(key for key in given - weights.keys() if not any(fnmatch.fnmatchcase(key, p) for p in ignored))
    if not unused:
        return {}
    constants = {key: op for _, row in tables.each(schema.Program) for key, op in tables.named(row.constants).items()}
    held = constants | dict(_attributes(tables, unused))
    unknown = [key for key in unused if key not in held]
    folded = [key for key in (*weights, *constants) if is_traced_constant(key) and key not in given]
    numbers = _kinds_of_traced_numbers(tables) if unknown else set()
    if not folded and "float" not in numbers:
        values = read(unknown) if numbers else {}  # a whole number comes from a tensor of whole numbers
        unknown = [key for key, value in values.items() if not (torch.is_tensor(value) and value.is_floating_point())]
    if unknown:
        where = f"the constant {folded[0]!r}" if folded else "a number in the graph"
        raise _refusal(f"that tracing may have folded into {where}", unknown)
    names = [key for key in unused if key in held]
    duplicates = read(names) if names else {}
    return {key: (operand, value) for key, value in duplicates.items() if type(operand := held[key]) is int}


def require_same_values(duplicates: Duplicates, decoded: Callable[[int], object]) -> None:
    """Older checkpoints hold buffers that a model now computes, such as rotary frequencies. Those are harmless."""
    if changed := [key for key, (operand, given) in duplicates.items() if not _is_same(decoded(operand), given)]:
        raise _refusal("under which the payload holds another value, as a constant or non-persistent buffer", changed)


def _is_same(held: object, given: object) -> bool:
    if not (isinstance(held, torch.Tensor) and isinstance(given, torch.Tensor)) or held.layout != given.layout:
        return False
    if any(is_fake(tensor) or tensor.is_meta for tensor in (held, given)):
        return False
    first, second = held.detach().to("cpu", given.dtype), given.detach().cpu()  # a checkpoint may have been cast
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())


def _refusal(what: str, keys: list[str]) -> StateDictError:
    return StateDictError(
        Phrase(Argument("state_dict"), f" has keys {what}"),
        details=map(repr, keys),
        remedy=Phrase(
            "Trace or export the model with these values loaded. If they do not matter, pass ",
            Argument("ignore_keys", keys[:3]),
            ", which takes patterns such as 'head.*'.",
        ),
    )


def _attributes(tables: Tables, keys: list[str]) -> Iterator[tuple[str, Operand]]:
    """The keys that lead from an outermost module to a non-persistent buffer or a plain tensor attribute."""
    states = {state.subject: state for _, state in tables.each(schema.ModuleState)}
    children = {module: tables.members(state, schema.CHILDREN) for module, state in states.items()}
    for root in states.keys() - {child for named in children.values() for child in named.values()}:
        for key in keys:
            *path, name = key.split(".")
            module: Operand = root
            for step in path:
                module = children[module].get(step) if isinstance(module, int) and module in states else None
            if isinstance(module, int) and (state := states.get(module)):
                operand = tables.members(state, schema.BUFFERS).get(name, tables.named(state.attributes).get(name))
                if operand is not None:
                    yield key, operand


def _kinds_of_traced_numbers(tables: Tables) -> set[str]:
    """ "float" and "int", if such are among the arguments. symbolic_trace reads a buffer's item(); export does not."""
    if any(tables.tag(call.target) == "operator" for call in tables.calls):
        return set()
    calls = [call for call in tables.calls if tables.items(call.target) != ("operator", "getitem")]
    waiting: list[Operand] = [operand for call in calls for operand in (call.args, call.kwargs)]
    seen, kinds = set(), set()
    while waiting:
        if (operand := waiting.pop()) not in seen:
            seen.add(operand)
            waiting += tables.items(operand) if tables.tag(operand) in schema.COMPOSITE_TAGS else ()
            kinds.add(type(tables.constant(operand)))
    return {name for name, types in (("float", {float}), ("int", {int, bool})) if kinds & types}
