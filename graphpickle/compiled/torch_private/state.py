"""What a call has to know of torch's state."""

import torch

without_autocast = torch._C._DisableAutocast


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer expects to see each operator."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )
