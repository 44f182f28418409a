"""Telling from the Python frames of torch's tracers what a trace reads."""

import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from graphpickle._compiler.introspect import state

_CLASSIFYING = (
    r"torch\.utils\._pytree:(is_namedtuple_class|_get_node_type)|torch\._subclasses\.meta_utils:is_sparse_\w+"
    r"|torch\._subclasses\.fake_tensor:is_fake(_tensor)?|torch\.utils\._python_dispatch:is_traceable_wrapper_subclass"
)
"""These read no state, only their argument's type or layout. The tracers call them for every value."""
QUESTIONS = re.compile(
    rf"(?!({_CLASSIFYING})$)"
    r"torch(\.(?!_dynamo|_inductor|fx|compiler|jit|onnx|overrides)[\w.]+)?"
    r":(_?(is|are|has|get|current)_\w+|\w+_(enabled|available|count)|version|initial_seed)"
)
"""Functions that report torch's state, as `module:name`, other than those about the compilers themselves."""
BINDINGS = "torch._C"
"""The functions of this module give "torch" as their `__module__`."""
_REPORTS_STATE = re.compile(r"_(get_(?!fp32_precision)|dispatch_has_|jit_get_)\w+")

_READING = frozenset({"tolist", "numpy", "data_ptr", "untyped_storage", "_to_dlpack"})
_AROUND_TENSOR_METHODS = {"torch._tensor", "torch._tensor_str", "torch.overrides", "torch.utils._device"}
_AROUND_TENSOR_METHODS |= {"torch._export.non_strict_utils", "torch.fx.experimental.proxy_tensor"}
_SUSPENDING = frozenset({"_unset_dispatch_mode", "_pop_torch_dispatch_stack"})


def hide_from_dynamo(code: CodeType, *, with_callees: bool = True) -> None:
    """Keep Dynamo from compiling this code when it runs inside a compiled region."""
    for_callees = _FrameAction.SKIP if with_callees else _FrameAction.DEFAULT
    set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, for_callees))


def interpreted(frame: FrameType) -> tuple[CodeType, dict[str, Any]]:
    """The code and the globals that a frame of the hook point "interpret" starts on."""
    translator = frame.f_locals["self"]
    return translator.f_code, translator.f_globals


def is_dynamo(frame: FrameType | None) -> bool:
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen_importlib")):
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("torch._dynamo")


def depends_on_data(frame: FrameType) -> bool:
    """Whether the hook point "record operator" is at one that torch runs for real if its inputs are real."""
    return torch.Tag.data_dependent_output in frame.f_locals["func"].tags


def folds_constant(caller: FrameType | None) -> bool:
    """Whether Dynamo is calling a function for real, to build its result into the trace."""
    return caller is not None and str(caller.f_globals.get("__name__")).startswith("torch._dynamo.variables")


def may_read_elements(module: object) -> bool:
    """Whether a module holds methods of Tensor, or a mode that passes calls on to them."""
    return module in _AROUND_TENSOR_METHODS


def reads_elements(function: Any) -> bool:
    """Whether a C function reaches the elements of a real tensor past the tracer."""
    owner = getattr(function, "__self__", None)
    return function.__name__ in _READING and type(owner) in (torch.Tensor, torch.nn.Parameter)


def never_reads_elements(function: Any) -> bool:
    return function.__name__ not in _READING


def is_unrepeatable(function: Any) -> bool:
    """Whether a C function reports torch's state by an argument, which the profiling hook is not shown."""
    if not _REPORTS_STATE.fullmatch(function.__name__) or function.__name__ not in vars(torch._C):
        return False
    try:
        function()
    except (TypeError, RuntimeError):
        return True
    return False


def suspends_tracing(names: set[str]) -> bool:
    """Whether code with these names may compute on real tensors in the middle of a trace."""
    return not names.isdisjoint({"unset_fake_temporarily", "_disable_current_modes", "no_dispatch", *_SUSPENDING})


def devices_asked_about(question: str) -> Iterator[str]:
    """An answer about a device may hold its serial number, so the model of each device is keyed in its place."""
    if "device" in question.partition(":")[2] and "_count" not in question:
        for kind in state.accelerators():
            yield from (f"{kind}:{index}" for index in range(torch.get_device_module(kind).device_count()))
