"""Which attributes with a name like `__codegen__` an object may hold.

Python, NumPy and torch look some such names up on the instance, and call or obey what they find, as with
`__deepcopy__` and `__array_interface__`. A library's own data under any other is as harmless as any attribute.
"""

import functools
import types
from collections.abc import Mapping

import numpy as np
import torch

from graphpickle._codec.encoder import Encoder
from graphpickle._format.schema import DUNDER_DATA
from graphpickle._format.text import is_dunder

_TYPING_NOTE = "__orig_class__"  # typing leaves the alias here that an instance was made through, and never calls it
_PROTOCOL_PREFIXES = tuple(
    f"__{name}"
    for name in """array cuda_array dlpack torch tensor_ obj_ fx_ jit_ prepare_scriptable dataclass_ wrapped_ signature_
    text_signature_ objclass_ partialmethod_ annotate_ type_params_ getnewargs getinitargs getattr_ slots_ weakref_
    replace_ origin_ args_ metadata_ match_args_ buffer_ fspath_ missing_""".split()
)


@functools.cache
def _protocol_names() -> frozenset[str]:
    owners = (
        type,
        dict,
        types.FunctionType,
        types.MethodType,
        types.GeneratorType,
        np.ndarray,
        torch.Tensor,
        torch.nn.Module,
    )
    return frozenset(name for owner in owners for name in dir(owner))


def reserved_dunder(attributes: Mapping[str, object], labels: tuple[str, ...] = ()) -> str | None:
    """The first name that an object may not hold. `labels` are allowed whatever their value."""
    for name in filter(is_dunder, attributes):
        is_protocol = name in _protocol_names() or name.startswith(_PROTOCOL_PREFIXES)
        if name not in (*labels, _TYPING_NOTE) and (is_protocol or callable(attributes[name]) or not name.isascii()):
            return name
    return None


def require_newer_reader(encoder: Encoder, attributes: Mapping[str, object], labels: tuple[str, ...] = ()) -> None:
    """Release 0.1 takes any dunder but the `labels` for an attack, where it should ask for an upgrade."""
    if any(is_dunder(name) and name not in labels for name in attributes):
        encoder.features.add(DUNDER_DATA)
