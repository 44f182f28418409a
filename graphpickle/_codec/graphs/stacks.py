"""The stacks in node.meta, such as nn_module_stack. Nearly every node has its own copy, and most are alike."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from graphpickle._codec.encoder import Encoder
from graphpickle._format.schema import Operand

STACK_TAGS: dict[type, str] = {dict: "dict", collections.OrderedDict: "ordered_dict", list: "list"}

_NO_STACK = object()


class StackWriter:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._frames: dict[object, Operand] = {}
        self._keys: dict[object, Operand] = {}
        self._origins: dict[int, Operand] = {}  # by id(): the classes and functions in frames
        self._module_numbers: dict[str, int] = {}
        self._is_plain = False  # the last stack holds only what == compares exactly. Elsewhere it takes 1 for True.

    def column(self, stacks: Iterable[Any]) -> Iterator[Operand]:
        """Hashing the frames is slow, and neighbouring nodes mostly have one stack."""
        last: Any = _NO_STACK
        operand: Operand = None
        for stack in stacks:
            kind = type(stack)
            try:
                if kind is not type(last) or stack != last or (kind is dict and [*stack] != [*last]):
                    operand = self._stack(stack)
            except (TypeError, RuntimeError, ValueError):  # it holds something that cannot be hashed or compared
                operand, self._is_plain = self._encoder.value(stack), False
            last = stack if self._is_plain else _NO_STACK
            yield operand

    def _stack(self, stack: Any) -> Operand:
        tag = STACK_TAGS.get(type(stack))
        self._is_plain = tag is not None
        if tag is None:
            return self._encoder.value(stack)
        row: list[Operand] = [tag]
        frames, keys = self._frames, self._keys
        if tag == "list":
            for frame in stack:
                row.append(frames.get(frame) or self._frame(frame))
        else:
            for key, frame in stack.items():
                row += keys.get(key) or self._key(key), frames.get(frame) or self._frame(frame)
        return self._encoder.intern(tuple(row))

    def _frame(self, frame: Any) -> Operand:
        """A plain frame is a name with a name, a class or a function."""
        name, origin = frame if type(frame) is tuple and len(frame) == 2 else (None, None)
        if type(name) is not str or not (type(origin) is str or callable(origin)):
            self._is_plain = False
            return self._encoder.value(frame)
        if type(origin) is not str:
            if id(origin) not in self._origins:
                self._origins[id(origin)] = self._encoder.at("[1]", origin)
            origin = self._origins[id(origin)]
        operand = self._frames[frame] = self._encoder.intern(("tuple", name, origin))
        return operand

    def _key(self, key: Any) -> Operand:
        """Dynamo keys a frame by id(module), with "@1" for a second call. A small number takes the address's place."""
        if type(key) is not str:
            self._is_plain = False
            return self._encoder.value(key)
        address, at, call = key.partition("@")
        is_address = len(address) > 8 and address.isdigit()
        number = self._module_numbers.setdefault(address, len(self._module_numbers)) if is_address else None
        return self._keys.setdefault(key, f"{number}{at}{call}" if is_address else key)
