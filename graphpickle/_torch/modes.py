"""The ambient torch modes that would otherwise intercept a save or a load."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from graphpickle._collector import without_collector
from graphpickle._version import __version__
from graphpickle.errors import TorchVersionError

T = TypeVar("T")

_C: Any = torch._C

without_torch_function = torch._C.DisableTorchFunction


def active_fake_mode() -> FakeTensorMode | None:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


@contextlib.contextmanager
def neutral_modes() -> Iterator[None]:
    """No dispatch mode, no default device and no inference mode; gradients on."""
    with contextlib.ExitStack() as stack:
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if not torch.is_grad_enabled():
            stack.enter_context(torch.enable_grad())
        yield


def keeping_switches(work: Callable[[], T]) -> T:
    """Leave grad mode and `__torch_function__` as they were, whenever Ctrl-C comes.

    A context manager could not: from Python 3.14, Ctrl-C can land between an __enter__ and its block.
    """
    had_gradients, overrides = torch.is_grad_enabled(), _C._get_torch_function_state()
    try:
        return work()
    finally:
        try:
            _C._set_torch_function_state(overrides)
        finally:
            if torch.is_grad_enabled() != had_gradients:  # The caller's modes see this call, and a tracer records it.
                torch.set_grad_enabled(had_gradients)


def run_undisturbed(work: Callable[[], T]) -> T:
    """Run a save or a load in neutral modes, with the collector paused. Even Ctrl-C leaves the modes as they were."""

    def run() -> T:
        with neutral_modes():
            return without_collector(work)

    try:
        return keeping_switches(run)
    except (AttributeError, ImportError, TypeError) as error:
        if not _is_from_a_private_api(error):
            raise
        raise TorchVersionError(
            f"torch {torch.__version__} differs from what graphpickle {__version__} knows ({error!r:.300})",
            remedy="Upgrade graphpickle, or use a version of torch that it supports.",
        ) from error


def _is_from_a_private_api(error: Exception) -> bool:
    """Whether one of our adapters raised it, or torch when called by one."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    caller = [name for name in modules if name.partition(".")[0] not in ("torch", "importlib")][-1]
    return caller.startswith("graphpickle._torch.") or (caller.startswith("graphpickle.") and "torch_private" in caller)
