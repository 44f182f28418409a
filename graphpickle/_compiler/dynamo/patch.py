"""The one patch behind `GraphCache.activate`.

It replaces `torch._dynamo.optimize`, which torch.compile looks up at each call. So it also reaches names that were
bound to torch.compile earlier, and what torch.compile returns is still made by torch.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

Optimize = Callable[..., Any]
Replacement = Callable[[Optimize, Any, dict[str, Any]], Any]
"""Takes torch's own `optimize`, and the backend and keyword arguments that it was called with."""

# These modules call torch.compile for their user. Other parts of torch compile for their own ends.
_FOR_THE_USER = ("torch", "torch.compiler", "torch.nn.modules.module")

_replacements: list[Replacement] = []
_original: list[Optimize] = []


def start(replacement: Replacement) -> None:
    if not _replacements:
        dynamo = _dynamo()
        if dynamo.optimize is not _optimize:
            _original[:] = [dynamo.optimize]
            dynamo.optimize = _optimize
    _replacements.append(replacement)


def stop(replacement: Replacement) -> None:
    if replacement in _replacements:
        _replacements.remove(replacement)
        if not _replacements and _dynamo().optimize is _optimize:
            _dynamo().optimize = _original[0]


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute of one of torch's modules or classes within a block."""
    before = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _dynamo() -> Any:
    """`graphpickle run` gets here during Dynamo's import, before `torch._dynamo` is an attribute of torch."""
    return sys.modules.get("torch._dynamo") or importlib.import_module("torch._dynamo")


def _optimize(backend: Any = "inductor", **arguments: Any) -> Any:
    if not _replacements or arguments.get("disable") or not _is_for_the_user():
        return _original[0](backend, **arguments)
    return _replacements[-1](_original[0], backend, arguments)


def _is_for_the_user() -> bool:
    outer_patch = getattr(_dynamo().optimize, "__code__", None)  # A device plug-in may have wrapped this one.
    frame = sys._getframe(2)
    while frame.f_back is not None and (
        frame.f_globals.get("__name__") in _FOR_THE_USER or frame.f_code is outer_patch
    ):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "functorch", "graphpickle")
