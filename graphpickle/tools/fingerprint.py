"""A hash of what a graph does, whatever its nodes are called and wherever it was traced."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from graphpickle._codec.collector import collector_paused
from graphpickle._codec.saving import Encoded, encode
from graphpickle._format import packing, weights
from graphpickle._format.grammar import LITERAL_TAGS
from graphpickle._format.tables import DATA, FAKE, Operand, Tables
from graphpickle._torch import modules, programs
from graphpickle._torch.modes import neutral_modes
from graphpickle.errors import UnsupportedValueError
from graphpickle.options import Options

# Tracing keeps a tensor that the code made as a buffer of such a name. It is part of the program, not a weight.
_CONSTANT_PREFIXES = ("_tensor_constant", "_param_constant", "lifted_tensor")


def fingerprint(obj: Any, *, weights: bool = False) -> str:
    """A SHA-256 in hex. With `weights=False` the values of `state_dict()` and of example inputs are left out."""
    with neutral_modes(), collector_paused():
        encoded = encode(obj, Options(), canonical=True)
        for key, reason in encoded.left_out.items():
            raise UnsupportedValueError(f"an input's meta[{key!r}] cannot be described: {reason}")
        tables = encoded.tables
        hashed = set(range(len(tables.storages))) if weights else set(_constant_storages(tables))
        contents = _content_digests(encoded, hashed)
    _forget_names(tables)
    _forget_whether_data_is_held(tables)
    tables.end_structure()
    document = (packing.pack_structure(tables), packing.pack_metadata(tables), contents)
    return hashlib.sha256(packing.pack(document)).hexdigest()


def _content_digests(encoded: Encoded, hashed: set[int]) -> list[tuple[int, bytes]]:
    tables, read, digests = encoded.tables, encoded.storage_reader().read, []
    for storage in sorted(hashed):
        kind = tables.storage_kinds[tables.storages[storage]]
        if kind.source == DATA:
            digest = hashlib.sha256()
            for start in range(0, kind.nbytes, weights.CHUNK_BYTES):
                digest.update(read(storage, start, min(weights.CHUNK_BYTES, kind.nbytes - start)))
            digests.append((storage, digest.digest()))
    return digests


def _constant_storages(tables: Tables) -> Iterator[int]:
    waiting = list(_constants(tables))
    # An attribute may also refer to a parameter, as those of recurrent layers do. It is a weight all the same.
    states = (_pairs(entry[4:]) for entry in tables.values if entry[0] == "module_state")
    parameters = [pair for state in states for pair in _pairs(tables.items(state.get(modules.PARAMETERS))).items()]
    seen = {operand for name, operand in parameters if not name.startswith(_CONSTANT_PREFIXES)}
    waiting += [operand for _, operand in parameters]
    while waiting:
        operand = waiting.pop()
        if type(operand) is not int or operand in seen:
            continue
        seen.add(operand)
        if operand < 0:
            yield tables.tensor_storages[~operand]
        elif tables.tag(operand) not in LITERAL_TAGS and tables.tag(operand) != "script_object":  # packed weights
            waiting += tables.items(operand)


def _constants(tables: Tables) -> Iterator[Operand]:
    """The values that load_state_dict could not replace."""
    for call in tables.calls:
        yield from (call.args, call.kwargs)
    for tag, *operands in tables.values:
        if tag == "program":
            yield operands[programs.PART_NAMES.index("constants")]
        elif tag in ("state", "attributes"):
            yield operands[1]
        elif tag == "module_state":
            attributes, members = operands[2], _pairs(operands[3:])
            transient = tables.items(members.get(modules.NON_PERSISTENT))
            buffers = _pairs(tables.items(members.get(modules.BUFFERS)))
            yield from (v for name, v in buffers.items() if name in transient or name.startswith(_CONSTANT_PREFIXES))
            yield from (v for name, v in members.items() if name not in modules.MEMBER_TABLES)
            yield attributes


def _pairs(flat: Sequence[Operand]) -> dict[Any, Operand]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _forget_names(tables: Tables) -> None:
    unnamed = [call._replace(target=None) if call.op == "placeholder" else call for call in tables.calls]
    numbers = {call: number for number, call in enumerate(dict.fromkeys(unnamed))}
    for graph in tables.graphs:
        graph.names, graph.calls = [], [numbers[unnamed[call]] for call in graph.calls]
    tables.calls = list(numbers)
    # The prefix of a symbol says whether it is backed. Its position says which one it is.
    tables.expressions = [
        (e[0], e[1].rstrip("0123456789"), e[2]) if e[0] == "symbol" else e for e in tables.expressions
    ]
    tables.facts = [(kind, kind == "guard" and note, *rest) for kind, note, *rest in tables.facts]
    tables.settings = []


def _forget_whether_data_is_held(tables: Tables) -> None:
    """A graph loaded with fake=True has the fingerprint of the real one, unless values are part of it."""
    kinds = [kind._replace(source=FAKE) for kind in tables.storage_kinds]
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
    tables.storages = [numbers[kinds[kind]] for kind in tables.storages]
    tables.storage_kinds = list(numbers)
