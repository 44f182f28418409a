"""The part of every key that comes from the process and the machine, and is known before a trace."""

import inspect
import platform
import sys
from collections.abc import Mapping
from typing import Any

import numpy
import sympy
import torch

from graphpickle._compiler import Bypass, support
from graphpickle._compiler.introspect import operators, patches, registries, state, values
from graphpickle._compiler.introspect.origins import digest, portable_name
from graphpickle._version import __version__
from graphpickle.cache.keys import native
from graphpickle.cache.keys.observer import Observer

KEY_SCHEME = 3
"""Raised when manifests change their layout. Each scheme has indexes of its own."""


def installation() -> dict[str, str]:
    """What has to be the same on a machine for any entry to fit."""
    return {
        "torch version": f"{torch.__version__} {str(torch.version.git_version)[:12]}",
        "Python version": f"{sys.implementation.cache_tag} {platform.python_version()} -O{sys.flags.optimize}",
        "graphpickle version": __version__,
        "NumPy version": numpy.__version__,
        "SymPy version": sympy.__version__,
        "hardware": f"{sys.platform} {platform.machine()}",
        "accelerators": " ".join(state.accelerators()) or "none",
    }


def give_environment(observer: Observer, arguments: Mapping[str, object], *, compiled: bool, lowers: bool) -> None:
    """`arguments` are the call's. With `compiled`, the compilers' settings count, and with `lowers`, their tables."""
    support.require_names()
    if reason := state.unusual_mode():
        raise Bypass(reason)
    with observer.giving("the environment") as given:
        describe = observer.describe
        given |= installation()
        given |= {name: repr(mode) for name, mode in (state.modes() | state.backend_flags()).items()}
        given |= {
            name: _setting_text(value, observer) for name, value in {**state.settings(compiled), **arguments}.items()
        }
        given |= {f"patch of {name}": describe(patch) for name, patch in patches.patches_to_torch().items()}
        given |= {f"library {name}": identity for name, identity in native.users_operator_libraries().items()}
        given["settings of Tensor"] = describe(torch.Tensor)
        given["substitutes and skipped modules of Dynamo"] = describe(patches.dynamo_directives())
        given["kernels registered for torch's operators"] = describe(operators.overrides_of_torch())
        given["torch's decompositions"] = f"#{registries.decompositions_digest()}"
        if lowers:
            given["what is registered with the compiler"] = describe(registries.foreign_entries())


def _setting_text(value: object, observer: Observer) -> str:
    if value is None or type(value) is bool or (isinstance(value, str) and state.is_torchs_word(value)):
        return repr(value)
    if values.is_scalar(value):
        return observer.describe(value)
    if type(value) in (set, frozenset):  # torch only searches these, so their order does not count.
        with observer.describe.collecting():  # What the members reach is collected below, in a fixed order.
            members = sorted(value, key=observer.describe)  # type: ignore[call-overload]
        return observer.describe(tuple(members))
    # A pass of Inductor's says by `uuid()` what it depends on, which may lie outside the object.
    passes: Any = value if isinstance(value, list | tuple) else [value]
    identities = [item.uuid() for item in passes if inspect.ismethod(getattr(item, "uuid", None))]
    return observer.describe([value, identities] if identities else value)


def identify(target: object) -> tuple[str, str]:
    """A readable name, and a hash that keeps the indexes of unrelated models of one class apart."""
    named = target if inspect.isroutine(target) or inspect.isclass(target) else type(target)
    label = f"{portable_name(getattr(named, '__module__', ''))}.{getattr(named, '__qualname__', '')}"
    owner = target.__self__ if inspect.ismethod(target) else target
    return label, digest(
        repr([KEY_SCHEME, label, *((name, type(module).__name__) for name, module in submodules(owner))])
    )


def submodules(model: object) -> list[tuple[str, object]]:
    """The model and its modules by name. One whose `__init__` is still running may have no table of children yet."""
    is_whole = isinstance(model, torch.nn.Module) and values.has_children_table(model)
    return list(torch.nn.Module.named_modules(model)) if is_whole else [("", model)]  # type: ignore[arg-type]
