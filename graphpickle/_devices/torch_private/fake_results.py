"""The fake tensors of new nodes. They are worked out on the CPU, since fake operators of an absent device may fail."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import fx
from torch.fx.node import Argument
from torch.fx.passes.shape_prop import _extract_tensor_metadata

from graphpickle._torch import fakes, tensors

describe_tensor = _extract_tensor_metadata
_CPU = torch.device("cpu")


def fake_result(
    function: Callable[..., Argument], args: Sequence[Argument], kwargs: Mapping[str, Argument]
) -> Argument:
    """What the call returns for these fake tensors, on their device. No guard is added."""
    from torch._dispatch.python import enable_python_dispatcher

    given: list[torch.Tensor] = []

    def to_cpu(value: Argument) -> Argument:
        if not isinstance(value, torch.Tensor):
            return _CPU if isinstance(value, torch.device) else value
        if not tensors.is_fake(value):
            raise TypeError("the example is a real tensor")
        given.append(value)
        return _placed(value, _CPU)

    named = kwargs.get("device")
    args, kwargs = fx.node.map_aggregate((args, kwargs), to_cpu)
    if not given:  # arithmetic on sizes
        return function(*args, **kwargs)
    mode = tensors.fake_mode_of(given[0])
    guards = contextlib.nullcontext() if mode.shape_env is None else mode.shape_env.suppress_guards()
    with mode, guards, enable_python_dispatcher(), torch.no_grad():
        result = function(*args, **kwargs)
    device = next((tensor.device for tensor in given if tensor.device != _CPU), _CPU)
    if isinstance(named, str | int | torch.device):
        device = torch.device(named)
    return fx.node.map_aggregate(result, lambda item: _placed(item, device) if isinstance(item, torch.Tensor) else item)


def _placed(fake: torch.Tensor, device: torch.device) -> torch.Tensor:
    meta = fakes.meta_view(fake.untyped_storage(), fake.dtype, fake.shape, fake.stride(), fake.storage_offset())
    return fakes.PlainMaker(tensors.fake_mode_of(fake)).wrap(meta, device)
