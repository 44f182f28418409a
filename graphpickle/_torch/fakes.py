"""Making fake tensors: by torch's own route, or by stamping, which is twenty to a hundred times as fast."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

FAKE_MODE_TYPES = (FakeTensorMode, getattr(fake_tensor, "CppFakeTensorMode", FakeTensorMode))
_META = torch.device("meta")
_FAKE_GUARD_DEVICES = 8
_DEVICE_QUERY = torch.ops.prim.device.default


def meta_storage(nbytes: Any) -> torch.UntypedStorage:
    if isinstance(nbytes, torch.SymInt):
        # torch asks whether the size is negative. Finding out would add a guard, and can take sympy minutes.
        node: Any = copy.copy(nbytes.node)
        node.ge = lambda _: nbytes.node.wrap_bool(True)
        try:
            return torch.empty((torch.SymInt(node),), dtype=torch.uint8, device=_META).untyped_storage()
        finally:
            del node.ge
    return torch.empty((nbytes,), dtype=torch.uint8, device=_META).untyped_storage()


def meta_view(storage: torch.UntypedStorage, dtype: torch.dtype, shape: Any, stride: Any, offset: Any) -> torch.Tensor:
    # set_ with the real shape would compare symbolic sizes, which is slow and adds guards. as_strided compares none.
    empty = torch.empty(0, dtype=dtype, device=_META).set_(storage, 0, (0,), (1,))  # type: ignore[call-overload]
    return empty.as_strided(shape, stride, offset)


def autograd_works_on(device: torch.device) -> bool:
    """Whether autograd can record a fake tensor of this device. Where it cannot, torch aborts the process."""
    if device.type in ("cpu", "meta"):
        return True
    try:
        torch.Event(device)  # It needs the same device guard, raises where that is missing, and starts no driver.
    except RuntimeError:
        return False
    if device.type == torch._C._get_privateuse1_backend_name() or _is_available(device.type):
        return True
    if device.type != "cuda":
        return False
    # The real guard would call the missing driver. FakeTensorMode swaps it too, but not beside a plug-in's device.
    torch._C._ensureCUDADeviceGuardSet()  # type: ignore[attr-defined]
    return (device.index or 0) < _FAKE_GUARD_DEVICES


def _is_available(device_type: str) -> bool:
    return getattr(getattr(torch, device_type, None), "is_available", bool)()


def fake_maker(mode: Any) -> "PlainMaker":
    return Stamper(mode) if isinstance(mode, FakeTensorMode) and stamping_works() else PlainMaker(mode)


class PlainMaker:
    """Fake tensors through the constructors and operators of the mode."""

    def __init__(self, mode: Any) -> None:
        self.mode = mode

    def on_new_storage(self, prototype: torch.Tensor) -> torch.Tensor:
        """A meta tensor like the prototype, with a storage of its own."""
        storage = meta_storage(prototype.untyped_storage().nbytes())
        return meta_view(storage, prototype.dtype, prototype.shape, prototype.stride(), prototype.storage_offset())

    def wrap(self, meta: torch.Tensor, device: torch.device) -> torch.Tensor:
        if isinstance(self.mode, FakeTensorMode):
            return FakeTensor(self.mode, meta, device)
        return self.mode._make_fake_tensor(meta.detach(), device)

    def view(self, base: torch.Tensor, meta: torch.Tensor, device: torch.device, geometry: Any) -> torch.Tensor:
        """A tensor like `meta` whose `_base` is `base`. `geometry` is its shape, strides and offset."""
        with self.mode:
            if base.is_conj():
                base = base.conj()
            if base.is_neg():
                base = torch._neg_view(base)
            if base.dtype.is_complex and meta.dtype == base.dtype.to_real():
                base = torch.view_as_real(base)
            elif base.dtype != meta.dtype:
                # Every dtype can view a run of no elements, and as_strided then reaches the whole storage.
                pair = base.as_strided((0, 2), (2, 1), 0)
                is_complex_of = meta.dtype.is_complex and base.dtype == meta.dtype.to_real()
                base = torch.view_as_complex(pair) if is_complex_of else base.as_strided((0,), (1,), 0).view(meta.dtype)
            view = base.as_strided(*geometry)
            view = view.conj() if meta.is_conj() else view
            return torch._neg_view(view) if meta.is_neg() else view

    def with_history(self, leaf: torch.Tensor) -> torch.Tensor:
        """The same tensor as the result of some operation that autograd recorded."""
        with self.mode:
            return torch._C._functions.DelayedError("a loaded tensor has no history", 1)(leaf.requires_grad_())  # type: ignore[attr-defined]


class Stamper(PlainMaker):
    """Copies a prototype for each storage, and a template's __dict__ for each tensor, with no symbolic arithmetic."""

    on_new_storage = staticmethod(torch._lazy_clone)  # type: ignore[assignment]

    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__(mode)
        self._templates: dict[torch.device, dict[str, Any]] = {}
        self._roots: dict[tuple[torch.device, torch.dtype], torch.Tensor] = {}
        self._handover = _Handover()
        unsafe = mode._allow_unsafe_data_ptr_access
        self._guard_data = (
            torch._C._set_warn_deprecated_on_mutable_data_ptr if unsafe else torch._C._set_throw_on_mutable_data_ptr
        )

    def wrap(self, meta: torch.Tensor, device: torch.device) -> torch.Tensor:
        template = self._templates.get(device)
        if template is None:
            template = self._templates[device] = vars(FakeTensor(self.mode, torch.empty(0, device=_META), device))
        fake = torch.Tensor._make_subclass(
            FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device
        )
        fake.__dict__ = template.copy()
        self._guard_data(fake)
        return fake

    def view(self, base: torch.Tensor, meta: torch.Tensor, device: torch.device, geometry: Any) -> torch.Tensor:
        if base.dtype != meta.dtype or base.is_conj() or base.is_neg() or meta.is_conj() or meta.is_neg():
            return super().view(base, meta, device, geometry)
        with self._handover.giving(self.wrap(meta, device)):
            return base.as_strided(*geometry)

    def with_history(self, leaf: torch.Tensor) -> torch.Tensor:
        key = (leaf.device, leaf.dtype)
        if key not in self._roots:
            self._roots[key] = self.wrap(torch.empty((), dtype=leaf.dtype, device=_META), leaf.device).requires_grad_()
        root = self._roots[key]
        with self._handover.giving(leaf):
            return root.clone()


class _Handover(TorchDispatchMode):
    """Answers an operator with a tensor made beforehand, to which autograd then attaches `_base` or `grad_fn`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextlib.contextmanager
    def giving(self, result: torch.Tensor) -> Iterator[None]:
        self._results = [result]
        del result  # autograd checks that it holds the only reference
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].fake_device if func is _DEVICE_QUERY else self._results.pop()


@functools.cache
def stamping_works() -> bool:
    """Whether this torch makes the same tensors by both routes."""
    mode, cpu = FakeTensorMode(), torch.device("cpu")

    def outcome(maker: PlainMaker) -> object:
        prototype = meta_view(meta_storage(24), torch.float32, (2, 3), (3, 1), 0)
        meta = maker.on_new_storage(prototype)
        base = maker.wrap(meta, cpu)
        view = maker.view(base, meta.t(), cpu, ((3, 2), (1, 3), 0))
        shared = [view.untyped_storage() is other.untyped_storage() for other in (base, prototype)]
        return type(view), vars(base), view.stride(), view.device, view._base is base, shared

    try:
        return outcome(Stamper(mode)) == outcome(PlainMaker(mode))
    except (AttributeError, TypeError, RuntimeError):
        return False
