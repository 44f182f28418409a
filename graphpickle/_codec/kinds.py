"""Importing this module registers the encoder and the decoder of every kind of value."""

from graphpickle._codec import (  # noqa: F401
    annotations,
    constants,
    containers,
    externals,
    fake_modes,
    graphs,
    hooks,
    metadata,
    modules,
    objects,
    programs,
    references,
    symbols,
    tensors,
)
