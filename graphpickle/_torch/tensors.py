"""Telling kinds of tensor apart, and reaching their memory."""

import ctypes
import operator
import sys
from typing import Any

import torch
from torch._C import _functorch  # type: ignore[attr-defined]
from torch._subclasses.fake_tensor import FakeTensor

make_subclass = torch.Tensor._make_subclass
storage_identity = torch._C._storage_address  # type: ignore[attr-defined]
_dispatch_keys, _raw_keys = torch._C._dispatch_keys, torch._C.DispatchKeySet.raw_repr

# What FakeTensor itself keeps in __dict__: its mode, and memos of one trace.
_MEMOS = ("nonzero", "item", "unique", "unique_consecutive", "nested_int")
OWN_ATTRIBUTES = frozenset(
    {"fake_mode", "fake_device", "_fake_device", "constant", "pytype", "dispatch_keys", "real_tensor", "_debug_trace"}
    | {"_is_param", "_fake_pytype"}
    | {f"_{memo}_memo{suffix}" for memo in _MEMOS for suffix in ("", "_vc", "_epoch")}
)

PARAMETER_MARK = "_is_param"
CUSTOM_REPR = "_custom_fx_repr_fn"  # FX calls an attribute of this name when it prints a graph

# Marks for a later torch.compile, such as those of mark_dynamic. Rebuilding them would import Dynamo.
_DYNAMO_PREFIXES = ("_dynamo", "_specialize_on", "_has_dynamo")

# One view for every address: ctypes would make a new array class for each length.
_ADDRESS_SPACE = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")


def is_torchs_attribute(name: str) -> bool:
    is_size_cache = name.startswith("_") and name.endswith(("_capsule", "_capsule_len"))
    return name in OWN_ATTRIBUTES or is_size_cache or name.startswith(_DYNAMO_PREFIXES)


def dispatch_signature(tensor: torch.Tensor, attributes: dict[str, object]) -> int:
    """Equal for tensors of one class that are of the same kind, and cheaper than asking each question."""
    if attributes.get("dispatch_keys") is not None and tensor.is_mkldnn:  # a fake one has the keys of any other
        return -1
    return _raw_keys(_dispatch_keys(tensor))


def classify(tensor: torch.Tensor) -> str:
    """ "dense", or the word for what else it is."""
    if _functorch.is_batchedtensor(tensor):
        return "batched"
    if _functorch.is_gradtrackingtensor(tensor):
        return "tracked"
    if torch._is_functional_tensor(tensor) or type(tensor).__name__ == "FunctionalTensor":
        return "functional"
    if torch.nn.parameter.is_lazy(tensor):
        return "uninitialized"
    if tensor.is_nested:
        return "jagged" if tensor.layout == torch.jagged else "nested"
    if not isinstance(tensor, FakeTensor) and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return "wrapper" if hasattr(tensor, "__tensor_flatten__") else "opaque"
    if tensor.layout != torch.strided:
        return "mkldnn" if tensor.is_mkldnn else "sparse"
    if tensor.is_quantized:
        return "quantized"
    if tensor._is_zerotensor() or (not is_fake(tensor) and any(getattr(tensor, "names", ()))):
        return "named or lazily zero"
    return "dense" if type(tensor) in (torch.Tensor, torch.nn.Parameter, FakeTensor) else "cast"


def is_fake(tensor: torch.Tensor) -> bool:
    is_cpp_fake = getattr(torch._C, "_is_fake_tensor", None)
    return isinstance(tensor, FakeTensor) or bool(is_cpp_fake and is_cpp_fake(tensor))


def is_fake_class(kind: type) -> bool:
    return issubclass(kind, FakeTensor)


def fake_mode_of(tensor: torch.Tensor) -> Any:
    return tensor.fake_mode if isinstance(tensor, FakeTensor) else torch._C._maybe_get_fake_mode(tensor)  # type: ignore[attr-defined]


has_symbolic_sizes = operator.attrgetter("_has_symbolic_sizes_strides")
base_of = operator.attrgetter("_base")


def gradient_hooks(tensor: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
    """Those of register_hook, and those of register_post_accumulate_grad_hook. None if it has neither."""
    if not (tensor._backward_hooks or tensor._post_accumulate_grad_hooks):
        return None
    return tuple((tensor._backward_hooks or {}).values()), tuple((tensor._post_accumulate_grad_hooks or {}).values())


def is_parameter(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter or bool(vars(tensor).get("_is_param"))


def as_parameter(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """A plain tensor becomes a Parameter of the same memory. Any other kind is marked as one, as torch does."""
    if type(tensor) is torch.Tensor and not is_fake(tensor):
        return make_subclass(torch.nn.Parameter, tensor, requires_grad)
    tensor._is_param = True  # type: ignore[attr-defined]
    return tensor.requires_grad_(requires_grad)


def set_lazy_bits(tensor: torch.Tensor, conjugate: bool, negative: bool) -> None:
    torch._C._set_conj(tensor, conjugate)
    torch._C._set_neg(tensor, negative)


def host_memory(address: int, length: int) -> memoryview:
    """The caller keeps the owner alive. Tensor.numpy() would do, but it makes the storage unresizable for good."""
    return _ADDRESS_SPACE[address : address + length]


def is_plugin_device(device: torch.device) -> bool:
    """Whether the device comes from a plug-in such as torch_npu, whose storages may be in a private layout."""
    return device.type == torch._C._get_privateuse1_backend_name()


def unwrapped(tensor: Any) -> torch.Tensor:
    """What a tensor of functionalization, or of a finished grad transform, stands for."""
    if _functorch.is_gradtrackingtensor(tensor):
        return _functorch.get_unwrapped(tensor)
    torch._sync(tensor)  # applies what was written through its views
    return torch._from_functional_tensor(tensor)


make_functional = torch._to_functional_tensor


def batched_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, int, int]:
    return _functorch.get_unwrapped(tensor), _functorch.maybe_get_bdim(tensor), _functorch.maybe_get_level(tensor)


def make_batched(inner: torch.Tensor, dim: int, level: int) -> torch.Tensor:
    if not (0 <= dim < inner.dim() and 0 < level < 64):
        raise ValueError("a batch dimension or level is out of range")
    return _functorch._add_batch_dim(inner, dim, level)


def make_tracked(inner: torch.Tensor) -> torch.Tensor:
    """A tensor of a torch.func.grad or jvp that has finished, as Dynamo leaves in metadata."""
    level = _functorch._grad_increment_nesting()
    try:
        return _functorch._wrap_for_grad(inner, level)
    finally:
        _functorch._grad_decrement_nesting()
