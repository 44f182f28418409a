"""The encoders and decoders of every kind of value. A new module of the codec is listed here."""

from graphpickle._codec.graphs import hooks, metadata, modules, nodes, programs
from graphpickle._codec.registry import Codecs
from graphpickle._codec.tensors import externals, fake_world, kinds, symbols
from graphpickle._codec.values import annotations, constants, containers, objects, references

CODECS = Codecs(
    annotations.codecs,
    constants.codecs,
    containers.codecs,
    externals.codecs,
    fake_world.codecs,
    hooks.codecs,
    kinds.codecs,
    metadata.codecs,
    modules.codecs,
    nodes.codecs,
    objects.codecs,
    programs.codecs,
    references.codecs,
    symbols.codecs,
)
