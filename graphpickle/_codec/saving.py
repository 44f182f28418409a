"""An object to its tables."""

import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx

from graphpickle._codec.builtin import CODECS
from graphpickle._codec.encoder import Encoder, Reducer
from graphpickle._codec.graphs.metadata import LeftOut, MetadataWriter
from graphpickle._codec.graphs.modules import ModuleWriter
from graphpickle._codec.graphs.nodes import GraphWriter
from graphpickle._codec.graphs.state import StateWriter
from graphpickle._codec.native import NativeFrames
from graphpickle._codec.origins import Origin
from graphpickle._codec.tensors import externals
from graphpickle._codec.tensors.examples import trimmed_examples, unviewed_bytes
from graphpickle._codec.tensors.storage_saver import StorageSaver
from graphpickle._codec.tensors.symbols import SymbolWriter
from graphpickle._codec.tensors.tensor_saver import StandIns, TensorWriter
from graphpickle._codec.torch_private.compilation import current_compilation, links_of
from graphpickle._codec.values.arrays import ArrayWriter
from graphpickle._codec.values.extensions import encode_registered
from graphpickle._format import weights
from graphpickle._format.container import EncodedChunk
from graphpickle._format.schema import COMPILER_VALUES
from graphpickle._format.tables import DATA, Tables
from graphpickle._targets.names import REGISTRATIONS
from graphpickle._torch.modes import without_torch_function
from graphpickle._torch.transient import REQUIRED_KEYS
from graphpickle.errors import GraphPickleWarning, MetadataWarning, Phrase, UnsupportedValueError
from graphpickle.options import Options, Progress


class Encoded(NamedTuple):
    tables: Tables
    views: list[list[torch.Tensor]]  # by storage: the tensors that view it
    left_out: dict[str, str]  # by metadata key: why
    features: set[str]
    native_frames: dict[str, bytes]
    origin: Origin
    unviewed_bytes: int

    def data_bytes(self) -> int:
        sizes = [kind.nbytes if kind.source == DATA else 0 for kind in self.tables.storage_kinds]
        return sum(map(sizes.__getitem__, self.tables.storages))

    def for_data(self) -> "Encoded":
        """What is needed, once the frames are packed, to write the tensor data."""
        old = self.tables
        tables = Tables(storage_kinds=old.storage_kinds, storages=old.storages, structure_lengths=old.structure_lengths)
        return self._replace(tables=tables, views=self.views if old.storages_from(DATA) else [])

    def storage_saver(self) -> StorageSaver:
        return StorageSaver(self.views, self.tables.storages_from(DATA))

    def chunks(self, compress: bool, progress: Progress | None) -> Iterator[EncodedChunk]:
        reader = self.storage_saver()
        return weights.encode_chunks(self.tables, reader.read, compress, reader.threads, progress)


def encode(
    root: object, options: Options, encoder_type: type[Encoder] = Encoder, reducer: Reducer | None = None
) -> Encoded:
    """Starts afresh when it learns something that changes what it wrote, so that no stray entry stays behind."""
    left_out: LeftOut = {}
    graphs_first: list[fx.Graph] | None = None
    stand_ins: StandIns = {}
    while True:
        encoder = _new_encoder(encoder_type, options, reducer)
        promoted = {entry for entry in left_out if entry[1] in REQUIRED_KEYS}
        encoder.part(StateWriter).promoted = promoted
        encoder.part(TensorWriter).stand_ins = stand_ins
        views = encoder.part(TensorWriter).views
        with without_torch_function():
            _encode_structure(encoder, root, graphs_first)
            writer = encoder.part(GraphWriter)
            if writer.nodes_met_early:
                graphs_first = list(
                    dict.fromkeys(n.graph for n in writer.nodes_met_early if n.graph in writer.positions)
                )
                continue
            known_failures = len(left_out)
            encoder.part(MetadataWriter).write(left_out)
            if len(left_out) != known_failures:
                continue
            encoder.tables.keep_index()
            if stand_ins or not (stand_ins := trimmed_examples(encoder.tables, views)):
                unviewed = unviewed_bytes(encoder.tables, views)
                break
    encoder.part(SymbolWriter).write_facts()
    reasons = {str(key): why for (meta, key), why in left_out.items() if (meta, key) not in promoted}
    reasons.update(encoder.part(MetadataWriter).stray_attributes())
    if any(fact[0] == "ragged" for fact in encoder.tables.facts):
        encoder.features.add(COMPILER_VALUES)
    encoder.part(ArrayWriter).refuse_other_sharing(views if options.tensors == "real" else [])
    encoded = Encoded(
        encoder.tables, views, reasons, encoder.features, dict(encoder.part(NativeFrames)), _origin(encoder), unviewed
    )
    encoder.release()
    return encoded


def _new_encoder(encoder_type: type[Encoder], options: Options, reducer: Reducer | None) -> Encoder:
    encoder = encoder_type(options, CODECS)
    encoder.reducer = reducer
    for registration in list(REGISTRATIONS.values()):
        encoder.prefer(registration.cls, encode_registered)
    return encoder


def _origin(encoder: Encoder) -> Origin:
    graph_modules = encoder.part(ModuleWriter).graph_modules if current_compilation() is not None else []
    links = {shell: links_of(module) for shell, module in graph_modules}
    return Origin(encoder.part(SymbolWriter).symbols_by_env(), links, encoder.part(MetadataWriter).graph_ids())


def _encode_structure(encoder: Encoder, root: object, graphs_first: list[fx.Graph] | None) -> None:
    try:
        state = externals.state_of(root) if encoder.options.tensors == "external" else None
        if state is not None:
            externals.announce_externals(encoder, state)
        encoder.part(GraphWriter).knows_every_graph = graphs_first is not None
        encoder.items(graphs_first or ())
        encoder.tables.root = encoder.value(root)
    except RecursionError:
        raise UnsupportedValueError("it is nested too deeply", remedy="Flatten its modules or containers.") from None
    externals.leave_out_externals(encoder, state)
    encoder.part(SymbolWriter).write_facts()
    encoder.tables.end_structure()


def warn_left_out(left_out: dict[str, str]) -> None:
    if left_out:
        reasons = Phrase(" ").join(Phrase(f"{key!r}: ", reason) for key, reason in left_out.items())
        message = Phrase(f"metadata was left out under the keys {list(left_out)}. ", reasons)
        warnings.warn(message, MetadataWarning, stacklevel=own_frames())


def warn_unviewed(nbytes: int) -> None:
    if nbytes:
        message = (
            f"the payload holds {nbytes:,} bytes that none of its tensors shows: a slice is saved with all that it "
            "was cut from. To leave that data out, replace the slice by its clone()."
        )
        warnings.warn(message, GraphPickleWarning, stacklevel=own_frames())


def own_frames() -> int:
    """How many frames up the caller of the library is."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    return len(list(itertools.takewhile("graphpickle".__eq__, packages)))
