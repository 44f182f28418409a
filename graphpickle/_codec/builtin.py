"""The encoders and decoders of every kind of value. A new module of the codec is listed here."""

from torch import nn

from graphpickle._codec import native
from graphpickle._codec.graphs import compiled, hooks, metadata, modules, nodes, programs, ranks
from graphpickle._codec.registry import Codecs
from graphpickle._codec.tensors import externals, fake_world, kinds, symbols
from graphpickle._codec.values import (
    annotations,
    arrays,
    constants,
    containers,
    distributed,
    extensions,
    objects,
    opaque,
    references,
)

CODECS = Codecs(
    annotations.codecs,
    arrays.codecs,
    compiled.codecs,
    constants.codecs,
    containers.codecs,
    distributed.codecs,
    extensions.codecs,
    externals.codecs,
    fake_world.codecs,
    hooks.codecs,
    kinds.codecs,
    metadata.codecs,
    modules.codecs,
    native.codecs,
    nodes.codecs,
    objects.codecs,
    opaque.codecs,
    programs.codecs,
    ranks.codecs,
    references.codecs,
    symbols.codecs,
)

# This never grows: a class that gains an encoder must stay open to the programs, and payloads, that registered it.
_CORE_PACKAGES = frozenset(
    ("builtins", "collections", "functools", "types", "typing", "weakref", "graphpickle", "numpy", "sympy", "torch")
)


def is_reserved(cls: type) -> bool:
    """Whether register_type may not take the place of the class's own encoder."""
    has_encoder = cls in (str, type(None), nn.Parameter) or cls in CODECS.exact or cls in CODECS.inherited
    return has_encoder and cls.__module__.partition(".")[0] in _CORE_PACKAGES
