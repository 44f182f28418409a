"""torch's slot for a plug-in device, filled with an NPU that has no memory and no kernels."""

import torch


def plugin_name() -> str | None:
    """The name under which a plug-in has registered its device, if one has."""
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def register_fake_backend(name: str) -> None:
    from torch.utils import backend_registration

    class Absent(backend_registration._DummyBackendModule):
        def is_available(self) -> bool:
            return False

        def is_initialized(self) -> bool:
            return False

        def device_count(self) -> int:
            return 0

        def get_amp_supported_dtype(self) -> list[torch.dtype]:
            return [torch.float16, torch.bfloat16]

    backend_registration._setup_privateuseone_for_python_backend(name, Absent())
    # Without a kernel under this key, every operator inside torch.autocast would fail. With it, none is cast.
    fallbacks = torch.library.Library("_", "IMPL")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _LIBRARIES.append(fallbacks)


_LIBRARIES: list[torch.library.Library] = []  # a library's kernels last only as long as it does
