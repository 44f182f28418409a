"""The ambient torch modes that would otherwise intercept a save or a load."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from graphpickle._collector import without_collector

T = TypeVar("T")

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


def run_undisturbed(work: Callable[[], T]) -> T:
    """Run a save or a load in neutral modes, with the collector paused."""
    with neutral_modes():
        return without_collector(work)
