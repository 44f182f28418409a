"""Whether Dynamo's trace depends on the order of a set, or on that of the frame's keyword arguments.

Both differ between processes that run the same program. Every use of such a container counts as depending on its
order, except the uses that are listed here. The same goes for what `id` returns, which libraries use as a
key for the length of a call, and for the index of a GPU, which differs between ranks.
"""

import enum
from collections.abc import Iterable
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.functions import BaseUserFunctionVariable

from graphpickle._compiler.introspect.origins import is_toolchain_scope

# Instructions that take a container off the stack without looking at its order. Calls are judged by their callee.
_BLIND = tuple("STORE_FAST STORE_DEREF CONTAINS_OP IS_OP POP_ TO_BOOL UNARY_NOT JUMP_ CALL DELETE_".split())
_BLIND_FOR_KEYWORDS = (*_BLIND, "DICT_MERGE", "BINARY_SUBSCR", "ROT_", "SWAP")
_BLIND_FOR_SETS = (
    *_BLIND_FOR_KEYWORDS,
    *"STORE_ATTR STORE_GLOBAL COMPARE_OP BUILD_ RETURN_ SET_ LIST_APPEND MAP_ADD YIELD_VALUE MAKE_FUNCTION".split(),
    *(f"{form}_{operator}" for form in ("BINARY", "INPLACE") for operator in ("AND", "OR", "SUBTRACT", "XOR")),
)
_BLIND_FOR_IDS = (*_BLIND, "BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_SET", "MAP_ADD", "SET_ADD", "RETURN_")
# Arguments of BINARY_OP: indexing, from Python 3.14, and `& | - ^` with their forms in place.
_SUBSCRIPT = 26
_SET_OPERATORS = (1, 7, 10, 12, 14, 20, 23, 25)
_BLIND_DICT_METHODS = frozenset({"get", "pop", "setdefault", "copy"})
_ORDERED_SET_METHODS = frozenset({"pop", "__iter__", "__repr__", "__str__", "__reduce__"})
_BLIND_CALLEES = frozenset({"len", "isinstance", "type", "bool", "hasattr"})
_BLIND_CALLEES_FOR_SETS = _BLIND_CALLEES | frozenset(
    "set frozenset sorted min max any all getattr setattr add append get setdefault pop update union intersection "
    "difference symmetric_difference intersection_update difference_update issubset issuperset isdisjoint".split()
)
_BLIND_CALLEES_FOR_IDS = _BLIND_CALLEES | frozenset(
    "get pop setdefault add append discard remove update dict set reset".split()
)
_INLINED = (
    BaseUserFunctionVariable,
    variables.WrapperUserFunctionVariable,
    variables.NNModuleVariable,
    variables.UnspecializedNNModuleVariable,
)


class Order(enum.Enum):
    """What the order of a container follows."""

    HASH_SEED = enum.auto()
    ADDRESSES = enum.auto()
    KEYWORDS = enum.auto()
    IDS = enum.auto()
    """No order, but the very number that `id` or `hash` has returned."""


_BLIND_CALLEES_BY_ORDER = {Order.KEYWORDS: _BLIND_CALLEES, Order.IDS: _BLIND_CALLEES_FOR_IDS}


