"""Regions that Inductor has compiled, which regional_inductor leaves as the targets of nodes. Their bytes are code."""

import functools
import sys
from collections.abc import Callable
from typing import Any

_SAVED_BYTES = "_graphpickle_bytes"  # torch would give other bytes for an artifact that it has loaded


def artifact_behind(target: object) -> Any | None:
    module = sys.modules.get("torch._inductor.standalone_compile")
    candidate = getattr(target, "__wrapped__", target)
    return candidate if module is not None and isinstance(candidate, module.AOTCompiledArtifact) else None


def artifact_bytes(artifact: Any) -> bytes:
    if _SAVED_BYTES not in vars(artifact):
        setattr(artifact, _SAVED_BYTES, artifact.serialize())
    return getattr(artifact, _SAVED_BYTES)


def make_artifact(code: bytes, is_wrapped: bool) -> Callable[..., object]:
    """This unpickles `code`. FX can call an artifact only through a function, which has a name."""
    from torch._inductor.standalone_compile import AOTCompiledArtifact

    artifact = AOTCompiledArtifact.deserialize(code)
    setattr(artifact, _SAVED_BYTES, code)

    def compiled_region(*args: object) -> object:
        return artifact(*args)

    return functools.update_wrapper(compiled_region, artifact, updated=()) if is_wrapped else artifact
