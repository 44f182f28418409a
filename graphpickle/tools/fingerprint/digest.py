"""The hash of an object's canonical tables, and of the tensor data that is part of its program."""

import hashlib
from collections.abc import Iterator

from graphpickle._codec.saving import Encoded, encode
from graphpickle._format import packing, schema, weights
from graphpickle._format.documents import pack
from graphpickle._format.schema import LITERAL_TAGS, Operand
from graphpickle._format.tables import DATA, FAKE, Tables
from graphpickle._torch.modes import run_undisturbed
from graphpickle.errors import UnsupportedValueError
from graphpickle.options import Options
from graphpickle.tools.fingerprint.canonical import CanonicalEncoder

# Tracing keeps a tensor that the code made as a buffer of such a name. It is part of the program, not a weight.
_CONSTANT_PREFIXES = ("_tensor_constant", "_param_constant", "lifted_tensor")


def fingerprint(obj: object, *, weights: bool = False) -> str:
    """Hash what an object does, whatever its nodes are called. A function or class counts by its name, not its code.

    Args:
        obj: Anything that `dumps` takes.
        weights: Also hash the values of `state_dict()`, and of tensors beside the graph.

    Returns:
        A SHA-256 in hex, which is the same in any process but may change between releases.

    Raises:
        UnsupportedValueError: A value cannot be saved, and so cannot be described.
    """
    return run_undisturbed(lambda: _digest(obj, weights))


def _digest(obj: object, with_weights: bool) -> str:
    encoded = encode(obj, Options(), CanonicalEncoder)
    for key, reason in encoded.left_out.items():
        raise UnsupportedValueError(f"an input's meta[{key!r}] cannot be described: {reason}")
    tables = encoded.tables
    hashed = set(range(len(tables.storages))) if with_weights else set(_constant_storages(tables))
    contents = _content_digests(encoded, hashed)
    _forget_names(tables)
    _forget_whether_data_is_held(tables)
    tables.end_structure()
    document = (packing.pack_structure(tables), packing.pack_metadata(tables), contents)
    return hashlib.sha256(pack(document)).hexdigest()


def _content_digests(encoded: Encoded, hashed: set[int]) -> list[tuple[int, bytes]]:
    tables, read, digests = encoded.tables, encoded.storage_saver().read, []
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
    states = [state for _, state in tables.each(schema.ModuleState)]
    parameters = [pair for state in states for pair in tables.members(state, schema.PARAMETERS).items()]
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
    for view in map(tables.view, range(len(tables.values))):
        match view:
            case schema.Program():
                yield view.constants
            case schema.State():
                yield view.state
            case schema.Attributes():
                yield view.attributes
            case schema.ModuleState():
                yield from _module_constants(tables, view)


def _module_constants(tables: Tables, state: schema.ModuleState) -> Iterator[Operand]:
    transient = tables.items(state.tables.get(schema.NON_PERSISTENT))
    for name, buffer in tables.members(state, schema.BUFFERS).items():
        if name in transient or name.startswith(_CONSTANT_PREFIXES):
            yield buffer
    yield from (table for name, table in state.tables.items() if name not in schema.MEMBER_TABLES)
    yield state.attributes


def _forget_names(tables: Tables) -> None:
    unnamed = [call._replace(target=None) if call.op == "placeholder" else call for call in tables.calls]
    numbers = {call: number for number, call in enumerate(dict.fromkeys(unnamed))}
    for graph in tables.graphs:
        graph.names, graph.calls = [], [numbers[unnamed[call]] for call in graph.calls]
        graph.prints_public_names = False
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
