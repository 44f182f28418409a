"""The parts of a key that come from the process and the machine."""

import functools
import inspect
import platform
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from graphpickle._version import __version__
from graphpickle.cache.keys.describe import Describer, is_immutable
from graphpickle.cache.keys.origins import digest
from graphpickle.cache.keys.torch_private import operators, patches, state

KEY_SCHEME = 2
"""Raised when keys come to cover more, so that entries with the weaker keys are never read."""

_CPU_FIELDS = re.compile(r"^(?:model name|flags|Features|CPU implementer|CPU part)\s*:.*$", re.MULTILINE)


def environment(describe: Describer, compiled: bool) -> dict[str, str]:
    """With `compiled`, also what only matters to generated code."""
    parts = {
        "torch version": f"{torch.__version__} {torch.version.git_version}",
        "Python version": f"{sys.implementation.cache_tag} {platform.python_version()} -O{sys.flags.optimize}",
        "graphpickle version": __version__,
        "hardware": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} #{_processor_features()}",
        "accelerators": repr(state.accelerators()),
        "patches to torch": describe(patches.patched_functions()),
        "substitutes for Dynamo": describe(patches.substitutes()),
        "patches to Tensor": describe(torch.Tensor),
        "kernels registered for ATen": describe(operators.overrides_of_aten()),
    }
    if compiled:
        parts["system"] = _system()
    return parts | described_settings({**state.modes(), **state.backend_flags(), **state.settings(compiled)}, describe)


def described_settings(settings: Mapping[str, object], describe: Describer) -> dict[str, str]:
    return {name: _setting_text(value, describe) for name, value in settings.items()}


def _setting_text(value: object, describe: Describer) -> str:
    if is_immutable(value) and not isinstance(value, frozenset):
        return repr(value)
    # A pass of Inductor's says by `uuid()` what it depends on, which may lie outside the object.
    passes: Any = value if isinstance(value, list | tuple) else [value]
    identities = [item.uuid() for item in passes if inspect.ismethod(getattr(item, "uuid", None))]
    return describe([value, identities]) if identities else describe(value)


@functools.cache
def _processor_features() -> str:
    """Kernels are built for this very processor, so every feature of it counts."""
    info = Path("/proc/cpuinfo")
    return digest(repr(sorted(set(_CPU_FIELDS.findall(info.read_text()))) if info.exists() else platform.processor()))


@functools.cache
def _system() -> str:
    return " ".join([sys.platform, *platform.libc_ver()])


def identify(target: object) -> tuple[str, str]:
    """A readable name, and a digest that keeps the indexes of unrelated models of one class apart."""
    named = target if inspect.isroutine(target) or inspect.isclass(target) else type(target)
    label = f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', '')}"
    owner = target.__self__ if inspect.ismethod(target) else target
    modules = owner.named_modules() if isinstance(owner, torch.nn.Module) else [("", owner)]
    return label, digest(repr([KEY_SCHEME, *((name, type(module).__name__) for name, module in modules)]))
