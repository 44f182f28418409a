"""Metadata that decides what torch does with a graph. It is saved with the structure, like an attribute.

So it is kept or the save is refused, what it names needs trust, and it is loaded even with meta=False.
"""

from typing import Any

from torch import fx

from graphpickle._codec.encoder import Encoder
from graphpickle._format.schema import Operand
from graphpickle._torch import codegen
from graphpickle._torch.transient import QUANTIZER_KEYS, REQUIRED_KEYS, STATE_KEYS, awaits_conversion
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError

_ALLOWED_KEYS = STATE_KEYS | QUANTIZER_KEYS | REQUIRED_KEYS

MetaEntry = tuple[int, object]
"""The id() of a meta dict, and a key."""


class StateWriter:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.promoted: set[MetaEntry] = set()  # required, and found not to fit in the metadata
        self.written: set[MetaEntry] = set()

    def write_nodes(self, operand: int, graph: fx.Graph, nodes: list[fx.Node], present: set[object]) -> None:
        keys = STATE_KEYS | QUANTIZER_KEYS if awaits_conversion(graph) else STATE_KEYS
        if not self.promoted and keys.isdisjoint(present):
            return
        accepts = self._encoder.options.node_metadata_key_filter or bool
        entries: list[Operand] = []
        for position, node in enumerate(nodes):
            for key in filter(accepts, self._keys_of(node.meta, keys)):
                entries.append(self._entry(position, node.meta, key, f"[{node.name!r}]"))
        self._add(operand, entries)

    def write_module(self, shell: int, module: fx.GraphModule) -> None:
        meta = getattr(module, "meta", {})
        self._add(shell, [self._entry(None, meta, key, "") for key in self._keys_of(meta, STATE_KEYS)])

    def _keys_of(self, meta: dict[Any, Any], keys: frozenset[str]) -> list[str]:
        return [key for key in meta if key in keys or (id(meta), key) in self.promoted]

    def _entry(self, position: int | None, meta: dict[Any, Any], key: str, path: str) -> Operand:
        encoder = self._encoder
        self.written.add((id(meta), key))
        try:
            return encoder.intern(("tuple", encoder.value(position), key, encoder.value(meta[key])))
        except UnsupportedValueError as error:
            raise error.inside(f"{path}.meta[{key!r}]") from error.__cause__

    def _add(self, subject: int, entries: list[Operand]) -> None:
        if entries:
            self._encoder.add(("meta_state", subject, *entries))


def set_state(holders: dict[int | None, fx.Node | fx.GraphModule], entries: tuple[tuple[Any, ...], ...]) -> None:
    """`holders` has a graph's nodes by position, or a module under None."""
    for entry in entries:
        is_whole = len(entry) == 3 and isinstance(entry[0], int | None) and type(entry[1]) is str
        if not (is_whole and entry[0] in holders and entry[1] in _ALLOWED_KEYS):
            raise InvalidPayloadError("the state in some metadata is malformed")
        position, key, value = entry
        if position is not None and codegen.would_end_printed_text(key, value):
            raise InvalidPayloadError(f"FX_GRAPH_SHOW_META=1 would print the quotes of meta[{key!r}] into code")
        holders[position].meta[key] = value
