"""Graphs in which tracing turned one rank's coordinate into constants. They load only on a rank of that coordinate.

Nothing in a graph says where a number came from, so a save looks for the code that sharding leaves behind, and holds
it against the groups of the saving process. A graph that merely resembles such code is pinned too: `any_rank=True`
loads it, whereas a shard of the wrong rank would go unnoticed.
"""

import operator
import os
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import fx

from graphpickle._codec.decoder import Decoder
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.registry import Codecs
from graphpickle._codec.torch_private import groups
from graphpickle._codec.torch_private.groups import Group
from graphpickle._format import schema
from graphpickle._format.payload import Payload
from graphpickle._format.tables import Tables
from graphpickle.errors import Argument, InvalidPayloadError, Phrase, ProcessGroupError

codecs = Codecs()

_SPLITS = ("chunk", "split", "split_with_sizes", "tensor_split", "unsafe_chunk", "unsafe_split")
_SLICES = ("slice", "narrow")
_RESHARDING = ("all_gather_into_tensor", "reduce_scatter_tensor", "shard_dim_alltoall")
_REARRANGING = ("cat", "clone", "contiguous", "getitem", "split", "wait_tensor")
_READING_NO_DATA = ("new_zeros", "sym_size", "size")


class Pin(NamedTuple):
    rank: int  # that traced the graph
    node: str  # the first that depends on it
    groups: tuple[Group, ...]  # in each, a rank must have the place that the tracing rank had


# So that a graph stays pinned when it is saved again by a process of another rank, or of none.
_loaded_pins: weakref.WeakKeyDictionary[fx.Graph, Pin] = weakref.WeakKeyDictionary()


def write_pin(encoder: Encoder, operand: int, graph: fx.Graph) -> None:
    if pin := _loaded_pins.get(graph) or _find_pin(graph):
        encoder.add(("rank_pin", operand, *encoder.items((pin.rank, pin.node, *map(tuple, pin.groups)))))


@codecs.decodes("rank_pin")
def _decode_pin(decoder: Decoder, graph: fx.Graph, *_: object) -> None:
    _loaded_pins[graph] = _read_pin(decoder.tables, schema.RankPin(decoder.tables.values[decoder.position]))


def _read_pin(tables: Tables, row: schema.RankPin) -> Pin:
    rank, found = tables.constant(row.rank), []
    for group in row.groups:
        match tables.items(group):
            case (str(name), str(description), ranks) if tables.tag(ranks) == "tuple":
                found.append(Group(name, description, tuple(map(tables.constant, tables.items(ranks)))))
    if len(found) != len(row.groups) or not all(rank in g.ranks and {*map(type, g.ranks)} == {int} for g in found):
        raise InvalidPayloadError("the rank that a graph is pinned to is malformed")
    return Pin(rank, str(row.node), tuple(found))


def require_own_rank(payload: Payload) -> None:
    """A process that is no rank, such as one that converts files, may load any graph."""
    if schema.RankPin.feature not in payload.container.features or (rank := _own_rank()) is None:
        return
    for _, row in payload.tables.each(schema.RankPin):
        pin = _read_pin(payload.tables, row)
        if rank != pin.rank and not all(_has_the_same_place(rank, pin.rank, group) for group in pin.groups):
            raise ProcessGroupError(
                f"the graph was traced on rank {pin.rank}, whose part of a tensor its node {pin.node!r:.100} "
                f"appears to select, and this is rank {rank}",
                remedy=Phrase(
                    "Trace and save it on each rank. If it is the same on all, pass ", Argument("any_rank", True), "."
                ),
            )


def _own_rank() -> int | None:
    if groups.is_initialized():
        return dist.get_rank()
    announced = os.environ.get("RANK", "").strip()  # by torchrun, for a program that loads before it joins the group
    return int(announced) if announced.isdecimal() else None


def _has_the_same_place(rank: int, tracing_rank: int, group: Group) -> bool:
    try:
        return groups.own_group(group).ranks.index(rank) == group.ranks.index(tracing_rank)
    except ProcessGroupError:
        return False


def _find_pin(graph: fx.Graph) -> Pin | None:
    if not groups.is_initialized() or groups.traces_for_all_ranks():
        return None
    rank = dist.get_rank()
    places = {group: group.ranks.index(rank) for group in groups.local_groups() if len(group.ranks) > 1}
    first, pinned = None, set()
    for node in graph.nodes if places else ():
        if found := [group for group, place in places.items() if _depends_on(node, place, len(group.ranks))]:
            first = first or node.name
            pinned.update(found)
    return None if first is None else Pin(rank, first, tuple(sorted(pinned)))


