"""Which devices this process knows, and which of them can hold real data."""

import importlib
import importlib.util

import torch

from graphpickle._devices.torch_private import fake_npu as backends
from graphpickle.errors import DeviceError

_PLUGINS = {"npu": "torch_npu"}
_USUAL_TYPES = ("cpu", "cuda", "hpu", "meta", "mps", "mtia", "npu", "xla", "xpu")
# torch.device accepts these too, but no tensor can be made on them.
_RELICS = ("mkldnn", "opengl", "opencl", "ideep")
# For devices that are not here to be asked.
_LACKING_DTYPES = {"mps": ("float64", "complex128")}


def register_fake_npu() -> None:
    """Make `npu` a device for fake tensors, for the rest of this process. Does nothing if torch knows an NPU."""
    if is_known("npu"):
        return
    if taken := backends.plugin_name():
        raise DeviceError(f"torch has one slot for a plug-in device, and {taken!r} holds it. Use another process.")
    backends.register_fake_backend("npu")


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def _parses(kind: str) -> bool:
    try:
        return kind not in _RELICS and bool(torch.device(kind))
    except RuntimeError:
        return False


def is_known(kind: str) -> bool:
    """Whether torch knows this type of device. Imports its plug-in, if that is installed."""
    if not _parses(kind) and kind in _PLUGINS and importlib.util.find_spec(_PLUGINS[kind]):
        try:
            importlib.import_module(_PLUGINS[kind])
        except (ImportError, OSError, RuntimeError) as error:
            raise DeviceError(
                f'{_PLUGINS[kind]} is installed, but cannot be imported ({error}). Repair it, or pass device="cpu".'
            ) from error
    return _parses(kind)


def require_name(kind: str) -> None:
    if kind not in _USUAL_TYPES and not _parses(kind):
        known = ", ".join(sorted({*_USUAL_TYPES, backends.plugin_name() or "cpu"}))
        raise DeviceError(f"{kind!r} is not a type of device. The known ones are {known}.")


def require_known(device: str) -> None:
    kind = kind_of(device)
    if is_known(kind):
        return
    if kind not in _PLUGINS:
        raise DeviceError(f'this torch does not know the device {device!r}. Import its plug-in, or pass device="cpu".')
    raise DeviceError(
        f'this torch does not know the device {device!r}. Install {_PLUGINS[kind]}, or pass device="cpu". '
        "For shapes alone, call graphpickle.register_fake_npu() first, and pass fake=True."
    )


def is_present(device: str) -> bool:
    kind, _, index = device.partition(":")
    if kind in ("cpu", "meta"):
        return True
    backend = getattr(torch, kind, None)
    if hasattr(backend, "is_available") and hasattr(backend, "device_count"):
        return bool(backend.is_available()) and int(index or 0) < backend.device_count()  # type: ignore[union-attr]
    return holds(device, torch.uint8)


def require_present(device: str) -> None:
    require_known(device)
    if not is_present(device):
        raise DeviceError(
            f"tensor data is to be placed on {device}, and this machine has no such device. "
            'Pass device="cpu" to run it here, or fake=True for shapes alone.'
        )


def holds(device: str, dtype: torch.dtype) -> bool:
    try:
        return torch.empty(1, dtype=dtype, device="cpu").to(device).dtype == dtype
    except (RuntimeError, TypeError, ImportError, AssertionError):
        return False


def lacks_dtype(device: str, dtype: str, *, fake: bool) -> bool:
    kind = kind_of(device)
    if dtype in _LACKING_DTYPES.get(kind, ()):
        return True
    found = vars(torch).get(dtype)
    can_ask = not fake and kind not in ("cpu", "cuda", "meta") and isinstance(found, torch.dtype)
    return can_ask and is_present(device) and not holds(device, found)  # type: ignore[arg-type]


def current_index(kind: str) -> int:
    """Asking a backend that has not started would start it, and it would start on device 0."""
    backend = getattr(torch, kind, None)
    return backend.current_device() if getattr(backend, "is_initialized", bool)() else 0  # type: ignore[union-attr]


def accelerator_kind() -> str:
    """The type of device that a bare index stands for."""
    accelerator = torch.accelerator.current_accelerator()
    return "cuda" if accelerator is None else accelerator.type
