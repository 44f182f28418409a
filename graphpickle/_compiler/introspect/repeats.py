"""Turns the profiling hook off for an ATen call that repeats an earlier one: most of the work of exporting a model.

A call on fake tensors of the same description runs the same code. If that ran no code of the user's the first time,
there is nothing to learn from it. Only the dispatch mode of this one trace is patched, and only while the trace lasts.
This is for Python before 3.12, whose hook is called for torch's own code too.
"""

import sys
from collections.abc import Callable, Hashable
from types import FrameType, MethodType
from typing import Any

import torch
from torch._subclasses import FakeTensor

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})


class Repeats:
    def __init__(self, hook: object, users_calls: Callable[[], int]) -> None:
        """`users_calls` counts the calls of code outside the toolchain that the profiling `hook` has seen."""
        self._hook: Any = hook
        self._users_calls = users_calls
        self._modes: list[object] = []
        self._harmless: set[Hashable] = set()

    def attend(self, frame: FrameType) -> None:
        """Patch the mode that a frame of the hook point "record operator" works for."""
        mode = frame.f_locals["proxy_mode"]
        if "__torch_dispatch__" not in vars(mode):
            self._modes.append(mode)
            mode.__torch_dispatch__ = MethodType(self._dispatch, mode)

    def leave(self) -> None:
        for mode in self._modes:
            del vars(mode)["__torch_dispatch__"]

    def _dispatch(self, mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dispatch = type(mode).__torch_dispatch__
        if sys.getprofile() is not self._hook:
            return dispatch(mode, func, types, args, kwargs)
        try:
            sys.setprofile(None)
            call = _call(func, args, kwargs)
            if call in self._harmless:
                return dispatch(mode, func, types, args, kwargs)
        finally:
            sys.setprofile(self._hook)
        before = self._users_calls()
        result = dispatch(mode, func, types, args, kwargs)
        if call is not None and self._users_calls() == before:
            self._harmless.add(call)
        return result


def _call(func: Any, args: Any, kwargs: Any) -> Hashable | None:
    if type(func) is not torch._ops.OpOverload or func.namespace != "aten":
        return None
    try:
        with torch._C.DisableTorchFunction():
            return func, _outline(args), _outline(list((kwargs or {}).items()))
    except (TypeError, RuntimeError):  # a real tensor, a subclass, an object, or a layout without strides
        return None


def _outline(value: Any) -> Hashable:
    kind = type(value)
    if kind in _PLAIN:
        return kind.__name__, value
    if kind in _SYMBOLIC:
        return value.node._expr
    if kind in (tuple, list, torch.Size):
        return tuple([_outline(item) for item in value])
    if kind is FakeTensor and value.constant is None:
        return value.dtype, value.fake_device, value.requires_grad, _outline(value.shape), _outline(value.stride())
    raise TypeError(kind)