def _depends_on(node: fx.Node, place: int, size: int) -> bool:
    """Whether this is what tracing makes of a sharding on the rank at `place`, in a group of `size`."""
    name = _operation(node)
    if name in _SPLITS:
        return _keeps_one_piece(node, place, size)
    if name in _SLICES or name == "getitem":
        return _cuts_out_one_part(node, place, size)
    if name == "ge":
        return _masks_other_parts(node, place)
    if name in _RESHARDING:  # only some ranks pad and trim, where shards are uneven
        return "constant_pad_nd" in _next_to(node, "all_input_nodes") or bool(_next_to(node, "users") & {*_SLICES})
    return name == "run_dtensor_rng_op"  # its arguments are the rank's offsets into the random stream


def _operation(node: fx.Node) -> str:
    """The same for a method, a function and any overload of an operator."""
    if node.op not in ("call_function", "call_method"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _example(node: object) -> object:
    return node.meta.get("val", node.meta.get("example_value")) if isinstance(node, fx.Node) else None


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if _operation(user) not in _READING_NO_DATA]


def _keeps_one_piece(split: fx.Node, place: int, size: int) -> bool:
    if not all(user.target is operator.getitem for user in split.users):
        return False
    kept = {repr(piece.args[1]) for piece in split.users if _readers(piece)}
    pieces = _example(split)
    if not (isinstance(pieces, list | tuple) and pieces and split.all_input_nodes) or len(pieces) == size:
        return kept == {str(place)} and len(split.users) <= size
    # A short tensor has fewer pieces than ranks. DTensor makes up empty ones for the rest, and clones its own.
    uses = {_operation(user) for piece in split.users for user in piece.users}
    is_short = all(
        part == -(-whole // size) for whole, part in _cut_dimensions(_example(split.all_input_nodes[0]), pieces[0])
    )
    is_own = kept == ({str(place)} if place < len(pieces) else set())
    return len(pieces) < size and is_short and is_own and not uses.isdisjoint(("new_zeros", "clone"))


def _cuts_out_one_part(node: fx.Node, place: int, size: int) -> bool:
    source = node.args[0] if node.args else None
    if not isinstance(source, fx.Node) or _readers(source) != [node]:
        return False
    match _cut_dimensions(_example(source), _example(node)):
        case [(whole, part)]:
            return whole == part * size and place * part in _starts(node)
    return False


def _cut_dimensions(whole: object, part: object) -> list[tuple[int, int]]:
    """The lengths, before and after, of the static dimensions in which two tensors differ."""
    if not (isinstance(whole, torch.Tensor) and isinstance(part, torch.Tensor) and whole.dim() == part.dim()):
        return []
    return [(a, b) for a, b in zip(whole.shape, part.shape, strict=True) if type(a) is type(b) is int and a != b]


def _starts(node: fx.Node) -> Iterator[object]:
    if node.target is not operator.getitem:
        yield node.args[2] or 0 if len(node.args) > 2 else node.kwargs.get("start") or 0
        return
    for index in node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]:
        if isinstance(index, slice) and index != slice(None):
            yield index.start or 0


def _masks_other_parts(node: fx.Node, place: int) -> bool:
    """`(ids < start) | (ids >= end)`, with which a sharded embedding or loss ignores the rows of other ranks."""
    for either in node.users:
        for other in (
            either.all_input_nodes if _operation(either) in ("bitwise_or", "logical_or", "or_", "__or__") else ()
        ):
            match _operation(other), other.args, node.args:
                case "lt", (ids, int(start)), (same_ids, int()) if ids is same_ids:
                    return (start == 0) == (place == 0)
    return False


def _next_to(node: fx.Node, direction: str) -> set[str]:
    """The operations before or after a node, past those that only rearrange its data."""
    found, waiting, seen = set(), list(getattr(node, direction)), set()
    while waiting:
        if (neighbour := waiting.pop()) not in seen:
            seen.add(neighbour)
            found.add(_operation(neighbour))
            waiting += getattr(neighbour, direction) if _operation(neighbour) in _REARRANGING else ()
    return found