class OrderWatch:
    def __init__(self, keywords: frozenset[str]) -> None:
        self.used: set[Order] = set()
        self.uses_device_index = False
        self.lists_names = False
        """Whether the trace listed or counted the attributes of something, for which Dynamo leaves no guard."""
        self.ids: set[int] = set()
        """What `id` has returned to code outside the toolchain."""
        self._keywords = keywords
        self._calls: list[set[Order]] = []
        self._instruction: object = None
        self._pops, self._is_slicing = 0, False

    def consumes(self, translator: Any, tracker: object) -> None:
        """The current instruction has taken `tracker` off the stack."""
        instruction = translator.current_instruction
        self._pops = self._pops + 1 if instruction is self._instruction else 0
        self._instruction = instruction
        if instruction.argval == "index" or instruction.opname.startswith(("FORMAT_", "CONVERT_VALUE")):
            self.uses_device_index |= type(_peek(tracker)) is torch.device
        if self._is_id(tracker) and not _takes_as_key(instruction, self._pops) and not _is_exempt(translator):
            self.used.add(Order.IDS)
        if not self._pops:
            self._is_slicing = issubclass(type(tracker), variables.SliceVariable)
        order = self._order_of(tracker)
        if order is not None and not _is_exempt(translator) and not self._is_blind(order, instruction, translator):
            self.used.add(order)

    def _is_blind(self, order: Order, instruction: Any, translator: Any) -> bool:
        name, is_set = instruction.opname, order is not Order.KEYWORDS
        if name == "CALL_FUNCTION_EX":  # The first pop is `**kwargs`, if there are any. `*args` are iterated over.
            return not self._pops and (instruction.arg is None or bool(instruction.arg & 1))
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            method = instruction.argval
            return method not in _ORDERED_SET_METHODS if is_set else method in _BLIND_DICT_METHODS
        if name == "STORE_SUBSCR":  # It pops the key, the container and the value.
            return not self._is_slicing if is_set else self._pops == 1
        if name == "BINARY_OP" and is_set:
            return instruction.arg in (*_SET_OPERATORS, _SUBSCRIPT)
        if name == "BINARY_OP":
            return instruction.arg == _SUBSCRIPT and self._pops == 1
        if name == "STORE_DEREF" and not is_set:  # A nonlocal variable outlives the call.
            return instruction.argval in translator.f_code.co_cellvars
        return name.startswith(_BLIND_FOR_SETS if is_set else _BLIND_FOR_KEYWORDS)

    def starts_call(self, translator: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        """The callee is judged when the call ends: Dynamo has resolved it by then, but may have changed `args`."""
        arguments = [*args, *kwargs.values()]
        nested = [item for argument in arguments for item in _items(argument)]
        orders = {self._order_of(item) for item in (*arguments, *nested)}
        if len(self._keywords.intersection(kwargs)) > 1:
            orders.add(Order.KEYWORDS)
        if self.ids and any(map(self._holds_id, (*arguments, *nested))):
            orders.add(Order.IDS)
        if any(map(_gives_address, arguments)) and _is_programs(translator):  # as in `sorted(items, key=id)`
            self.used.add(Order.IDS)
        self._calls.append(set() if _is_exempt(translator) else {order for order in orders if order})

    def ends_call(self, translator: Any, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        orders = self._calls.pop() if self._calls else set()
        callee = _resolved(callee)
        counts_attributes = any(type(_resolved(given)).__name__ == "DunderDictVariable" for given in args)
        self.lists_names |= _name_of(callee) == "dir" or (_name_of(callee) == "len" and counts_attributes)
        if _gives_address(callee) and _is_programs(translator):
            result = _peek(translator.stack[-1]) if translator.stack else None
            if _name_of(callee) == "id" and type(result) is int:
                self.ids.add(result)
            else:
                self.used.add(Order.IDS)
        if _name_of(callee) in ("device", "str", "repr", "format", "getattr"):
            telling = int if _name_of(callee) == "device" else torch.device
            self.uses_device_index |= any(type(_peek(given)) is telling for given in (*args, *kwargs.values()))
        while orders and issubclass(type(callee), variables.FunctoolsPartialVariable):
            callee = _resolved(callee.func)
        # The instructions of an inlined callee are watched. One under `assume_constant_result` really runs.
        if orders and (not issubclass(type(callee), _INLINED) or vars(callee).get("is_constant")):
            name = None if "key" in kwargs else _name_of(callee)
            for order in orders:
                if name not in _BLIND_CALLEES_BY_ORDER.get(order, _BLIND_CALLEES_FOR_SETS):
                    self.used.add(order)

    def _is_id(self, tracker: object) -> bool:
        return bool(self.ids) and type(value := _peek(tracker)) is int and value in self.ids

    def _holds_id(self, tracker: Any) -> bool:
        tracker = _resolved(tracker)
        if issubclass(type(tracker), variables.ConstDictVariable | variables.SetVariable):
            return any(self._is_id(key.vt) for key in tracker.items)
        return self._is_id(tracker)

    def _order_of(self, tracker: Any) -> Order | None:
        """None unless this is a set whose order varies, or a dict with two or more of the keyword arguments."""
        tracker = _resolved(tracker)
        kind = type(tracker)
        if issubclass(kind, variables.LazyVariableTracker | variables.ConstantVariable):
            value = _peek(tracker)
            if type(value) is dict:
                return self._order_of_keys(value)
            return _order_of_members(list(value)) if issubclass(type(value), set | frozenset) else None
        if issubclass(kind, variables.UserDefinedSetVariable):
            return Order.ADDRESSES
        if issubclass(kind, variables.SetVariable):
            if self._holds_id(tracker) and len(tracker.items) > 1:
                return Order.ADDRESSES
            is_ordered = not issubclass(tracker.python_type(), set | frozenset)
            return None if is_ordered else _order_of_members([_peek(key.vt) for key in tracker.items])
        if issubclass(kind, variables.ConstDictVariable) and len(self._keywords) > 1:
            return self._order_of_keys(_peek(key.vt) for key in tracker.items)
        return None

    def _order_of_keys(self, keys: Iterable[object]) -> Order | None:
        count = sum(type(key) is str and key in self._keywords for key in keys)
        return Order.KEYWORDS if count > 1 else None


def _takes_as_key(instruction: Any, earlier_pops: int) -> bool:
    """Whether an instruction does no more with a value than pass it on, compare it for equality or look it up."""
    name = instruction.opname
    if name in ("STORE_SUBSCR", "BINARY_SUBSCR") or (name == "BINARY_OP" and instruction.arg == _SUBSCRIPT):
        return not earlier_pops
    return instruction.argval in ("==", "!=") if name == "COMPARE_OP" else name.startswith(_BLIND_FOR_IDS)


def _gives_address(tracker: Any) -> bool:
    value = _peek(tracker)
    function = vars(value).get("fn") if issubclass(type(value), variables.BuiltinVariable) else value
    return function is id or function is hash


def _is_programs(translator: Any) -> bool:
    """A `__hash__` only places its object in a dict or a set, whose order is judged apart."""
    return not is_toolchain_scope(translator.f_globals) and translator.f_code.co_name != "__hash__"


def _order_of_members(members: list[object]) -> Order | None:
    if len(members) < 2:
        return None
    kinds = {type(part) for member in members for part in (member if type(member) is tuple else [member])}
    if kinds <= {int, float, bool}:
        return None
    is_text = all(issubclass(kind, int | float | str | bytes | enum.Enum) for kind in kinds)
    return Order.HASH_SEED if is_text else Order.ADDRESSES


def _resolved(tracker: Any) -> Any:
    is_lazy = issubclass(type(tracker), variables.LazyVariableTracker)
    return tracker.unwrap() if is_lazy and tracker.is_realized() else tracker


def _peek(tracker: Any) -> Any:
    """A tracker's Python value, where that can be had without Dynamo's noticing. Otherwise the tracker."""
    tracker = _resolved(tracker)
    if issubclass(type(tracker), variables.LazyVariableTracker):
        return getattr(tracker._cache, "value", tracker)
    if issubclass(type(tracker), variables.TupleVariable):
        return tuple(map(_peek, tracker.items))
    return vars(tracker).get("value", tracker)


def _items(tracker: Any) -> list[Any]:
    tracker = _resolved(tracker)
    return tracker.items if issubclass(type(tracker), variables.BaseListVariable) else []


def _name_of(callee: Any) -> str | None:
    fields = vars(callee)
    function = next((fields[field] for field in ("fn", "value", "descriptor") if field in fields), None)
    named = fields.get("name") or fields.get("method_name")
    return named or getattr(function or getattr(type(callee), "_fn", None), "__name__", None)


def _is_exempt(translator: Any) -> bool:
    """Dynamo traces its own Python versions of some builtins, whose call has been judged already.

    `functional_call` iterates over sets of names, but only to fill a dict whose items it then assigns by name.
    """
    return str(translator.f_globals.get("__name__")).startswith(("torch._dynamo.polyfills", "torch.nn.utils.stateless"))
