"""The places inside torch's tracers at which a watcher learns what a trace reads."""

import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch.fx.experimental import proxy_tensor

from graphpickle.cache.keys.torch_private import state

INTERPRET = InstructionTranslatorBase.run.__code__
"""Dynamo interprets code without running it. `self` in this frame is the interpreter of one function."""
RECORD_OPERATOR = proxy_tensor.proxy_call.__code__
CALL_OPERATOR = (torch._ops.OpOverload.__call__.__code__, torch._ops.OpOverloadPacket.__call__.__code__)
QUESTIONS = re.compile(
    r"torch(\.(?!_dynamo|_inductor|fx|compiler|jit|onnx|overrides)[\w.]+)?"
    r":(_?(is|are|has|get|current)_\w+|\w+_(enabled|available|count)|version|initial_seed)"
)
"""Functions of torch that tell of its state, as `module:name`. What the compilers say of themselves is left out."""
BINDINGS = "torch._C"
"""Its functions call their module "torch"."""

_READING = frozenset({"tolist", "numpy", "data_ptr", "untyped_storage", "_to_dlpack"})
_AROUND_TENSOR_METHODS = {"torch._tensor", "torch._tensor_str", "torch.overrides", "torch.utils._device"}
_AROUND_TENSOR_METHODS |= {"torch._export.non_strict_utils", "torch.fx.experimental.proxy_tensor"}
_SUSPENDING = frozenset({"_unset_dispatch_mode", "_pop_torch_dispatch_stack"})


def hide_from_dynamo(code: CodeType, *, with_callees: bool = True) -> None:
    """Keep Dynamo from compiling this code when it runs inside a compiled region."""
    for_callees = _FrameAction.SKIP if with_callees else _FrameAction.DEFAULT
    set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, for_callees))


def interpreted(frame: FrameType) -> tuple[CodeType, dict[str, Any]]:
    """The code and the globals that a frame of `INTERPRET` starts on."""
    translator = frame.f_locals["self"]
    return translator.f_code, translator.f_globals


def is_dynamo(frame: FrameType | None) -> bool:
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen_importlib")):
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("torch._dynamo")


def depends_on_data(frame: FrameType) -> bool:
    """Whether a frame of `RECORD_OPERATOR` is for an operator that torch runs for real if its inputs are real."""
    return torch.Tag.data_dependent_output in frame.f_locals["func"].tags


def folds_constant(caller: FrameType | None) -> bool:
    return caller is not None and str(caller.f_globals.get("__name__")).startswith("torch._dynamo.variables")


def may_read_elements(module: object) -> bool:
    """Whether a module holds methods of Tensor, or a mode that passes calls on to them."""
    return module in _AROUND_TENSOR_METHODS


def reads_elements(function: Any) -> bool:
    """Whether a C function reaches the elements of a real tensor past the tracer."""
    owner = getattr(function, "__self__", None)
    return function.__name__ in _READING and type(owner) in (torch.Tensor, torch.nn.Parameter)


def suspends_tracing(names: set[str]) -> bool:
    """Whether code with these names may compute on real tensors in the middle of a trace."""
    return not names.isdisjoint({"unset_fake_temporarily", "_disable_current_modes", "no_dispatch", *_SUSPENDING})


def devices_asked_about(question: str) -> Iterator[str]:
    """The answer may be an object that also holds a serial number, so the model of each device stands for it."""
    if "device" in question.partition(":")[2] and "_count" not in question:
        for kind, (count, _) in state.accelerators().items():
            yield from (f"{kind}:{index}" for index in range(count))
