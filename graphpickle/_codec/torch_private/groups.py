"""Process groups and device meshes, as this process has them. Making a group is collective, so none is made."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._ops import OpOverload, OpOverloadPacket
from torch.distributed import device_mesh
from torch.distributed.device_mesh import DeviceMesh

from graphpickle.errors import ProcessGroupError

Axes = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
"""For each dimension of a mesh, the sizes and strides by which it walks the mesh's ranks."""

PROCESS_GROUP = "torch.distributed.distributed_c10d.ProcessGroup"

_NO_DESCRIPTION = "undefined"
_REMEDY = "Before loading, call init_process_group, and make the meshes and groups that the saving process had."


class Group(NamedTuple):
    name: str  # counts the groups of a process, so it need not mean the same in another
    description: str  # such as "mesh_tp"
    ranks: tuple[int, ...]


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def traces_for_all_ranks() -> bool:
    """Whether torch has been told to keep a rank's coordinate symbolic."""
    if hasattr(torch.compiler.config, "compile_on_one_rank"):
        return torch.compiler.config.compile_on_one_rank
    return getattr(getattr(dist, "config", None), "compile_on_one_rank", False)  # its place in earlier versions


def local_groups() -> dict[Group, "dist.ProcessGroup"]:
    known = dist.distributed_c10d._world.pg_group_ranks if is_initialized() else {}
    joined = [group for group in known if isinstance(group, dist.ProcessGroup)]  # a marker stands for the others
    return {Group(group.group_name, group.group_desc, tuple(known[group])): group for group in joined}


def group_named(name: str) -> Group | None:
    return next((group for group in local_groups() if group.name == name), None)


def own_group(saved: Group) -> Group:
    """The group of the same ranks. For a rank outside those, its own group of the same description and size."""
    groups = list(local_groups())
    if is_initialized() and dist.get_rank() not in saved.ranks and saved.description != _NO_DESCRIPTION:
        alike = [g for g in groups if g.description == saved.description and len(g.ranks) == len(saved.ranks)]
        if len({group.ranks for group in alike}) == 1:
            return alike[0]
    return _closest(saved, [group for group in groups if group.ranks == saved.ranks])


def _closest(saved: Group, candidates: list[Group]) -> Group:
    if not candidates:
        raise ProcessGroupError(f"this process is in no group of the ranks {list(saved.ranks)}", remedy=_REMEDY)
    return max(candidates, key=lambda group: (group.description == saved.description, group.name == saved.name))


def group_argument(target: object) -> tuple[int, str] | None:
    """The position and keyword at which a collective operator takes the name of its group."""
    if isinstance(target, OpOverloadPacket):
        target = getattr(target, "default", None) if not target._qualified_op_name.startswith("aten::") else None
    if not isinstance(target, OpOverload):
        return None
    names = [argument.name for argument in target._schema.arguments]
    return (names.index("group_name"), "group_name") if "group_name" in names else None


def mesh_axes(mesh: DeviceMesh) -> Axes:
    return tuple((_flat(axis.shape), _flat(axis.stride)) for axis in _each_axis(mesh._layout))


def _each_axis(layout: Any) -> list[Any]:
    return [layout[dimension] for dimension in range(len(layout))]


def _flat(nested: int | tuple[Any, ...]) -> tuple[int, ...]:
    return (nested,) if isinstance(nested, int) else tuple(number for part in nested for number in _flat(part))


def mesh_ranks(mesh: DeviceMesh) -> tuple[int, ...]:
    """Those of the whole mesh, of which this one may be a slice."""
    return tuple(mesh._flatten_rank_map)


def mesh_groups(mesh: DeviceMesh) -> tuple[tuple[str, str], ...]:
    """The name and description of each dimension's group. A rank outside the mesh has none."""
    names = getattr(mesh, "_dim_group_names", ())
    return tuple((name, (group_named(name) or Group(name, _NO_DESCRIPTION, ())).description) for name in names)


def root_of(mesh: DeviceMesh) -> DeviceMesh | None:
    return mesh._root_mesh


