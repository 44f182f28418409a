"""C++ objects bound through TorchScript, such as the packed weights of quantized layers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from graphpickle._torch.exotic import require_own_memory
from graphpickle._torch.pytrees import flatten
from graphpickle._torch.tensors import is_fake

_PREFIX = "__torch__."


@dataclasses.dataclass(frozen=True, eq=False)
class ScriptObjectWithoutData:
    """Stands for a packed object whose tensors are fake: it can be inspected and saved, but not run."""

    class_name: str
    state: Any


def script_object_parts(value: Any) -> tuple[str, Any]:
    """The class's name below the top level, as "torch.classes.quantized.X", and the state."""
    if isinstance(value, ScriptObjectWithoutData):
        return value.class_name, value.state
    name = value._type().qualified_name().removeprefix(_PREFIX)
    if not name.startswith("torch.classes.") or not value._has_method("__getstate__"):
        raise ValueError(f"{name} defines no way to be saved")
    return name, value.__getstate__()[0]


def make_script_object(class_name: str, state: Any) -> Any:
    leaves = flatten(state)[0]
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if any(is_fake(tensor) or tensor.is_meta for tensor in tensors) or ScriptObjectWithoutData in map(type, leaves):
        return ScriptObjectWithoutData(class_name, state)
    check = _STATE_CHECKS.get(class_name)
    if check is not None:
        if not all(isinstance(leaf, torch.Tensor | torch.ScriptObject | int | float | str | None) for leaf in leaves):
            raise ValueError(f"the state of a {class_name} is malformed")
        require_own_memory(*(tensor for tensor in tensors if tensor.dtype not in (torch.quint4x2, torch.quint2x4)))
        if not (all(tensor.device.type == "cpu" and tensor.numel() for tensor in tensors) and _passes(check, state)):
            raise ValueError(f"the state of a {class_name} is malformed, or is not on the CPU")
    made = torch.ScriptObject.__new__(torch.ScriptObject)
    made.__setstate__((state, _PREFIX + class_name))  # type: ignore[attr-defined]
    return made


# The C++ code that unpacks these states indexes and divides by their fields without checking them.


def _passes(check: Callable[[Any], bool], state: object) -> bool:
    """The checks below take a state apart as if it were sound, and call only public methods of tensors."""
    try:
        return check(state)
    except (AttributeError, TypeError):
        return False


def _is_bias(bias: Any, length: int) -> bool:
    return bias is None or (bias.dtype == torch.float32 and bias.shape == (length,))


def _is_linear_state(state: Any) -> bool:
    weight, bias = state
    return weight.dim() == 2 and weight.dtype in (torch.qint8, torch.float32) and _is_bias(bias, weight.shape[0])


def _is_convolution_state(state: Any, rank: int) -> bool:
    version, (settings, weight), (bias,) = state
    if version != "2" or settings.dtype != torch.int16 or settings.shape != (4 * rank + 3,):
        return False
    declared_rank, *numbers, groups, transposed = settings.tolist()
    strides, dilations = numbers[:rank], numbers[2 * rank : 3 * rank]
    return (
        declared_rank == rank == weight.dim() - 2
        and weight.dtype == torch.qint8
        and min(numbers) >= 0
        and min(*strides, *dilations, groups) >= 1
        and weight.shape[0] % groups == 0
        and transposed in (0, 1)
        and _is_bias(bias, weight.shape[1] * groups if transposed else weight.shape[0])
    )


def _is_embedding_state(state: Any) -> bool:
    version, (weight,), _, (bits,) = state
    return (
        version == 1
        and weight.dim() == 2
        and (weight.dtype, bits) in ((torch.quint8, 8), (torch.quint4x2, 4))
        and weight.qscheme() == torch.per_channel_affine_float_qparams
        and weight.q_per_channel_axis() == 0
        and weight.is_contiguous()
    )


def _is_cell_state(state: Any) -> bool:
    kind, tensors, _, integers, packed = state
    counts = {"quantized_dynamic": (2, 1, 2), "quantized_fp16": (0, 0, 2)}
    return counts.get(kind) == (len(tensors), len(integers), len(packed)) and all(
        isinstance(item, torch.ScriptObject) for item in packed
    )


_STATE_CHECKS = {
    "torch.classes.quantized.LinearPackedParamsBase": _is_linear_state,
    "torch.classes.quantized.Conv2dPackedParamsBase": lambda state: _is_convolution_state(state, 2),
    "torch.classes.quantized.Conv3dPackedParamsBase": lambda state: _is_convolution_state(state, 3),
    "torch.classes.quantized.EmbeddingPackedParamsBase": _is_embedding_state,
    "torch.classes.rnn.CellParamsBase": _is_cell_state,
}
