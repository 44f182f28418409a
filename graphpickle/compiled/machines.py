"""What kernels are built for, and whether that is this machine."""

import platform
import re
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

_CPU_INFO = Path("/proc/cpuinfo")
_FEATURE_LINE = re.compile(r"^(?:flags|Features|features|isa|cpu)\s*:(.*)$", re.MULTILINE)
# Timers, power, virtual machines and defences against speculation. Any other feature may be an instruction in use.
_UNUSED_FEATURE = re.compile(
    r"hypervisor|vmx|svm\w*|smx|ept\w*|vpid|vnmi|npt|lbrv|nrip_save|\w*tsc\w*|\w*apic\w*|\w*perf\w*|hwp\w*|cqm\w*"
    r"|\w*ib(rs|pb)\w*|\w*stibp|\w*ssbd|pti|md_clear|flush_l1d|arch_capabilities|invpcid\w*|cpuid\w*|\w*topo\w*"
    r"|ht|arat|ida|pln|pts|dtherm|ss|est|tm2?|acpi|monitor|pdcm|rep_good|nopl|evtstrm"
)
_PROCESSOR_FEATURES = "processor features"
_DEVICES = "devices"
_KERNEL_LAYOUT = "1"  # of a Build, as it is stored


def describe_machine(devices: Iterable[torch.device]) -> dict[str, str]:
    """All that kernels for these devices depend on."""
    names = sorted({str(device) for device in devices})
    return {
        "torch": str(torch.__version__),
        "torch commit": str(torch.version.git_version),
        "Python": str(sysconfig.get_config_var("SOABI")),
        "processor": f"{platform.system()} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        _PROCESSOR_FEATURES: " ".join(sorted(_processor_features())),
        _DEVICES: " ".join(names),
        **{f"GPU {name}": _accelerator(torch.device(name)) for name in names if name != "cpu"},
        "kernel layout": _KERNEL_LAYOUT,
    }


def misfit(built_for: Mapping[str, str], devices: Iterable[torch.device] | None) -> str | None:
    """Why such kernels cannot run here. A processor may have more features, and all else must be the same.

    Without `devices`, the program is taken to be on those that they were built for.
    """
    try:
        here = describe_machine(map(torch.device, built_for.get(_DEVICES, "").split()) if devices is None else devices)
    except RuntimeError:
        return f"they are for the devices {built_for[_DEVICES]!r:.100}, which this torch does not know"
    for name in {**here, **built_for}:
        needed, present = built_for.get(name), here.get(name)
        if name == _PROCESSOR_FEATURES and needed is not None:
            if missing := sorted(set(needed.split()) - set(here[name].split())):
                return f"this processor lacks {' '.join(missing)!r:.200}"
        elif needed != present:
            return f"they are for {name:.100} {needed!r:.100}, and here it is {present!r}"
    return None


def _processor_features() -> set[str]:
    """The compiler uses every instruction that the building processor has."""
    lines = _FEATURE_LINE.findall(_CPU_INFO.read_text()) if _CPU_INFO.exists() else []
    if not lines:
        return {platform.processor().replace(" ", "_")}
    common = set.intersection(*(set(line.split()) for line in set(lines)))  # a thread may run on any core
    return {feature for feature in common if not _UNUSED_FEATURE.fullmatch(feature)}


def _accelerator(device: torch.device) -> str:
    backend = getattr(torch, device.type, None)
    if not (hasattr(backend, "is_available") and backend.is_available()):  # type: ignore[union-attr]
        return "absent"
    if (device.index or 0) >= torch.accelerator.device_count():
        return "absent"
    queries = [getattr(backend, query, None) for query in ("get_device_name", "get_device_capability")]
    return " ".join(str(query(device)) for query in queries if query is not None)
