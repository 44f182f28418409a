"""What tensors and symbolic numbers consist of, for comparing them. Nothing here adds a guard."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch._C import _functorch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

from graphpickle.tools.compare.torch_private import ignored

if TYPE_CHECKING:
    from sympy import Basic, Symbol
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

_JAGGED_GEOMETRY = ("_size", "_strides", "_ragged_idx", "_metadata_cache", "_lengths")
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
_PER_TENSOR = (torch.per_tensor_affine, torch.per_tensor_symmetric)
_PER_TENSOR_PARTS = ("q_scale", "q_zero_point")
_PER_CHANNEL_PARTS = ("q_per_channel_scales", "q_per_channel_zero_points", "q_per_channel_axis")


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Read tensors as they are, whatever mode the caller is in and whatever a subclass overrides."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def tensor_parts(tensor: torch.Tensor) -> dict[str, object]:
    """Everything about a tensor but its class, its attributes and its own storage. Keys are steps of a path."""
    parts = {f".{name}": getattr(tensor, name) for name in ("dtype", "layout", "device", "requires_grad", "is_nested")}
    parts |= _called(tensor, "is_conj", "is_neg")
    parts["._backward_hooks"] = list((tensor._backward_hooks or {}).values())
    parts[".grad_dtype"] = _other_grad_dtype(tensor)
    if tensor.is_nested and tensor.layout == torch.strided:
        return parts if isinstance(tensor, FakeTensor) else parts | _called(tensor.detach(), "unbind")
    parts[".shape"] = tuple(tensor.size())  # An uninitialized parameter refuses `.shape`.
    if tensor.layout in (torch.strided, torch.jagged):
        parts |= _called(tensor, "stride", "storage_offset")
    if tensor.layout == torch.sparse_coo:
        parts |= _called(tensor, "is_coalesced", "sparse_dim")
    return parts | _inner_parts(tensor)


def _other_grad_dtype(tensor: torch.Tensor) -> object:
    """Only a leaf has one, and asking a functionalized tensor would replay its views."""
    if not (isinstance(tensor, FunctionalTensor) or torch._is_functional_tensor(tensor)):
        with contextlib.suppress(RuntimeError):  # a view whose history autograd has lost
            if tensor.is_leaf and tensor.grad_dtype != tensor.dtype:
                return tensor.grad_dtype
    return "its dtype"


def _inner_parts(tensor: Any) -> dict[str, object]:
    if isinstance(tensor, FakeTensor):
        return {"._base": tensor._base}
    if torch._is_functional_tensor(tensor):
        torch._sync(tensor)
        return {".unwrapped": torch._from_functional_tensor(tensor)}
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return {
            ".unwrapped": _functorch.get_unwrapped(tensor),
            ".level": _functorch.maybe_get_level(tensor),
            ".batch_dim": _functorch.maybe_get_bdim(tensor),
        }
    if is_traceable_wrapper_subclass(tensor):
        names, context = tensor.__tensor_flatten__()
        return {f".{name}": getattr(tensor, name) for name in names} | {".__tensor_flatten__()[1]": context}
    if tensor.is_quantized:
        scaling = _PER_TENSOR_PARTS if tensor.qscheme() in _PER_TENSOR else _PER_CHANNEL_PARTS
        return _called(tensor, "qscheme", *scaling, "int_repr")
    if tensor.is_mkldnn:
        return _called(tensor.detach(), "to_dense")
    if tensor.layout in _SPARSE_PARTS:
        return _called(tensor.detach(), *_SPARSE_PARTS[tensor.layout])
    return {}


def _called(tensor: torch.Tensor, *methods: str) -> dict[str, object]:
    return {f".{method}()": getattr(tensor, method)() for method in methods}


def tensor_attributes(tensor: torch.Tensor) -> dict[str, object]:
    """The Python attributes of a tensor, less torch's caches and those that `tensor_parts` gives."""
    given: list[str] = list(tensor.__tensor_flatten__()[0]) if is_traceable_wrapper_subclass(tensor) else []
    if tensor.layout == torch.jagged:
        given += _JAGGED_GEOMETRY
    attributes = {}
    for name, value in vars(tensor).items():
        is_cache = (isinstance(tensor, FakeTensor | FunctionalTensor) or given) and ignored.is_fake_bookkeeping(name)
        if not (is_cache or ignored.is_size_cache(name) or name in given or name.startswith(ignored.DYNAMO_MARKS)):
            attributes[name] = value
    return attributes


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """One object for each storage, or None for a tensor that has no bytes of its own to share."""
    if tensor.layout != torch.strided or tensor.is_nested or _functorch.is_functorch_wrapped_tensor(tensor):
        return None
    if is_traceable_wrapper_subclass(tensor) or not torch._C._has_storage(tensor):
        return None
    storage = tensor.untyped_storage()
    size = plain_number(storage.nbytes())
    return None if type(size) is int and size == 0 else storage


def readable_storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The storage, if it holds the tensor's elements as they are."""
    storage = None if isinstance(tensor, FakeTensor) or tensor.is_quantized else storage_of(tensor)
    if storage is None or storage.device.type == "meta":
        return None
    # A wrapper subclass has a storage with no memory behind it.
    return storage if _has_memory(storage) else None


def _has_memory(storage: torch.UntypedStorage) -> bool:
    try:
        return storage.data_ptr() != 0
    except RuntimeError:
        return False


def plain_number(number: Any) -> Any:
    """The int, float or bool that a symbolic number is known to be. Anything else is returned as it is."""
    if not isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return number
    node = number.node
    if hasattr(node, "expr"):
        known = node.expr.is_Atom and not node.expr.is_Symbol
        return node.pytype(node.expr) if known else number
    if node.is_constant():
        return node.bool_() if node.is_bool() else node.int_()
    return number


def symbolic_parts(
    number: torch.SymInt | torch.SymFloat | torch.SymBool,
) -> "tuple[ShapeEnv | None, Basic | None, object]":
    """The ShapeEnv, expression and hint. The ragged size of a nested tensor has only a coefficient, given as a hint."""
    node: Any = number.node
    if node.is_nested_int() and not hasattr(node, "expr"):
        return None, None, node.nested_int_coeff()
    return node.shape_env, node.expr, node.hint


def symbol_parts(shape_env: "ShapeEnv | None", symbol: "Symbol") -> dict[str, object]:
    """What is known of one symbol."""
    parts: dict[str, object] = {".assumptions": sorted(name for name, holds in symbol.assumptions0.items() if holds)}
    if shape_env is None:
        return parts
    hints = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    hint = hints.get(symbol)
    if (coefficient := getattr(hint, "_coeff", None)) is not None:
        hint = ("ragged", coefficient)  # The rest of this hint counts the nested tensors of a process.
    return parts | {".hint": hint, ".range": shape_env.var_to_range.get(symbol)}
