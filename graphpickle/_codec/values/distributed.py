"""Process groups, meshes and placements. Each is saved as ranks and descriptions, and loads as this rank's own."""

from typing import Any, NamedTuple

from torch.distributed.device_mesh import DeviceMesh

from graphpickle._codec.decoder import TORCH_REFUSALS, Decoder, refusal_of
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.registry import Codecs
from graphpickle._codec.torch_private import dtensors, groups
from graphpickle._codec.values.objects import encode_object
from graphpickle._format.schema import Operand, Row
from graphpickle.errors import InvalidPayloadError, ProcessGroupError, UnsupportedValueError

codecs = Codecs()


class GroupName(NamedTuple):
    """Stands in a collective's arguments for the name of a group, which holds only in one process."""

    group: groups.Group


def with_group_described(target: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of a call, with a GroupName for the name of a group that this process has."""
    place = groups.group_argument(target)
    if place is None:
        return args, kwargs

    def described(value: object) -> object:
        group = groups.group_named(value) if type(value) is str else None
        return value if group is None else GroupName(group)

    position, keyword = place
    if keyword in kwargs:
        return args, {**kwargs, keyword: described(kwargs[keyword])}
    return tuple(described(value) if index == position else value for index, value in enumerate(args)), kwargs


codecs.encodes(GroupName)(lambda encoder, name: encoder.intern(("group_name", *encoder.items(name.group))))


@codecs.decodes("group_name")
def _decode_group_name(_: Decoder, name: str, description: str, ranks: tuple[int, ...]) -> str:
    """With no process group, the graph can be read and changed, and torch refuses to run it."""
    saved = groups.Group(name, description, _numbers(ranks))
    return groups.own_group(saved).name if groups.is_initialized() else name


@codecs.encodes_instances(groups.PROCESS_GROUP)
def _encode_group(encoder: Encoder, process_group: Any) -> Operand:
    for group, candidate in groups.local_groups().items():
        if group.name == process_group.group_name and candidate.size() == process_group.size():
            return encoder.intern(("group", *encoder.items(group)))
    raise UnsupportedValueError(
        "this process group has been destroyed, or torch.distributed did not make it",
        remedy="Save it while it exists, and make it with new_group or a mesh.",
    )


@codecs.decodes("group")
def _decode_group(_: Decoder, name: str, description: str, ranks: tuple[int, ...]) -> object:
    own = groups.own_group(groups.Group(name, description, _numbers(ranks)))
    return groups.local_groups()[own]


def _numbers(values: Any) -> tuple[int, ...]:
    if type(values) is not tuple or not all(type(value) is int and 0 <= value < 1 << 31 for value in values):
        raise InvalidPayloadError("some ranks, or the sizes of a mesh, are malformed")
    return values


@codecs.encodes(DeviceMesh)
def _encode_mesh(encoder: Encoder, mesh: DeviceMesh) -> Operand:
    def describe() -> Row:
        flattened = tuple(map(_view_of, groups.flattened_meshes(mesh).values()))
        parts = (mesh.device_type, groups.mesh_ranks(mesh), groups.root_of(mesh), _view_of(mesh), *flattened)
        return "mesh", *encoder.items(parts, lambda _: "")

    return encoder.shared(mesh, describe)


def _view_of(mesh: DeviceMesh) -> tuple[object, ...]:
    return groups.mesh_axes(mesh), mesh.mesh_dim_names, groups.mesh_groups(mesh)


@codecs.decodes("mesh")
def _decode_mesh(
    _: Decoder, device_type: str, ranks: Any, root: DeviceMesh | None, view: Any, *flattened: Any
) -> DeviceMesh:
    mesh = _make_mesh(device_type, _numbers(ranks), view, root)
    for flat_view in flattened:
        try:
            flat = _make_mesh(device_type, ranks, flat_view, mesh)
        except ProcessGroupError:  # this process has not flattened those dimensions, and may never need to
            continue
        groups.add_flattened(mesh, flat)
    return mesh


def _make_mesh(device_type: str, ranks: tuple[int, ...], view: Any, root: DeviceMesh | None) -> DeviceMesh:
    with refusal_of("a mesh", *TORCH_REFUSALS, TypeError, AssertionError):
        axes, names, hints = view
        axes = tuple((_numbers(sizes), _numbers(strides)) for sizes, strides in axes)
        texts = [*(names or ()), *(text for name, description in hints for text in (name, description))]
        if not all(type(text) is str for text in texts) or {len(names or axes), len(hints or axes)} != {len(axes)}:
            raise InvalidPayloadError("the names of a mesh's dimensions or groups are malformed")
        return groups.make_mesh(device_type, ranks, axes, names, hints, root)


@codecs.encodes_instances(*dtensors.PLACEMENT_CLASSES)
def _encode_placement(encoder: Encoder, placement: object) -> Operand:
    parts = dtensors.placement_parts(placement)
    if parts is None:
        return encode_object(encoder, placement)
    row = ("placement", *encoder.items(parts, lambda _: ""))
    # Embedding fills the mask of its placement as it runs, so that one is an object and not a value.
    return encoder.shared(placement, lambda: row) if hasattr(placement, "mask_buffer") else encoder.intern(row)


@codecs.decodes("placement")
def _decode_placement(_: Decoder, kind: str, *fields: object) -> object:
    with refusal_of("a placement", *TORCH_REFUSALS, KeyError, TypeError):
        return dtensors.make_placement(kind, *fields)
