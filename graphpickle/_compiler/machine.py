"""The description of a machine that kernels depend on, and whether kernels built for one machine fit this one."""

import importlib.util
import platform
import re
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

PROCESSOR_FEATURES = "processor features"
DEVICES = "devices"
TRITON = "Triton"
CUDNN_ATTENTION = "cuDNN attention"
ABSENT = "absent"

GPU_PROPERTIES = (
    "major minor multi_processor_count regs_per_multiprocessor max_threads_per_multi_processor max_threads_per_block "
    "warp_size shared_memory_per_block shared_memory_per_block_optin"
).split()
"""Those that Inductor reads. Its memory is not among them, which differs between drivers."""

_CPU_INFO = Path("/proc/cpuinfo")
_FEATURE_LINE = re.compile(r"^(?:flags|Features|features|isa|cpu)\s*:(.*)$", re.MULTILINE)
# Linux lists these features too, and no kernel uses them. Any other feature, known or not, counts.
_SYSTEM_FEATURES = {
    "defences against speculation": r"\w*ib(rs|pb)\w*|\w*stibp\w*|\w*ssb[ds]\w*|\w*spec_ctrl|pti|kaiser|md_clear"
    r"|flush_l1d|\w*_capabilities|retpoline\w*|rsb_\w+|(bhi|rrsba|srbds|tsx|gds|srso|rfds|tsa)_\w+|\w*verw\w*|s?sb|sbpb",
    "virtual machines": r"hypervisor|vmx|svm\w*|smx|ept\w*|vpid|vnmi|npt|lbrv|nrip_save|tpr_shadow|flexpriority"
    r"|vmmcall|vmcb_clean|flushbyasid|decodeassists|pausefilter|pfthreshold|(x2)?avic|v_\w+|vgif|skinit|xenpv|vme",
    "encrypted memory": r"sme_coherent|sev\w*|tme|tdx\w*|sgx\w*|pconfig|debug_swap",
    "protection and paging": r"smep|smap|umip|pku|ospke|ibt|user_shstk|\w*_lock_detect|la57|lam|fred|\w*pcid\w*|pdpe1gb"
    r"|tce|xsaves|wbnoinvd",
    "timers, interrupts and counters": r"\w*tsc\w*|\w*apic\w*|\w*perf\w*|arat|art|wdt|evtstrm|pdcm|pebs|bts|dts|dtes64"
    r"|ds_cpl|ibs|bpext|sdbg|intel_pt|\w*_lbr\w*|brs|xtpr|dca",
    "power": r"hwp\w*|hfi|ida|pln|pts|dtherm|est|epb|cpb|cppc|hw_pstate|rapl|acc_power|tm2?|acpi|monitor|mwaitx|pbe",
    "sharing of caches": r"cqm\w*|c(at|dp)_l\d|s?mba|bmec|rdt\w*",
    "the operating system": r"de|pse(36)?|msr|pae|mc[ae]|sep|mtrr|pge|pat|nx|fxsr_opt|cr8_legacy|fsgsbase|xgetbv1"
    r"|xsave\w+|erms|f[sz]r[msc]|mpx|uintr|enqcmd|serialize|waitpkg|rdp(id|ru)",
    # A compiler emits the rest only where the source asks for them by name, which Inductor's never does.
    "cryptography": r"v?aes|v?pclmulqdq|sha(_ni|[123]|512)|pmull|sm[34]|rdrand|rdseed|rng",
    "transactions and cache lines": r"rtm\w*|hle|tsxldtrk|clflush(opt)?|clwb|cldemote|clzero|movdir(i|64b)",
    "identification": r"cpuid\w*|\w*topo\w*|\w*_ppin|ht|ss|cmp_legacy|amd_dcm|nodeid_msr|osvw|rep_good|nopl",
}
# Where Linux's name for an x86 feature and torch's differ by more than underscores.
_TORCH_FEATURES = {"pni": "sse3", "fma": "fma3", "bmi1": "bmi", "abm": "lzcnt"}
_VECTOR_WIDTHS = ("DEFAULT", "AVX2", "AVX512")
_SYSTEM_FEATURE = re.compile("|".join(_SYSTEM_FEATURES.values()))


