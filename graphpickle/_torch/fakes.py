"""Making fake tensors: by torch's own route, or by stamping, which is twenty to a hundred times as fast."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from graphpickle._torch.tensors import make_subclass, set_lazy_bits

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
    return _without_elements(storage, dtype).as_strided(shape, stride, offset)


def meta_bytes(nbytes: Any) -> torch.Tensor:
    """A tensor without elements, on a new storage of this size."""
    return _without_elements(meta_storage(nbytes), torch.uint8)


def _without_elements(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=_META).set_(storage, 0, (0,), (1,))  # type: ignore[call-overload]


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


class Prototype(NamedTuple):
    """What the fake tensors of one layout, on storages of one size and device, have in common."""

    meta: torch.Tensor
    blank: torch.Tensor  # what a new storage is cloned from: meta_bytes(), or `meta` itself if that is cheap to clone
    device: torch.device


class PlainMaker:
    """Fake tensors through the constructors and operators of the mode."""

    def __init__(self, mode: Any) -> None:
        self.mode = mode
        self._holders: dict[int, torch.Tensor] = {}  # by the number of a storage: a tensor on it

    def leaves(self, prototypes: Iterable[Prototype], storages: Iterable[int]) -> list[torch.Tensor]:
        """A fake tensor like each prototype. Those with one number in `storages` share a storage."""
        made = []
        for (meta, blank, device), storage in zip(prototypes, storages, strict=True):
            if storage not in self._holders:
                self._holders[storage] = meta_bytes(blank.untyped_storage().nbytes())
            own = meta_view(
                self._holders[storage].untyped_storage(), meta.dtype, meta.shape, meta.stride(), meta.storage_offset()
            )
            set_lazy_bits(own, meta.is_conj(), meta.is_neg())
            made.append(self.wrap(own, device))
        return made

    def wrap(self, meta: torch.Tensor, device: torch.device) -> torch.Tensor:
        if isinstance(self.mode, FakeTensorMode):
            return FakeTensor(self.mode, meta, device)
        return self.mode._make_fake_tensor(meta.detach(), device)

    def view(self, base: torch.Tensor, leaf: list[torch.Tensor], geometry: Any) -> torch.Tensor:
        """A tensor like the leaf whose `_base` is `base`. `geometry` is its shape, strides and offset.

        The leaf comes in a list that may be emptied, since autograd checks that it holds the only reference.
        """
        (meta,) = leaf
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
    """Makes shallow copies of prototypes, and of a template's __dict__. Neither takes any symbolic arithmetic."""

    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__(mode)
        self._templates: dict[torch.device, dict[str, Any]] = {}
        self._roots: dict[tuple[torch.device, torch.dtype], torch.Tensor] = {}
        self._handover = _Handover()
        unsafe = mode._allow_unsafe_data_ptr_access
        self._guard_data = (
            torch._C._set_warn_deprecated_on_mutable_data_ptr if unsafe else torch._C._set_throw_on_mutable_data_ptr
        )

    def leaves(self, prototypes: Iterable[Prototype], storages: Iterable[int]) -> list[torch.Tensor]:
        template: dict[str, Any] = {}
        made: list[torch.Tensor] = []
        last_device, move = None, torch._functionalize_unsafe_set  # type: ignore[attr-defined]
        holders, guard = self._holders, self._guard_data
        with torch._C._AutoDispatchBelowADInplaceOrView():  # or the copies would share a version counter
            for (meta, blank, device), storage in zip(prototypes, storages, strict=True):
                if storage in holders:
                    move(meta, holders[storage])
                else:
                    holder = holders[storage] = blank._lazy_clone()
                    guard(holder)
                    if blank is meta:
                        meta = holder
                    else:
                        move(meta, holder)
                if device is not last_device:
                    template, last_device = self._template(device), device
                fake = make_subclass(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device)
                fake.__dict__ = template.copy()
                made.append(fake)
        return made

    def _template(self, device: torch.device) -> dict[str, Any]:
        if device not in self._templates:
            self._templates[device] = vars(FakeTensor(self.mode, torch.empty(0, device=_META), device))
        return self._templates[device]

    def view(self, base: torch.Tensor, leaf: list[torch.Tensor], geometry: Any) -> torch.Tensor:
        if base.dtype != leaf[0].dtype or base.is_conj() or base.is_neg() or leaf[0].is_conj() or leaf[0].is_neg():
            return super().view(base, leaf, geometry)
        return self._handover.answer(leaf, base.as_strided, *geometry)

    def with_history(self, leaf: torch.Tensor) -> torch.Tensor:
        key = (leaf.device, leaf.dtype)
        if key not in self._roots:
            self._roots[key] = self.wrap(torch.empty((), dtype=leaf.dtype, device=_META), leaf.device).requires_grad_()
        return self._handover.answer([leaf], self._roots[key].clone)


class _Handover(TorchDispatchMode):
    """Answers an operator with a tensor made beforehand, to which autograd then attaches `_base` or `grad_fn`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def answer(self, result: list[torch.Tensor], operator: Callable[..., torch.Tensor], *args: object) -> torch.Tensor:
        self._result = result
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return operator(*args)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].fake_device if func is _DEVICE_QUERY else self._result.pop()


@functools.cache
def stamping_works() -> bool:
    """Whether this torch makes the same tensors by both routes."""
    mode, cpu = FakeTensorMode(), torch.device("cpu")

    def outcome(maker: PlainMaker) -> object:
        whole = meta_view(meta_storage(24), torch.float32, (2, 3), (3, 1), 0)
        row = meta_view(meta_storage(24), torch.float32, (3,), (1,), 3)
        forms = (whole, meta_bytes(24)), (whole, whole), (row, row)
        base, other, *leaf = maker.leaves([Prototype(*form, cpu) for form in forms], [0, 1, 0])
        view = maker.view(base, leaf, ((3,), (1,), 3))
        shared = [view.untyped_storage() is tensor.untyped_storage() for tensor in (base, other)]
        before = other._version
        torch.autograd.graph.increment_version(base)
        geometry = view.shape, view.storage_offset(), other.stride(), other.untyped_storage().nbytes()
        return type(view), vars(base), geometry, view.device, view._base is base, shared, other._version - before

    try:
        return outcome(Stamper(mode)) == outcome(PlainMaker(mode))
    except (AttributeError, TypeError, RuntimeError):
        return False
