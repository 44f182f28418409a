"""What a save leaves in this process for a later load of the same payload.

Some of what a graph refers to is an identity: the ShapeEnv that owns a symbol, the frame that Dynamo is compiling, the
address of an earlier graph. In the bytes, it would make them differ between processes. So a save notes it here under
the payload's checksum, for as long as its owner lives, and a load that has the same owner gets it back.
"""

import collections
import weakref
from typing import TYPE_CHECKING, NamedTuple

from graphpickle._codec.torch_private.compilation import Links, current_compilation

if TYPE_CHECKING:
    from sympy import Symbol
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

Symbols = dict[str, "Symbol"]
"""By the name that each has in the payload."""

_MOST_PAYLOADS = 4096  # graph ids have no owner to outlive

_symbols: "weakref.WeakKeyDictionary[ShapeEnv, dict[int, Symbols]]" = weakref.WeakKeyDictionary()
_links: weakref.WeakKeyDictionary[object, dict[int, dict[int, Links]]] = weakref.WeakKeyDictionary()
_graph_ids: collections.OrderedDict[int, list[int]] = collections.OrderedDict()


class Origin(NamedTuple):
    symbols: "list[tuple[ShapeEnv, Symbols]]"
    links: dict[int, Links]  # by the operand of a GraphModule
    graph_ids: list[int]  # by the number that stands for each in meta["from_node"]


def remember(checksum: int, origin: Origin) -> None:
    for env, symbols in origin.symbols:
        _symbols.setdefault(env, {})[checksum] = symbols
    if origin.links and (compilation := current_compilation()) is not None:
        _links.setdefault(compilation, {})[checksum] = origin.links
    if origin.graph_ids:
        _graph_ids.pop(checksum, None)
        _graph_ids[checksum] = origin.graph_ids
        if len(_graph_ids) > _MOST_PAYLOADS:
            _graph_ids.popitem(last=False)


def own_symbols(checksum: int, env: "ShapeEnv") -> Symbols:
    return _symbols.get(env, {}).get(checksum, {})


def own_links(checksum: int) -> dict[int, Links]:
    compilation = current_compilation()
    return {} if compilation is None else _links.get(compilation, {}).get(checksum, {})


def graph_ids(checksum: int) -> list[int]:
    return _graph_ids.get(checksum, [])
