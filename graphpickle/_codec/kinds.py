"""Importing this module registers the encoder and the decoder of every kind of value."""

from graphpickle._codec.graphs import (
    hooks,  # noqa: F401
    metadata,  # noqa: F401
    modules,  # noqa: F401
    programs,  # noqa: F401
)
from graphpickle._codec.graphs import nodes as graphs  # noqa: F401
from graphpickle._codec.tensors import (
    externals,  # noqa: F401
    fake_modes,  # noqa: F401
    symbols,  # noqa: F401
)
from graphpickle._codec.tensors import kinds as tensors  # noqa: F401
from graphpickle._codec.values import (
    annotations,  # noqa: F401
    constants,  # noqa: F401
    containers,  # noqa: F401
    objects,  # noqa: F401
    references,  # noqa: F401
)