def flattened_meshes(mesh: DeviceMesh) -> dict[str, DeviceMesh]:
    return mesh._flatten_mapping


def add_flattened(root: DeviceMesh, flat: DeviceMesh) -> None:
    layout: Any = flat._layout
    if not hasattr(layout, "axes") and isinstance(layout.shape[0], int):  # torch 2.11 slices only by a bare number
        flat._layout = type(layout)(layout.shape[0], layout.stride[0])
    root._flatten_mapping.update(dict.fromkeys(flat.mesh_dim_names or (), flat))


def make_mesh(
    device_type: str,
    ranks: Sequence[int],
    axes: Axes,
    names: tuple[str, ...] | None,
    groups: Sequence[tuple[str, str]],
    root: DeviceMesh | None,
) -> DeviceMesh:
    """The mesh as this rank sees it: with its own coordinate, and its own group along each dimension."""
    if not is_initialized() or max(ranks) >= dist.get_world_size():
        raise ProcessGroupError(f"a mesh needs a process group of {max(ranks) + 1} ranks or more", remedy=_REMEDY)
    if not device_type.isidentifier() or device_type == "xla":  # whose meshes have no ranks
        raise ValueError("its type of device is unknown")
    sizes = [size for axis_sizes, _ in axes for size in axis_sizes]
    if min(sizes, default=1) < 1 or math.prod(sizes) > len(ranks) or len(set(ranks)) < len(ranks):
        raise ValueError("the dimensions of a mesh do not fit its ranks")
    if groups and dist.get_rank() not in ranks:
        raise ProcessGroupError(
            f"rank {dist.get_rank()} is outside the mesh of the ranks {list(ranks)}", remedy="Load it on one of those."
        )
    mesh = DeviceMesh(
        device_type,
        mesh_dim_names=names,
        _init_backend=False,
        _layout=_layout(axes),
        _rank_map=torch.tensor(ranks, dtype=torch.int),
        _root_mesh=root,
    )
    is_member = mesh.get_coordinate() is not None
    hints = groups or [("", _NO_DESCRIPTION)] * len(axes)
    own = [_group_along(mesh, dimension, *hint) for dimension, hint in enumerate(hints)] if is_member else []
    mesh._dim_group_names = [group.name for group in own]  # type: ignore[misc]
    (root or mesh)._pg_registry.update({group.name: local_groups()[group] for group in own})
    return mesh


def _layout(axes: Axes) -> Any:
    from torch.distributed import _mesh_layout

    if hasattr(_mesh_layout, "_FlatLayout"):
        return _mesh_layout._MeshLayout([_mesh_layout._FlatLayout(sizes, strides) for sizes, strides in axes])
    sizes, strides = zip(*axes, strict=True)
    return _mesh_layout._MeshLayout(tuple(map(_nested, sizes)), tuple(map(_nested, strides)))  # type: ignore[call-arg,arg-type]


def _nested(numbers: tuple[int, ...]) -> int | tuple[int, ...]:
    return numbers if len(numbers) > 1 else (*numbers, 1)[0]


def _group_along(mesh: DeviceMesh, dimension: int, name: str, description: str) -> Group:
    index: list[int | slice] = list(mesh.get_coordinate() or ())
    index[dimension] = slice(None)
    ranks = tuple(mesh.mesh[tuple(index)].tolist())
    candidates = [group for group in local_groups() if sorted(group.ranks) == sorted(ranks)]
    return _closest(Group(name, description, ranks), candidates)


def refuse_mesh_of_another_rank(instance: object) -> None:
    """The first release saved a mesh as its attributes, among them the coordinate and the groups of its own rank."""
    if isinstance(instance, DeviceMesh) and is_initialized() and vars(instance).get("_rank") != dist.get_rank():
        raise ProcessGroupError(
            "an earlier graphpickle saved this mesh as another rank saw it",
            remedy="Load it on the rank that saved it, and save it again from there.",
        )


@functools.cache
def register_opaque_types() -> None:
    """torch lets meshes and groups be arguments of operators only once this has run."""
    getattr(device_mesh, "_register_distributed_opaque_types", lambda: None)()
