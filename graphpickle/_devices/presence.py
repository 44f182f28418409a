"""Which devices this process knows, and which of them can hold real data."""

import importlib
import importlib.util

import torch

from graphpickle._devices.backends import BACKENDS, backend_of, is_accelerator
from graphpickle._devices.torch_private import plugins
from graphpickle.errors import Argument, DeviceError, InPython, Phrase

# torch.device accepts these too, but no tensor can be made on them.
_RELICS = ("mkldnn", "opengl", "opencl", "ideep")
ON_CPU, AS_FAKE = Argument("device", "cpu"), Argument("fake", True)


def register_fake_npu() -> None:
    """Make `npu` a device for fake tensors, for the rest of this process. Does nothing if torch knows an NPU.

    Raises:
        DeviceError: Another plug-in holds torch's one slot for such a device.
    """
    if is_known("npu"):
        return
    if taken := plugins.plugin_name():
        raise DeviceError(
            f"torch has one slot for a plug-in device, and {taken!r} holds it", remedy="Use another process."
        )
    plugins.register_fake_backend("npu")


def _parses(kind: str) -> bool:
    try:
        return kind not in _RELICS and bool(torch.device(kind))
    except RuntimeError:
        return False


def is_known(kind: str) -> bool:
    """Whether torch knows this type of device. Imports its plug-in, if that is installed."""
    plugin = backend_of(kind).plugin
    if not _parses(kind) and plugin and importlib.util.find_spec(plugin):
        try:
            importlib.import_module(plugin)
        except (ImportError, OSError, RuntimeError) as error:
            raise DeviceError(
                f"{plugin} is installed, but cannot be imported ({error})",
                remedy=Phrase("Repair it, or pass ", ON_CPU, "."),
            ) from error
    return _parses(kind)


def require_name(kind: str) -> None:
    if kind not in BACKENDS and not _parses(kind):
        known = ", ".join(sorted({*BACKENDS, plugins.plugin_name() or "cpu"}))
        raise DeviceError(f"{kind!r} is not a type of device", remedy=f"The known ones are {known}.")


def require_known(device: str) -> None:
    backend = backend_of(device)
    if is_known(backend.kind):
        return
    remedy = Phrase(f"Install {backend.plugin}" if backend.plugin else "Import its plug-in", ", or pass ", ON_CPU, ".")
    if backend.kind == "npu":
        register = InPython("call graphpickle.register_fake_npu() first, and ")
        remedy = Phrase(remedy, " For shapes alone, ", register, "pass ", AS_FAKE, ".")
    raise DeviceError(f"this torch does not know the device {device!r}", remedy=remedy)


def is_present(device: str) -> bool:
    if not is_accelerator(device):
        return True
    kind, _, index = device.partition(":")
    module = getattr(torch, kind, None)
    if module is not None and hasattr(module, "is_available") and hasattr(module, "device_count"):
        return bool(module.is_available()) and int(index or 0) < module.device_count()
    return holds(device, torch.uint8)


def require_present(device: str) -> None:
    require_known(device)
    if not is_present(device):
        raise DeviceError(
            f"tensor data is to be placed on {device}, and this machine has no such device",
            remedy=Phrase("Pass ", ON_CPU, " to run it here, or ", AS_FAKE, " for shapes alone."),
        )


def holds(device: str, dtype: torch.dtype) -> bool:
    try:
        return torch.empty(1, dtype=dtype, device="cpu").to(device).dtype == dtype
    except (RuntimeError, TypeError, ImportError, AssertionError):
        return False


def lacks_dtype(device: str, dtype: str, *, fake: bool) -> bool:
    backend = backend_of(device)
    if dtype in backend.lacking_dtypes:
        return True
    found = vars(torch).get(dtype)
    if fake or backend.is_complete or not isinstance(found, torch.dtype):
        return False
    return is_present(device) and not holds(device, found)


def current_index(kind: str) -> int:
    """Asking a backend that has not started would start it, and it would start on device 0."""
    module = getattr(torch, kind, None)
    if module is None or not hasattr(module, "is_initialized") or not module.is_initialized():
        return 0
    return module.current_device()


def accelerator_kind() -> str:
    """The type of device that a bare index stands for."""
    accelerator = torch.accelerator.current_accelerator()
    return "cuda" if accelerator is None else accelerator.type
