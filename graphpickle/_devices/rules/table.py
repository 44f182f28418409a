"""The table of rules that translate an operator of one backend."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from graphpickle._devices.calls import OPERATOR_PREFIX, operator_behind, overloads_behind
from graphpickle._devices.moves import UNNUMBERED, Moves, device_name
from graphpickle._devices.presence import kind_of
from graphpickle._targets.names import stable_name
from graphpickle.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])

ANY_ACCELERATOR = "accelerator"
_BUILT_IN_MODULES = ("attention", "normalization", "recurrent", "others")


class Rule(NamedTuple):
    translate: Callable[..., Any]
    source: str | None  # the types of device that it applies between; None for any
    target: str | None
    # From the same arguments as the tables have them: why this call has no faithful translation.
    objection: Callable[..., str | None] | None = None


_BUILT_IN: dict[str, Rule] = {}
_ADDED: dict[str, list[Rule]] = {}


def device_rule(operator: Any, *, source: Any = None, target: Any = None) -> Callable[[F], F]:
    """Decorates a function that stands in for `operator` when a load moves a graph to another type of device.

    `source` and `target` limit it to moves from and to one type. docs/devices.md says how to write one.
    """
    if isinstance(operator, str) and "." in operator.replace("::", "."):
        name = OPERATOR_PREFIX + operator.strip().replace("::", ".").removeprefix(OPERATOR_PREFIX)
    elif callable(operator):
        name = stable_name(operator)
    else:
        raise UsageError(f'{operator!r} is not an operator. Pass torch.ops.mylib.name, or "mylib::name".')
    kinds = [None if device is None else kind_of(device_name(device)) for device in (source, target)]

    def register(translate: F) -> F:
        if not callable(translate):
            raise UsageError(f"the rule for {name} cannot be called. Use device_rule as a decorator of a function.")
        _ADDED.setdefault(_key(name), []).insert(0, Rule(translate, *kinds))  # type: ignore[arg-type]
        return translate

    return register


def built_in(source: str | None, *names: str, objection: Callable[..., str | None] | None = None) -> Callable[[F], F]:
    """`names` are ATen's. An operator's name alone stands for its default overload."""

    def register(translate: F) -> F:
        for name in names:
            overload = name if "." in name else f"{name}.default"
            _BUILT_IN[f"aten.{overload}"] = Rule(translate, source, None, objection)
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


@functools.cache
def _import_built_in_rules() -> None:
    for module in _BUILT_IN_MODULES:
        importlib.import_module(f"{__package__}.{module}")


def built_in_rule(name: str) -> Rule | None:
    _import_built_in_rules()
    return next((_BUILT_IN[key] for key in _keys(name) if key in _BUILT_IN), None)


def is_at_home(home: str | None, kind: str) -> bool:
    return home == kind or (home == ANY_ACCELERATOR and kind not in UNNUMBERED)


def find_rule(name: str, moves: Moves) -> tuple[Rule, str] | None:
    """The rule for this function, and the type of device that its calls go to. The latest added comes first."""
    for rule in (*(rule for key in _keys(name) for rule in _ADDED.get(key, ())), built_in_rule(name)):
        for old, new in sorted(moves.crossings) if rule else ():
            if (rule.source is None or is_at_home(rule.source, old)) and rule.target in (None, new):  # type: ignore[union-attr]
                return rule, new  # type: ignore[return-value]
    return None


def schema_of(name: str) -> Any | None:
    """The overload whose parameters a rule for this function gets. None if there is no telling."""
    overloads = overloads_behind(name)
    defaults = [overload for overload in overloads if str(overload).endswith(".default")]
    return next(iter(overloads if len(overloads) == 1 else defaults), None)
