"""The parts of a key that come from the process and the machine."""

import inspect
import platform
import re
import sys
from pathlib import Path

import torch

from graphpickle._version import __version__
from graphpickle.cache.keys.describe import Describer, foreign_functions, is_immutable
from graphpickle.cache.keys.origins import digest
from graphpickle.cache.keys.torch_private import state as compile_state

_CPU_FIELDS = re.compile(r"^(?:model name|flags|Features|CPU implementer|CPU part)\s*:.*$", re.MULTILINE)


def environment(describe: Describer, compiled: bool) -> dict[str, str]:
    """With `compiled`, also what only matters to generated code."""
    parts = {
        "torch version": f"{torch.__version__} {torch.version.git_version}",
        "Python version": f"{sys.implementation.cache_tag} {platform.python_version()} -O{sys.flags.optimize}",
        "graphpickle version": __version__,
        "hardware": processor(),
        "patches to torch": describe([foreign_functions(vars(owner)) for owner in (torch, torch.nn.functional)]),
        "patches to Tensor": describe(torch.Tensor),
    }
    settings = {**compile_state.modes(), **compile_state.settings(compiled)}
    if compiled:
        settings["number of threads"] = torch.get_num_threads()
        parts["system"] = " ".join([sys.platform, *platform.libc_ver()])
    return parts | {name: setting_text(value, describe) for name, value in settings.items()}


def setting_text(value: object, describe: Describer) -> str:
    return repr(value) if is_immutable(value) and not isinstance(value, frozenset) else describe(value)


def processor() -> str:
    """Kernels are built for this very processor, so every feature of it counts."""
    info = Path("/proc/cpuinfo")
    features = sorted(set(_CPU_FIELDS.findall(info.read_text()))) if info.exists() else [platform.processor()]
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} #{digest(repr(features))}"


def identify(target: object) -> tuple[str, str]:
    """A readable name, and a digest that keeps the indexes of unrelated models of one class apart."""
    named = target if inspect.isroutine(target) or inspect.isclass(target) else type(target)
    label = f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', '')}"
    modules = target.named_modules() if isinstance(target, torch.nn.Module) else ()
    return label, digest(repr([(name, type(module).__name__) for name, module in modules]))
