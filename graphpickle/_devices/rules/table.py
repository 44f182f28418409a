"""The table of rules that translate an operator of one backend."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from graphpickle._devices.backends import is_at_home, kind_of
from graphpickle._devices.calls import OPERATOR_PREFIX, operator_behind, overloads_behind
from graphpickle._devices.moves import Moves, device_name
from graphpickle._devices.rules.building import DeviceRule, F
from graphpickle._devices.rules.torch_private import ascend, attention, normalization, others, recurrent
from graphpickle._devices.torch_private.operators import Overload
from graphpickle._targets.names import stable_name
from graphpickle.errors import UsageError

RULE_SETS = (ascend.RULES, attention.RULES, normalization.RULES, others.RULES, recurrent.RULES)

_BUILT_IN = {overload: rule for rules in RULE_SETS for overload, rule in rules.by_overload.items()}
_ADDED: dict[str, list[DeviceRule]] = {}  # the latest first


class FoundRule(NamedTuple):
    rule: DeviceRule
    destination: str  # the type of device that the calls go to


def device_rule(
    operator: str | Callable[..., object],
    *,
    source: str | int | torch.device | None = None,
    target: str | int | torch.device | None = None,
) -> Callable[[F], F]:
    """Register a function that stands in for an operator when a load moves a graph to another type of device.

    The function gets the operator's arguments in the order of its schema, with FX proxies for tensors. It returns the
    result, or NotImplemented to keep the node, or raises DeviceError to refuse the move.

    Args:
        operator: An overload, an operator with all its overloads, a name such as "mylib::op", or a function.
        source: Apply it only to moves from this type of device.
        target: Apply it only to moves to this type of device.

    Returns:
        A decorator, which registers the function for the rest of the process and returns it unchanged.

    Raises:
        UsageError: `operator` is none of those, or what is decorated cannot be called.
        DeviceError: `source` or `target` names no device.
    """
    if isinstance(operator, str) and "." in operator.replace("::", "."):
        name = OPERATOR_PREFIX + operator.strip().replace("::", ".").removeprefix(OPERATOR_PREFIX)
    elif callable(operator):
        name = stable_name(operator)
    else:
        raise UsageError(f"{operator!r} is not an operator", remedy='Pass torch.ops.mylib.name, or "mylib::name".')
    old, new = (None if device is None else kind_of(device_name(device)) for device in (source, target))

    def register(translate: F) -> F:
        if not callable(translate):
            raise UsageError(
                f"the rule for {name} cannot be called", remedy="Use device_rule as a decorator of a function."
            )
        _ADDED.setdefault(_key(name), []).insert(0, DeviceRule(translate, old, new))
        return translate

    return register


def _key(name: str) -> str:
    return operator_behind(name) or name


def _keys(name: str) -> list[str]:
    """A rule for an operator covers its overloads, and one for the default overload covers calls that name none."""
    key = _key(name)
    if operator_behind(name) is None:
        return [key]
    return [key, key.rpartition(".")[0] if key.count(".") == 2 else f"{key}.default"]


def built_in_rule(name: str) -> DeviceRule | None:
    return next((_BUILT_IN[key] for key in _keys(name) if key in _BUILT_IN), None)


def find_rule(name: str, moves: Moves) -> FoundRule | None:
    """The user's rules come before the built-in one."""
    rules = [rule for key in _keys(name) for rule in _ADDED.get(key, ())]
    if built_in := built_in_rule(name):
        rules.append(built_in)
    for rule in rules:
        for old, new in sorted(moves.crossings):
            if (rule.source is None or is_at_home(rule.source, old)) and rule.target in (None, new):
                return FoundRule(rule, new)
    return None


def schema_of(name: str) -> Overload | None:
    """The overload whose parameters a rule for this function gets. None if there is no telling."""
    overloads = overloads_behind(name)
    if len(overloads) == 1:
        return overloads[0]
    return next((overload for overload in overloads if str(overload).endswith(".default")), None)