def describe_machine(devices: Iterable[torch.device] = ()) -> dict[str, str]:
    """All that kernels for these devices depend on, as text under readable names."""
    names = names_of(devices)
    gpus = {f"GPU {name}": _accelerator(torch.device(name)) for name in names.split() if name != "cpu"}
    return {
        "torch": str(torch.__version__),
        "torch commit": str(torch.version.git_version),
        "Python": str(sysconfig.get_config_var("SOABI")),
        "processor": f"{platform.system()} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        PROCESSOR_FEATURES: " ".join(sorted(processor_features())),
        DEVICES: names,
        **gpus,
        **({TRITON: triton_version()} if "cuda" in names else {}),
    }


def describe_host() -> dict[str, str]:
    """The same for all of this machine's devices, and one setting of torch's that affects only speed."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    gpus = [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())] if kind else []
    described = describe_machine([torch.device("cpu"), *gpus])
    if TRITON in described:
        described[CUDNN_ATTENTION] = "on" if torch.backends.cuda.cudnn_sdp_enabled() else "off"
    return described


def names_of(devices: Iterable[torch.device]) -> str:
    return " ".join(sorted({str(device) for device in devices}))


def triton_version() -> str:
    return importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else ABSENT


def misfit(built_for: Mapping[str, str], devices: Iterable[torch.device] | None = None) -> str | None:
    """Why kernels built for that machine cannot run here, or None if they can.

    This processor may have more features and wider vectors, and all else must be the same. Without `devices`, the
    program is taken to be on those that the kernels were built for.
    """
    try:
        here = describe_machine(map(torch.device, built_for.get(DEVICES, "").split()) if devices is None else devices)
    except RuntimeError:
        return f"they are for the devices {built_for[DEVICES]!r:.100}, which this torch does not know"
    for name in {**here, **built_for}:
        needed, present = built_for.get(name), here.get(name)
        if name == PROCESSOR_FEATURES and needed is not None:
            if missing := sorted(_instruction_sets(needed.split()) - set(here[name].split())):
                return f"this processor lacks {' '.join(missing)!r:.200}"
        elif needed != present and not (name == "processor" and needed in _narrower(here[name])):
            return f"they are for {name:.100} {needed!r:.100}, and here it is {present!r}"
    return None


def strength(described: Mapping[str, str]) -> int:
    """Of kernels that fit, those that were built for the strongest processor are the best."""
    return 1000 * len(_narrower(described["processor"])) + len(described[PROCESSOR_FEATURES].split())


def processor_features() -> set[str]:
    """Those that a kernel may use. Inductor compiles with -march=native, which allows every instruction set."""
    lines = _FEATURE_LINE.findall(_CPU_INFO.read_text()) if _CPU_INFO.exists() else []
    if not lines:
        return {platform.processor().replace(" ", "_")}
    listed = set.intersection(*(_instruction_sets(line.split()) for line in set(lines)))  # a thread may run on any core
    # Under an emulator that file describes the host. torch asks the processor itself, about the features that it knows.
    known = torch.cpu.get_capabilities() if platform.machine() == "x86_64" else {}
    denied = {name.replace("_", "") for name, is_present in known.items() if is_present is False}
    return {name for name in listed if _TORCH_FEATURES.get(name, name).replace("_", "") not in denied}


def _narrower(processor: str) -> list[str]:
    """The same system and architecture with each lesser vector capability."""
    system, _, capability = processor.rpartition(" ")
    count = _VECTOR_WIDTHS.index(capability) if capability in _VECTOR_WIDTHS else 0
    return [f"{system} {width}" for width in _VECTOR_WIDTHS[:count]]


def _instruction_sets(features: Iterable[str]) -> set[str]:
    return {feature for feature in features if not _SYSTEM_FEATURE.fullmatch(feature)}


def _accelerator(device: torch.device) -> str:
    backend = getattr(torch, device.type, None)
    if not (hasattr(backend, "is_available") and backend.is_available()):  # type: ignore[union-attr]
        return ABSENT
    if (device.index or 0) >= torch.accelerator.device_count():
        return ABSENT
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        numbers = (f"{name}={getattr(found, name)}" for name in GPU_PROPERTIES if hasattr(found, name))
        return f"{found.name}; {' '.join(numbers)}"
    queries = [getattr(backend, query, None) for query in ("get_device_name", "get_device_capability")]
    return " ".join(str(query(device)) for query in queries if query is not None)
