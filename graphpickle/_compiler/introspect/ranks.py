"""Whether a trace depends on the rank. Where it does not, all ranks share its entry.

Every call that asks for the rank or for a place in a mesh counts, except the few whose answer provably makes no
difference.
"""

import dis
import functools
import math
import re
import sys
from types import CodeType, FrameType

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves

QUERIES = frozenset({"get_rank", "get_local_rank", "get_coordinate", "_sym_get_coordinate", "get_node_local_rank"})
GROUP_MEMBERS = frozenset({"rank", "_rank", "_coordinate_on_dim"})
"""Code that names one of these may read the rank from a group or a mesh without calling a Python function."""

_COLLECTIVE = re.compile(r"(monitored_)?barrier|all_\w+|(broadcast|gather|scatter|reduce|i?send|i?recv)\w*|new_group")
_FOR_LOGS = ("logging", "torch._logging", "torch._dynamo.pgo", "torch._inductor.debug")


def is_query(module: str, name: str) -> bool:
    return name in QUERIES and module.startswith("torch.distributed")


def is_collective(module: str, name: str) -> bool:
    return module == "torch.distributed.distributed_c10d" and bool(_COLLECTIVE.fullmatch(name))


def communicates(collective: FrameType) -> bool:
    """Whether the call is for real, rather than traced into a graph."""
    arguments = tree_leaves(list(collective.f_locals.values()))
    return not any(isinstance(value, torch.Tensor) and is_fake(value) for value in arguments)


def matters(query: FrameType) -> bool:
    caller = query.f_back
    if caller is None:
        return True
    module = str(caller.f_globals.get("__name__"))
    if module.startswith(_FOR_LOGS):
        return False
    if query.f_code.co_name == "get_coordinate" and module.startswith("torch.") and "variables" not in module:
        return _uses_coordinate(caller.f_code)
    return not (caller.f_code.co_name == "_compute_local_shape_and_global_offset" and _is_same_everywhere(caller))


def forget_shardings() -> None:
    """DTensor remembers results that depend on the rank, and a trace that gets one never asks for the rank."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import _redistribute, debug

        debug._clear_sharding_prop_cache()
        _redistribute._gen_transform_infos.cache_clear()


@functools.cache
def _uses_coordinate(code: CodeType) -> bool:
    """Whether code does more with a coordinate than compare it with None, to learn if the rank is in the mesh.

    DTensor's C++ does just that. Its calls seem to come from a function that does not name the method.
    """
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("PRECALL", "EXTENDED_ARG")]
    for index, step in enumerate(steps):
        if step.argval == "get_coordinate":
            results = [index + 1]
            if steps[index + 2].opname == "STORE_FAST":
                variable = steps[index + 2].argval
                results = [i for i, load in enumerate(steps) if "LOAD_FAST" in load.opname and _loads(load, variable)]
            if not all(_is_none_test(steps[position + 1 : position + 3]) for position in results):
                return True
    return False


def _loads(step: dis.Instruction, variable: str) -> bool:
    return variable in (step.argval if isinstance(step.argval, tuple) else (step.argval,))


def _is_none_test(steps: list[dis.Instruction]) -> bool:
    return "NONE" in steps[0].opname or [(step.opname, step.argval) for step in steps][:1] == [("LOAD_CONST", None)]


def _is_same_everywhere(frame: FrameType) -> bool:
    """For the shape of a shard: whether each sharded dimension divides evenly, and no offset is asked for."""
    names = frame.f_locals
    parts: dict[int, list[int]] = {}
    for count, placement in zip(names["mesh_shape"], names["placements"], strict=True):
        if type(placement).__name__ == "Shard":
            parts.setdefault(placement.dim, []).append(count)
        elif not (placement.is_replicate() or placement.is_partial()):
            return False
    sizes = {dimension: names["global_shape"][dimension] for dimension in parts}
    is_even = all(type(size) is int and size % math.prod(parts[dimension]) == 0 for dimension, size in sizes.items())
    return bool(names.get("skip_offset")) and is_even
