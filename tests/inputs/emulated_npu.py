"""An `npu` device whose tensors are plain torch.Tensors in host memory. It cannot be removed, so use a subprocess.

It has one device. Autocast is accepted and casts nothing. Allocating a raw storage on it crashes: move tensors instead.
"""

import contextlib
import functools

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_HOST_INDICES = {aten.index.Tensor, aten._index_put_impl_.default, aten.index_put_.default}
_TOUCH_NO_DATA = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
)
# Their generic kernels would win over the fallback.
_GENERIC = ("aten::convolution", "aten::convolution_backward", "aten::native_layer_norm")
_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)

_host_buffers = []  # never freed
_descriptions = {}  # by the address of a storage
_libraries = []  # a library's kernels last only as long as it does


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def synchronize(self, device=None):
        pass

    def device(self, index):
        return contextlib.nullcontext()


def description_of(tensor):
    """The dtype and shape in which its storage was made. Ascend keeps those with a storage, and set_ leaves them."""
    return _descriptions[tensor.untyped_storage().data_ptr()]


def _is_on_npu(value):
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def _same_memory(storage, device):
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())


def _host_alias(tensor):
    if not _is_on_npu(tensor):
        return tensor
    storage = _same_memory(tensor.untyped_storage(), torch.device("cpu"))
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _point_at(tensor, host):
    _host_buffers.append(host.untyped_storage())
    _descriptions.setdefault(host.untyped_storage().data_ptr(), (host.dtype, tuple(host.shape)))
    geometry = host.storage_offset(), host.shape, host.stride()
    storage = _same_memory(host.untyped_storage(), tensor.device)
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, storage, *geometry)
    return tensor


def _run_on_host(operator, *args, **kwargs):
    originals = {}

    def to_host(value):
        if _is_on_npu(value):
            # An empty tensor may be an out= argument, which has to be resizable.
            host = _host_alias(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype, device="cpu")
            originals[id(host)] = value, host
            return host
        if isinstance(value, torch.Tensor) and value.dim() and operator not in _TAKE_HOST_INDICES:
            raise RuntimeError(f"Expected all tensors to be on the same device ({operator})")
        return torch.device("cpu") if isinstance(value, torch.device) and value.type == "npu" else value

    def to_npu(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in originals:
            return _point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
        original, _ = originals[id(value)]
        return original if original.shape == value.shape else _point_at(original, value)

    return tree_map(to_npu, operator(*tree_map(to_host, args), **tree_map(to_host, kwargs)))


def _copy(source, destination, non_blocking=False):
    _host_alias(destination).copy_(_host_alias(source))
    return destination


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    return _point_at(tensor, torch.empty(size, dtype=tensor.dtype, device="cpu"))


def _operators_that_bypass_the_fallback():
    """Structured operators would allocate in C++, where a Python backend has no allocator."""
    for name in torch._C._dispatch_get_all_op_names():
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        is_structured = has("CPU") and has("CompositeExplicitAutogradNonFunctional")
        if name.startswith("aten::") and not has("PrivateUse1") and (is_structured or name in _GENERIC):
            base, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, base), overload or "default")


def _route_storages_through_tensors():
    def to_npu(storage):
        return torch.empty(0, dtype=torch.uint8).set_(storage).to("npu").untyped_storage()

    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda self: to_npu(self.cpu()) if self.device.type == "npu" else clone(self)
    torch.serialization.register_package(
        0, lambda storage: None, lambda storage, location: to_npu(storage) if location.startswith("npu") else None
    )


def install():
    _setup_privateuseone_for_python_backend("npu", _Backend())
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, fallbacks])
    fallbacks.fallback(_run_on_host, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator in _TOUCH_NO_DATA:
        kernels.impl(operator, functools.partial(operator.redispatch, _CPU_KEYS), "PrivateUse1")
    kernels.impl(aten._copy_from.default, _copy, "PrivateUse1")
    kernels.impl(aten.resize_.default, _resize, "PrivateUse1")
    for operator in _RANGES:
        kernels.impl(operator, functools.partial(_run_on_host, operator), "PrivateUse1")
    for operator in _operators_that_bypass_the_fallback():
        kernels.impl(operator, functools.partial(_run_on_host, operator), "PrivateUse1")
    _route_storages_through_tensors()
